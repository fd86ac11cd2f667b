"""Anchor generation for a feature pyramid."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vda.engine.acceleration.cuda_graphs import get_device_constant


class AnchorGenerator:
    """Tiles each level's cell anchors over its feature map.

    Args:
        cell_anchors: For each level, (A, 4) boxes centred on the origin.
        strides: The stride of each level. None gives torchvision's rule: the image size divided
            by the feature map size, separately for each axis.
        offset: The position of an anchor's centre within its cell, as a fraction of the stride.
    """

    def __init__(
        self,
        cell_anchors: Iterable[Tensor],
        strides: Sequence[int] | None = None,
        offset: float = 0.0,
    ) -> None:
        # Nested tuples, since `get_device_constant` needs hashable values.
        self.cell_anchors = [tuple(map(tuple, anchors.tolist())) for anchors in cell_anchors]
        self.strides = strides
        self.offset = offset

    @property
    def anchors_per_cell(self) -> int:
        return len(self.cell_anchors[0])

    def __call__(self, pixels: Tensor, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return (H * W * A, 4) anchors for each of the `feature_maps` of the images `pixels`."""
        anchors = []
        levels = zip(self.cell_anchors, feature_maps, strict=True)
        for level, (cell_anchors, feature_map) in enumerate(levels):
            coordinates = []
            for axis in 2, 3:
                cell_count = feature_map.shape[axis]
                stride = self.strides[level] if self.strides else pixels.shape[axis] // cell_count
                cell_indices = torch.arange(cell_count, device=pixels.device)
                coordinates.append((cell_indices + self.offset) * stride)
            y, x = coordinates
            # (x, 0) + (0, y) broadcasts to the (H, W, 2) grid of centres.
            centres = F.pad(x[:, None], (0, 1)) + F.pad(y[:, None, None], (1, 0))
            shifts = centres.repeat(1, 1, 2)[:, :, None]
            anchors.append((shifts + get_device_constant(cell_anchors, shifts)).flatten(0, 2))
        return anchors

"""The forward pass through the layers of a YOLO, split into the parts that `Detector` needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.detection.detectors.freezing import DUMMY_INPUT_SIZE
from vda.detection.detectors.ultralytics.sparse_towers import compute_at_cells
from vda.engine.acceleration.layers import accelerate_model, freeze_norms


class YoloNetwork(nn.Module):
    """The layers of an Ultralytics `DetectionModel`, under the same state dict keys.

    The head has a one-to-many branch, whose boxes need NMS. YOLO26 also has a one-to-one branch.
    Each branch has a class tower and a box tower for each level. An anchor is a cell of a level.

    Args:
        model: The `DetectionModel`, which is modified.

    Attributes:
        strides: The stride of each level.
        channels: The number of channels of each level's feature map.
        bin_count: The number of bins in the distribution of each edge's distance, or 1 if the
            distance is regressed directly.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.model
        self.strides = [int(stride) for stride in model.stride]
        self.channels = [tower[0].conv.in_channels for tower in self.head.cv2]
        self.bin_count: int = self.head.reg_max
        self.has_one_to_one_branch = hasattr(self.head, "one2one_cv2")
        self.head.dfl = nn.Identity()  # its constant weights must not become trainable
        freeze_norms(self)
        accelerate_model(self.eval(), self._run_dummy_input)
        self.train()

    @property
    def head(self) -> Any:
        return self.model[-1]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the head's input on each level, for normalized (N, 3, H, W) `pixels`."""
        first_layer, *layers, head = self.model
        outputs = [first_layer(pixels)]
        for layer in layers:  # `f` indexes the layers whose outputs it reads
            is_single = isinstance(layer.f, int)
            outputs.append(layer(outputs[layer.f] if is_single else [outputs[i] for i in layer.f]))
        return [outputs[index] for index in head.f]

    def compute_logits_and_maps(self, pixels: Tensor) -> list[Tensor]:
        """Return the logits of `run_class_towers`, followed by the outputs of `forward`."""
        feature_maps = self(pixels)
        return [self.run_class_towers(*feature_maps)[1], *feature_maps]

    def run_class_towers(self, *feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the one-to-many branch's (N, A, D) classifier inputs and (N, A, K) logits."""
        return _run_towers(self.head.cv3, feature_maps)

    def run_box_towers(self, *feature_maps: Tensor) -> list[Tensor]:
        """Return a list of the one-to-many branch's (N, A, 4 * `bin_count`) box outputs."""
        return [_run_towers(self.head.cv2, feature_maps)[1]]

    def run_one_to_one_branch(self, *feature_maps: Tensor) -> list[Tensor]:
        """Return that branch's logits and box outputs. No gradient reaches `feature_maps`."""
        detached_maps = [level.detach() for level in feature_maps]
        branch = self.head.one2one_cv3, self.head.one2one_cv2
        return [_run_towers(towers, detached_maps)[1] for towers in branch]

    def run_box_towers_at(self, feature_maps: Sequence[Tensor], anchor_indices: Tensor) -> Tensor:
        """Return `run_box_towers` at R `anchor_indices` of one image, as (R, 4 * `bin_count`).

        `feature_maps` are (C, H, W) on the CPU. Few anchors have a high score, so this omits a
        fifth of a nano model's operations.
        """
        outputs = torch.empty(len(anchor_indices), 4 * self.bin_count)
        cells = anchor_indices.numpy()
        for (*layers, last_layer), level in zip(self.head.cv2, feature_maps, strict=True):
            cell_count = level.shape[1] * level.shape[2]
            if len(rows := np.flatnonzero((cells >= 0) & (cells < cell_count))):
                vectors = compute_at_cells(layers, level, cells[rows])
                outputs.numpy()[rows] = _run_last_layer(last_layer, vectors).numpy()
            cells = cells - cell_count
        return outputs

    def decode_distances(self, box_outputs: Tensor) -> Tensor:
        """Map (..., 4 * `bin_count`) `box_outputs` to (..., 4) edge distances, in strides."""
        if self.bin_count == 1:
            return box_outputs
        probabilities = box_outputs.unflatten(-1, (4, self.bin_count)).softmax(-1)
        return (probabilities * torch.arange(self.bin_count, device=box_outputs.device)).sum(-1)

    def _run_dummy_input(self) -> list[Tensor]:
        feature_maps = self(torch.zeros(1, 3, *DUMMY_INPUT_SIZE, requires_grad=True))
        outputs = [*self.run_class_towers(*feature_maps), *self.run_box_towers(*feature_maps)]
        if self.has_one_to_one_branch:
            branch = self.head.one2one_cv3, self.head.one2one_cv2
            outputs += [_run_towers(towers, feature_maps)[1] for towers in branch]
        return outputs


def _run_towers(towers: Sequence[Any], feature_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (N, A, D) inputs and float32 (N, A, K) outputs of the last layers of `towers`."""
    inputs, outputs = [], []
    for (first_layer, second_layer, last_layer), level in zip(towers, feature_maps, strict=True):
        inputs.append(second_layer(first_layer(level)).permute(0, 2, 3, 1).flatten(1, 2))
        outputs.append(_run_last_layer(last_layer, inputs[-1]))
    return torch.cat(inputs, 1), torch.cat(outputs, 1)


def _run_last_layer(convolution: nn.Conv2d, vectors: Tensor) -> Tensor:
    """Apply the 1x1 `convolution` to (..., D) `vectors`, in float32 even under autocast."""
    with torch.autocast(vectors.device.type, enabled=False):
        return F.linear(vectors.float(), convolution.weight.flatten(1), convolution.bias)

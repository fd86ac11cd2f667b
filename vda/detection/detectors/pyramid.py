"""The base class of anchor-based detectors on a feature pyramid, for any framework."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vda.data.batches import ImageBatch
from vda.detection.detectors.base import Detector
from vda.detection.detectors.freezing import DUMMY_INPUT_SIZE, freeze_early_stages
from vda.detection.ops.anchors import AnchorGenerator
from vda.engine.acceleration.cuda_graphs import run_with_cuda_graph
from vda.engine.acceleration.layers import accelerate_model
from vda.errors import convert_to_user_error


class PostprocessConfig(NamedTuple):
    """The filters on a detector's final boxes."""

    score_threshold: float
    nms_threshold: float
    max_detections: int  # per image


def split_in_halves(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the first and second half of `tensors`, a flat list as a CUDA graph requires."""
    middle = len(tensors) // 2
    return list(tensors[:middle]), list(tensors[middle:])


class PyramidDetector(Detector):
    """A detector with anchors on each level of a feature pyramid."""

    has_pretrained_backbone = True  # a randomly initialized backbone is never frozen

    @abstractmethod
    def run_backbone(self, pixels: Tensor) -> list[Tensor]:
        """Return the feature maps of normalized (N, 3, H, W) `pixels`, finest first."""

    @abstractmethod
    def get_bottom_up(self) -> nn.Module:
        """Return the backbone without its FPN."""

    @abstractmethod
    def trace_heads(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Set `box_feature_size`, and return the outputs of the heads that may have batch norm.

        It is called once, on dummy `feature_maps`.
        """

    @property
    @abstractmethod
    def anchor_generator(self) -> AnchorGenerator: ...

    def compute_maps_and_anchors(self, images: ImageBatch) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's (N, C, H, W) feature map and (H * W * A, 4) anchors for `images`."""
        pixels = self.normalize_images(images)
        outputs = run_with_cuda_graph(self.model, self._run_backbone_with_anchors, pixels)
        return split_in_halves(outputs)

    def _run_backbone_with_anchors(self, pixels: Tensor) -> list[Tensor]:
        feature_maps = self.run_backbone(pixels)
        return [*feature_maps, *self.anchor_generator(pixels, feature_maps)]

    def finish_initialization(self) -> None:
        """Measure channels and strides, and swap in faster layers. Constructors call this last."""

        def run_dummy_input() -> list[Tensor]:
            pixels = torch.zeros(1, 3, *DUMMY_INPUT_SIZE, requires_grad=True)
            feature_maps = self.run_backbone(pixels)
            self.feature_channels = [level.shape[1] for level in feature_maps]
            self.strides = [pixels.shape[3] // level.shape[3] for level in feature_maps]
            return [*feature_maps, *self.trace_heads(feature_maps)]

        error_types = RuntimeError, AssertionError, LookupError
        with convert_to_user_error("the backbone", "cannot run on a dummy image", *error_types):
            accelerate_model(self.model.eval(), run_dummy_input)
        self.train()

    def freeze_stages(self, count: int) -> None:
        if self.has_pretrained_backbone:
            freeze_early_stages(self.get_bottom_up(), count)

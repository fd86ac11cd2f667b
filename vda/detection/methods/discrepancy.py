"""Feature alignment by minimizing a distance between distributions, with no discriminator."""

from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from vda.core.discrepancy import compute_coral_loss, compute_mmd
from vda.detection.detectors.base import Detector
from vda.detection.methods.base import (
    VARIANCE_EPSILON,
    Batch,
    Method,
    MethodOptions,
    SourceBatch,
    random_cells,
)

CELLS_PER_IMAGE = 64  # sampled from every pyramid level (empirical)


class DiscrepancyOptions(MethodOptions):
    """ADAPT.DISCREPANCY. docs/methods.md describes the keys."""

    weight: PositiveFloat = 0.1
    distance: Literal["mmd", "coral"] = "mmd"

    def build(self, detector: Detector) -> Method:
        return Discrepancy(self)


class Discrepancy(Method):
    """MMD (Long et al. 2015) or CORAL (Sun and Saenko 2016) at image and instance level.

    Departure from the papers: both domains' features are divided by their joint standard
    deviation, so that one weight suits any backbone and shrinking all features lowers no loss.
    """

    def __init__(self, options: DiscrepancyOptions) -> None:
        super().__init__()
        self.distance_function = compute_mmd if options.distance == "mmd" else compute_coral_loss

    def forward(self, source: SourceBatch, target: Batch, teacher: Detector) -> dict[str, Tensor]:
        level_losses = []
        for level in range(len(source.features.maps)):
            source_cells = random_cells(source.features, level, CELLS_PER_IMAGE)
            target_cells = random_cells(target.features, level, CELLS_PER_IMAGE)
            level_losses.append(self._compute_distance(source_cells, target_cells))
        return {
            "image": torch.stack(level_losses).mean(),
            "instance": self._compute_distance(source.object_features, target.object_features),
        }

    def _compute_distance(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the distance, in float32, between two sets of (images, vectors, D) features."""
        source, target = source.flatten(0, 1).float(), target.flatten(0, 1).float()
        with torch.autocast(source.device.type, enabled=False):
            joint_std = (torch.cat([source, target]).var(0).mean() + VARIANCE_EPSILON).sqrt()
            return self.distance_function(source / joint_std, target / joint_std)

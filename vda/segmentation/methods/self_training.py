"""Self-training with class mixing (Tranheden et al. 2021) and masking (Hoyer et al. 2023)."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from vda.data.segmentation.encoding import IGNORE_INDEX
from vda.options import Fraction01
from vda.segmentation.losses import compute_class_weights, compute_segmentation_loss
from vda.segmentation.methods.base import (
    AdaptationBatch,
    Inputs,
    LossFunction,
    Method,
    MethodOptions,
)


class PseudoLabelOptions(MethodOptions):
    """The options of the methods that train on pseudo-labels.

    Attributes:
        threshold: The probability from which a pixel of the teacher's counts as confident.
        class_balance: As LOSS.CLASS_BALANCE, for this method's loss.
        jaccard: As LOSS.JACCARD, for this method's loss.
    """

    threshold: Fraction01 = 0.968  # DAFormer's
    class_balance: Fraction01 = 0
    jaccard: NonNegativeFloat = 0

    def create_loss(self, batch: AdaptationBatch, labels: Tensor, weights: Tensor) -> LossFunction:
        """Return the loss against (M, H, W) `labels`, whose pixels have `weights`."""
        class_weights = compute_class_weights(batch.class_frequencies, self.class_balance)
        return lambda logits, _: {
            "segmentation": compute_segmentation_loss(
                logits, labels, class_weights, self.jaccard, weights
            )
        }


class SelfTrainingOptions(PseudoLabelOptions):
    """ADAPT.SELF_TRAINING. `class_mix` is the probability that a target image is mixed."""

    class_mix: Fraction01 = 1

    def build(self, class_count: int) -> Method:
        return SelfTraining(self)


class MaskedConsistencyOptions(PseudoLabelOptions):
    """ADAPT.MASKED_CONSISTENCY: the `ratio` of blocks to mask, and their `block_size` in pixels."""

    ratio: Fraction01 = 0.7
    block_size: PositiveInt = 64

    def build(self, class_count: int) -> Method:
        return MaskedConsistency(self)


class SelfTraining(Method):
    """DACS: pastes half of a source image's classes onto a pseudo-labelled target image."""

    def __init__(self, options: SelfTrainingOptions) -> None:
        super().__init__()
        self.options = options

    def forward(self, batch: AdaptationBatch) -> tuple[Inputs, LossFunction]:
        labels, image_weights = batch.get_pseudo_labels(self.options.threshold)
        self.statistics = {"pseudo_label_weight": image_weights.mean()}
        inputs, weights = batch.target, image_weights[:, None, None].expand(labels.shape)
        if self.options.class_mix:
            source_labels = batch.source_labels[: len(labels)]
            is_mixed = torch.rand_like(image_weights) < self.options.class_mix
            mask = sample_class_mask(source_labels) & is_mixed[:, None, None]
            inputs = inputs.blend(batch.source.take_first(len(labels)), mask)
            labels, weights = source_labels.where(mask, labels), weights.masked_fill(mask, 1)
        return inputs, self.options.create_loss(batch, labels, weights)


class MaskedConsistency(Method):
    """MIC: predicts the pseudo-labels of a target image from a copy with most blocks masked."""

    def __init__(self, options: MaskedConsistencyOptions) -> None:
        super().__init__()
        self.options = options

    def forward(self, batch: AdaptationBatch) -> tuple[Inputs, LossFunction]:
        labels, image_weights = batch.get_pseudo_labels(self.options.threshold)
        batch_size, height, width = labels.shape
        grid = [math.ceil(side / self.options.block_size) for side in (height, width)]
        blocks = torch.rand(batch_size, 1, *grid, device=labels.device) < self.options.ratio
        mask = F.interpolate(blocks.float(), scale_factor=self.options.block_size) > 0
        pixels, features = batch.target
        blank = Inputs(
            pixels.mean((2, 3), keepdim=True),
            features and [level.mean((2, 3), keepdim=True) for level in features],
        )
        inputs = batch.target.blend(blank, mask[:, 0, :height, :width])
        weights = image_weights[:, None, None].expand(labels.shape)
        return inputs, self.options.create_loss(batch, labels, weights)


def sample_class_mask(labels: Tensor) -> Tensor:
    """Return a mask of a random half, rounded up, of the classes in each of (N, H, W) `labels`."""
    indices = labels.flatten(1).long()
    is_present = torch.zeros(len(labels), IGNORE_INDEX + 1, dtype=torch.bool, device=labels.device)
    is_present.scatter_(1, indices, True)[:, IGNORE_INDEX] = False
    keys = torch.rand(is_present.shape, device=labels.device).masked_fill(~is_present, torch.inf)
    is_selected = 2 * keys.argsort(1).argsort(1) < is_present.sum(1, keepdim=True)
    return is_selected.gather(1, indices).view(labels.shape)

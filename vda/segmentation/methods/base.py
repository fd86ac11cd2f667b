"""The interface of an adaptation method, and the batches that it receives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from vda.data.segmentation.encoding import IGNORE_INDEX
from vda.options import Options
from vda.segmentation.models.base import Features, Segmenter, resize_maps


class Inputs(NamedTuple):
    """N images for a `Segmenter`, before photometric augmentation."""

    pixels: Tensor  # (N, 3, H, W), from 0 to 1
    features: Features | None  # those of a frozen backbone, if they are cached

    def take_first(self, count: int) -> "Inputs":
        """Return the first `count` images."""
        features = self.features and [level[:count] for level in self.features]
        return Inputs(self.pixels[:count], features)

    def blend(self, other: "Inputs", mask: Tensor) -> "Inputs":
        """Return these inputs with `other`'s where the (N, H, W) `mask` is true.

        Cached features are blended by the mask's mean in each of their cells.
        """
        weights = mask[:, None].float()
        features = self.features and [
            level.lerp(
                other_level, F.adaptive_avg_pool2d(weights, (level.shape[2], level.shape[3]))
            )
            for level, other_level in zip(self.features, other.features or (), strict=True)
        ]
        return Inputs(self.pixels.lerp(other.pixels, weights), features)


def concatenate_inputs(batches: Sequence[Inputs]) -> Inputs:
    """Return the images of all `batches` as one batch."""
    if len(batches) == 1:
        return batches[0]
    levels = zip(*(batch.features or () for batch in batches), strict=True)
    features = [torch.cat(maps) for maps in levels]
    return Inputs(torch.cat([batch.pixels for batch in batches]), features or None)


@dataclass
class AdaptationBatch:
    """What a method may read in one forward pass. It has no ground truth of the target.

    Attributes:
        source: Labelled images.
        source_labels: Their (N, H, W) labels.
        target: At most as many target images, of the same size.
        labeller_labels: The (M, H, W) pseudo-labels of ADAPT.LABELLER, if it is enabled.
        target_padding: An (M, H, W) mask of the target pixels that lie outside their image.
        teacher: The EMA of the model.
        class_frequencies: The (C,) fraction of each class among the source crops' pixels.
    """

    source: Inputs
    source_labels: Tensor
    target: Inputs
    labeller_labels: Tensor | None
    target_padding: Tensor
    teacher: Segmenter
    class_frequencies: Tensor

    @cached_property
    def _teacher_prediction(self) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            logits = resize_maps(self.teacher(*self.target).float(), self.target.pixels.shape[2:])
            probabilities, labels = logits.permute(0, 2, 3, 1).softmax(-1).max(-1)
        return probabilities, labels.to(torch.uint8).masked_fill(self.target_padding, IGNORE_INDEX)

    def get_pseudo_labels(self, threshold: float) -> tuple[Tensor, Tensor]:
        """Return the target's (M, H, W) pseudo-labels, and the (M,) weight of each image.

        The teacher's weight is the fraction of pixels with a probability of at least `threshold`,
        as in DACS. The labeller's is 1.
        """
        if self.labeller_labels is not None:
            return self.labeller_labels, self.class_frequencies.new_ones(len(self.labeller_labels))
        probabilities, labels = self._teacher_prediction
        return labels, (probabilities >= threshold).float().mean((1, 2))


# Maps the student's logits on a method's inputs, and those on the source, to named losses.
LossFunction = Callable[[Tensor, Tensor], dict[str, Tensor]]


class Method(nn.Module, ABC):
    """An adaptation method. The student runs once on the inputs of the source and of all methods.

    Attributes:
        statistics: Scalars about the last batch, for the log.
    """

    def __init__(self) -> None:
        super().__init__()
        self.statistics: dict[str, Tensor] = {}

    @abstractmethod
    def forward(self, batch: AdaptationBatch) -> tuple[Inputs, LossFunction]:
        """Return the inputs that the student is to segment, and the losses of its logits."""


class MethodOptions(Options, ABC):
    """A subsection of ADAPT. `weight` multiplies the method's losses."""

    weight: PositiveFloat = 1

    @abstractmethod
    def build(self, class_count: int) -> Method:
        """Return the method, for a model with `class_count` classes."""

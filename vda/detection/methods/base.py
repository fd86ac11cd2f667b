"""The contract between an adaptation method and a training run.

A method is a `Method` subclass and an options class that builds it. docs/contributing.md shows
how to write one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from vda.data.batches import ImageBatch, Targets, make_padding_mask
from vda.data.dataset import Dataset, concat_datasets
from vda.data.sampling import BatchSampler, ImageSampler
from vda.detection.detectors.base import Detector, Features
from vda.engine.device import Runtime
from vda.options import Options

# Top-scoring proposals per image whose features the alignment methods compare (empirical).
OBJECTS_PER_IMAGE = 32
VARIANCE_EPSILON = 1e-12  # prevents division by zero in standardizing features


@dataclass
class Batch:
    """A batch of images from one domain, without labels.

    Attributes:
        student: The detector being trained.
        weak_images: The images after geometric augmentation only (zoom, crop and flip).
        augment: The photometric augmentation that turns `weak_images` into `images`.
    """

    student: Detector
    weak_images: ImageBatch
    augment: Callable[[ImageBatch], ImageBatch]

    @cached_property
    def images(self) -> ImageBatch:
        """The student's input: `weak_images` with photometric augmentation."""
        return self.augment(self.weak_images)

    @cached_property
    def features(self) -> Features:
        """The student's backbone features of `images`, computed once for all methods."""
        return self.student.encode(self.images)

    @cached_property
    def object_features(self) -> Tensor:
        """The (N, OBJECTS_PER_IMAGE, D) features of the top-scoring proposals."""
        return self.student.object_features(self.features, OBJECTS_PER_IMAGE)


@dataclass
class SourceBatch(Batch):
    """A batch of source images with their ground truth in `targets`."""

    targets: Targets


@dataclass(frozen=True)
class RunContext:
    """The datasets and resources of a training run, as passed to `Method.prepare`.

    Attributes:
        teacher: The EMA of the student. Training updates it in place.
        sources: The labelled datasets of DATASETS.TRAIN.
        targets: The images of DATASETS.UNLABELED; empty unless a method has `needs_target`.
        labelled_datasets: The opened dataset for each value of the options' `input_datasets`.
        source_sampler: The default sampler of labelled training images.
        runtime: The device and precision.
        seed: The run's SEED.
        pseudo_label_directory: The directory for pseudo-labels, which remain after the run.
        cache_directory: A directory for intermediate results, which is cleared after training.
            The runs of a study use the same one, so a file's name must identify its inputs.
    """

    teacher: Detector
    sources: Sequence[Dataset]
    targets: Sequence[Dataset]
    labelled_datasets: Mapping[str, Dataset]
    source_sampler: ImageSampler
    runtime: Runtime
    seed: int
    pseudo_label_directory: Path
    cache_directory: Path

    @cached_property
    def source(self) -> Dataset:
        """The concatenation of `sources`."""
        return concat_datasets(self.sources)

    @cached_property
    def target(self) -> Dataset:
        """The concatenation of `targets`."""
        return concat_datasets(self.targets)


class Method(nn.Module):
    """An adaptation method. A subclass overrides the hooks that it needs.

    A run calls `prepare` once; then, after burn-in, `begin_round` at the start of every round and
    `forward` and `after_step` in every step; and finally `after_training`.

    The per-step hooks are called, and the module's parameters are trained and checkpointed, only
    if its options derive from `MethodOptions`.
    """

    # Whether `forward` uses its `source` argument. If no method does, the source batch's autograd
    # graph is freed before the target batch's is built, which lowers peak memory.
    reads_source = True

    def prepare(self, context: RunContext) -> None:
        """Receive the run's `context` in every process, and raise UserError for a bad input.

        It is called before the run replaces any file, and must write none itself.
        """

    def get_round_start_steps(self, first_step: int, end_step: int) -> Sequence[int]:
        """Return the steps at which to call `begin_round`.

        Args:
            first_step: The first step after burn-in.
            end_step: SOLVER.MAX_ITER.

        Returns:
            Steps in `range(first_step, end_step)`. A round lasts until the next one starts.
        """
        return ()

    def begin_round(self, start_step: int) -> BatchSampler | None:
        """Set up the round that starts at `start_step`, in every process.

        A run that resumes within a round calls this again, with the same `start_step` but a later
        teacher. Results that depend on the teacher must therefore be saved and reloaded.

        Returns:
            The sampler of labelled images for this round, or None for the default sampler.
        """
        return None

    def get_target_sampler(self) -> BatchSampler | None:
        """Return the current round's sampler of target images, or None to keep the present one."""
        return None

    def forward(self, source: SourceBatch, target: Batch, teacher: Detector) -> dict[str, Tensor]:
        """Return scalar losses by name, which are added to the student's detection losses.

        Args:
            source: This pass's labelled images.
            target: This pass's unlabelled images.
            teacher: The EMA of the student.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward to add losses")

    def after_step(self) -> None:
        """Update any state after the optimizer's step."""

    def get_statistics(self) -> dict[str, Tensor]:
        """Return scalars other than losses to log for the last batch."""
        return {}

    def after_training(self, detector: Detector) -> dict[str, Any]:
        """Inspect or modify the final `detector` before it is saved, in the first process only.

        Returns:
            JSON-serializable entries to add to metrics.json.
        """
        return {}


class BaseMethodOptions(Options, ABC):
    """A method's section of ADAPT. A method that adds no loss derives its options from this."""

    # False for a method that acts only in `after_training`. If no method changes training, the
    # run has no adaptation phase, and a trained model takes no steps.
    changes_training: ClassVar[bool] = True
    needs_target: ClassVar[bool] = True  # whether the method reads DATASETS.UNLABELED
    replaces_box_classifier: ClassVar[bool] = False  # true for at most one method of a run

    @abstractmethod
    def build(self, detector: Detector) -> Method:
        """Return the method for the student `detector`. Raise UserError if it is unsupported."""

    @property
    def input_datasets(self) -> dict[str, str]:
        """Labelled datasets for the run to open, fingerprint and protect, by this section's key."""
        return {}

    @property
    def input_models(self) -> dict[str, str]:
        """Models or other files for the run to fingerprint and protect, by this section's key."""
        return {}

    @property
    def uses_outside_labeller(self) -> bool:
        """Whether pseudo-labels come from another detector that was trained on real labels."""
        return False

    @property
    def uses_real_labels(self) -> bool:
        """Whether a study must report the method apart from the unsupervised ones."""
        return self.uses_outside_labeller or bool(self.input_datasets)


class MethodOptions(BaseMethodOptions):
    """The options of a method that adds losses to every step. `weight` multiplies them."""

    weight: PositiveFloat = 1.0


def random_cells(features: Features, level: int, count: int) -> Tensor:
    """Sample feature vectors uniformly from the cells that lie on the images, not on padding.

    Args:
        features: The backbone features of N images.
        level: An index into `features.maps`.
        count: The number of vectors per image, drawn with replacement.

    Returns:
        The (N, count, C) vectors.
    """
    feature_map = features.maps[level]
    image_count, _, height, width = feature_map.shape
    points = torch.rand(image_count, count, 2, device=feature_map.device) * features.sizes[:, None]
    x, y = (points / features.strides[level]).long().unbind(-1)
    cell_indices = y.clamp(max=height - 1) * width + x.clamp(max=width - 1)
    vectors = feature_map.permute(0, 2, 3, 1).flatten(1, 2)
    return vectors.take_along_dim(cell_indices[..., None], 1)


def get_feature_vectors(features: Features, level: int) -> tuple[Tensor, Tensor]:
    """Return the (N, H, W, C) vectors of `level`, and an (N, H, W) mask that excludes padding."""
    vectors = features.maps[level].permute(0, 2, 3, 1)
    _, height, width, _ = vectors.shape
    return vectors, make_padding_mask(features.sizes, height, width, features.strides[level])


def compute_masked_image_means(values: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the (N, ...) means of (N, H, W, ...) `values` over the (N, H, W) `valid_mask`."""
    valid_mask = valid_mask.view(*valid_mask.shape, *[1] * (values.ndim - 3))
    return (values * valid_mask).sum((1, 2), dtype=torch.float32) / valid_mask.sum((1, 2))

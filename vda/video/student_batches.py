"""Training batches for a student: crops of pseudo-labelled and labelled frames."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vda.data.augmentation.copy_paste import paste_objects_at_source_positions
from vda.data.augmentation.geometric import GeometricAugmentation
from vda.data.batches import (
    IGNORE_LABEL,
    SIZE_MULTIPLE,
    ImageBatch,
    Targets,
    batch_images,
    batch_targets,
    round_up_to_multiple,
)
from vda.data.classes import find_class_indices
from vda.detection.detectors.base import Detector
from vda.detection.detectors.tiling import TILE_COUNT, compute_tile_side
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.video.compact import compute_object_sizes

# All values are empirical.
CROP_ZOOM_RANGE, FULL_FRAME_ZOOM_RANGE = (0.6, 1.6), (0.8, 1.0)
MIN_CROP_SIDE = 192  # smaller crops are mostly border, unlike full frames
# A crop is this many times as large as this quantile of the object sizes.
CROP_SIZE_RATIO, CROP_SIZE_QUANTILE = 1.2, 0.9
EDGE_CROP_PROBABILITY = 0.35  # the other crops contain an object
BATCH_PIXELS = 140_000
# Every so many steps, a batch is one wide crop. It shows whole the objects that small crops cut.
WIDE_CROP_PERIOD, WIDE_CROP_ZOOM_RANGE = 4, (0.7, 1.2)
LABELLED_PROBABILITY = 0.5  # that a sample is labelled, if there are also pseudo-labelled frames
LABELLED_REPEAT_COUNT = 10  # uses of each labelled frame in one epoch
INITIAL_MIN_TRACK_RANK = 0.5  # the curriculum starts with the tracks above this rank


class TrainingSet(NamedTuple):
    """The frames that a student trains on.

    Attributes:
        classes: The names that labels index. A class that the student lacks is background.
        pseudo_labelled: Frames with pseudo-labels. The sequence may change between steps.
        labelled: Frames with a user's labels.
    """

    classes: Sequence[str]
    pseudo_labelled: Sequence[PseudoLabeledFrame]
    labelled: Sequence[PseudoLabeledFrame] = ()

    @property
    def frames(self) -> list[PseudoLabeledFrame]:
        return [*self.labelled, *self.pseudo_labelled]

    @property
    def epoch_length(self) -> int:
        return LABELLED_REPEAT_COUNT * len(self.labelled) + len(self.pseudo_labelled)

    def select_objects(self, classes: Sequence[str]) -> list[PseudoLabeledFrame]:
        """Return `frames` with only the objects of `classes`."""
        labels = find_class_indices(classes, self.classes)
        return [frame.select(np.isin(frame.labels, labels)) for frame in self.frames]


class EdgeCropAugmentation(GeometricAugmentation):
    """Crops that cover a frame's edges, and the padding beyond them, as often as its centre."""

    def sample_crop_window(
        self, size: NDArray[np.int64], objects: NDArray[np.float64], rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        corner, extent = super().sample_crop_window(size, objects, rng)
        if rng.random() < EDGE_CROP_PROBABILITY and (extent < size).all():
            # A smaller crop is padded back to SIZE_MULTIPLE, as a full frame is at inference.
            extent = extent - rng.integers(SIZE_MULTIPLE, size=2).clip(0, extent // 4)
            corner = rng.integers(-extent, size).clip(0, size - extent)
        return corner, extent


class PseudoLabelBatchSampler:
    """Maps a step number to a training batch, with that number as the random seed.

    Args:
        training_set: The frames to sample.
        student: The model, whose input size, tiling and active classes determine the batches.
        copy_paste: Whether to paste in objects from other frames.

    Attributes:
        batch_pixels: The pixels of a batch, before `batch_multiplier`.
        frames_per_batch: `batch_pixels`, over those that inference processes for a frame.
        batch_multiplier: The factor on the number of samples in every batch.
        curriculum_steps: The step from which all tracks are used; 0 disables the curriculum.
    """

    def __init__(self, training_set: TrainingSet, student: Detector, copy_paste: bool) -> None:
        self._training_set, self._copy_paste = training_set, copy_paste
        self._label_map = np.array(find_class_indices(training_set.classes, student.classes))
        self._resize = student.preprocessing.resize
        self.batch_multiplier, self.curriculum_steps = 1, 0

        frames = training_set.select_objects(student.classes)
        shapes = {frame.image.shape[1::-1] for frame in frames}
        input_sizes = [self._resize.compute_output_size(*shape) for shape in shapes]
        width, height = input_size = tuple(np.max(input_sizes, 0).tolist())
        zoom, inference_pixels = FULL_FRAME_ZOOM_RANGE, width * height
        if student.preprocessing.tiled:
            width, height = map(compute_tile_side, input_size)
            inference_pixels = TILE_COUNT * width * height
        elif student.supports_crops:
            object_sizes = compute_object_sizes(frames, self._resize)
            zoom, (width, height) = CROP_ZOOM_RANGE, _get_crop_size(object_sizes, input_size)
        self._augmentation = EdgeCropAugmentation(zoom=zoom, crop=(height, width), crop_on_object=1)
        self._batch_size = max(1, round(BATCH_PIXELS / (width * height)))
        self.batch_pixels = self._batch_size * width * height
        self.frames_per_batch = self.batch_pixels / inference_pixels

        self._wide_augmentation = None
        if student.supports_crops and self._batch_size > 1:
            wide_size = np.multiply(input_size, min(1, self.frames_per_batch) ** 0.5)
            wide_width, wide_height = np.ceil(wide_size).astype(int).tolist()
            self._wide_augmentation = GeometricAugmentation(
                zoom=WIDE_CROP_ZOOM_RANGE, crop=(wide_height, wide_width)
            )

    def __call__(self, step: int) -> tuple[ImageBatch, Targets]:
        rng = np.random.default_rng(step)
        min_rank = 0.0
        if self.curriculum_steps:
            min_rank = INITIAL_MIN_TRACK_RANK * max(0, 1 - step / self.curriculum_steps)
        augmentations: list[GeometricAugmentation] = [self._augmentation] * self._batch_size
        if self._wide_augmentation and (step + 1) % WIDE_CROP_PERIOD == 0:
            augmentations = [self._wide_augmentation]
        augmentations *= self.batch_multiplier
        samples = [self._draw_sample(augmentation, min_rank, rng) for augmentation in augmentations]
        images, *targets = zip(*samples, strict=True)
        return batch_images(images), batch_targets(*targets)

    def _draw_sample(
        self, augmentation: GeometricAugmentation, min_rank: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        _, frames, labelled = self._training_set
        if labelled and (not frames or rng.random() < LABELLED_PROBABILITY):
            frames = labelled
        frame = frames[int(rng.integers(len(frames)))]
        image, boxes, labels, ranks = frame.image, frame.boxes, frame.labels, frame.track_ranks
        if self._copy_paste:
            donors = [donor for donor in frames if donor.camera == frame.camera]
            image, boxes, labels, origins = paste_objects_at_source_positions(frame, donors, rng)
            ranks = np.array([source.track_ranks[row] for source, row in origins])
        student_labels = np.where(labels >= 0, self._label_map[labels.clip(0)], IGNORE_LABEL)
        keep_mask = student_labels != -1
        student_labels = np.where(ranks > min_rank, student_labels, IGNORE_LABEL)
        return augmentation.apply(
            image, boxes[keep_mask], student_labels[keep_mask], self._resize, rng
        )


def _get_crop_size(sizes: NDArray[np.float64], input_size: Sequence[int]) -> tuple[int, int]:
    """Return the (width, height) of a crop that fits the large object `sizes`, within `input_size`.

    Cropping around objects spends less of the budget on the empty parts of a scene.
    """
    large_size = np.quantile(sizes, CROP_SIZE_QUANTILE, 0) if len(sizes) else np.zeros(2)
    crop_size = [
        round_up_to_multiple(max(MIN_CROP_SIDE, round(CROP_SIZE_RATIO * side)))
        for side in large_size
    ]
    width, height = np.minimum(crop_size, input_size).tolist()
    return width, height

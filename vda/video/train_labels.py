"""`--train-labels`: read the few labelled frames that a user gives for training."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vda.data.batches import IGNORE_LABEL
from vda.data.classes import find_missing_classes, select_classes
from vda.data.dataset import Dataset
from vda.data.formats import TRAINING_SPLITS, mot, read_labelled
from vda.data.frames import FrameSource
from vda.data.images import ImageArray, read_image
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.detection.review_set import LABELS_FILE_NAME
from vda.errors import UserError
from vda.evaluation.frame_matching import select_frames
from vda.video.frame_sampling import MAX_FRAMES
from vda.video.ground_truth import list_labelled_classes, match_classes, match_source_frames
from vda.video.image_size import limit_image_size


@dataclass(frozen=True)
class TrainLabels:
    """Labelled images for training.

    Attributes:
        classes: The classes of which every object is labelled.
        frames: The images, downscaled as sampled frames are, with labels that index `classes`.
            An image that is not a frame of the input has the number 0.
        dataset: The labels as they were read.
    """

    classes: tuple[str, ...]
    frames: list[PseudoLabeledFrame]
    dataset: Dataset

    @classmethod
    def read(cls, path: str, source: FrameSource, selection: range, classes: Sequence[str]) -> Self:
        """Read the labels at `path`, with their own images or else with the frames of `source`.

        Args:
            path: A review set, or labels in any supported format.
            source: The input of the run.
            selection: The frame numbers of `source` that the run may use.
            classes: The classes to adapt. If empty, they are those that have labelled boxes.
        """
        review_labels = Path(path).expanduser() / LABELS_FILE_NAME
        dataset = read_labelled(review_labels if review_labels.is_file() else path, TRAINING_SPLITS)
        dataset.require_pixels()
        if not list_labelled_classes(dataset):
            raise UserError(f"{dataset.source} has no boxes to train on")
        dataset = match_classes(dataset, classes or list_labelled_classes(dataset))
        unlabelled_classes = find_missing_classes(classes, dataset.classes)
        classes = [name for name in classes if name not in unlabelled_classes]
        classes = classes or list_labelled_classes(dataset)

        if dataset.format == mot.FORMAT.name:  # a frame without rows may just not be labelled
            dataset = dataset.select_images(np.isin(range(len(dataset)), dataset.image_indices))
        dataset, numbers = _locate_images(select_classes(dataset, classes), source, selection)
        if len(dataset) > MAX_FRAMES:
            raise UserError(
                f"{dataset.source} has {len(dataset)} labelled images, and --train-labels takes at "
                f"most {MAX_FRAMES}. Train on more with vda train."
            )
        if len(np.unique(dataset.image_indices[~dataset.ignored])) < 2:
            raise UserError(
                f"{dataset.source}: at least two images need boxes, so that one can be held out"
            )
        return cls(tuple(classes), _load_frames(dataset, numbers, source), dataset)


def _find_existing_files(dataset: Dataset) -> NDArray[np.bool_]:
    return np.array([Path(file).is_file() for file in dataset.files.tolist()], bool)


def _locate_images(
    dataset: Dataset, source: FrameSource, selection: range
) -> tuple[Dataset, NDArray[np.int64]]:
    """Return `dataset` without the frames outside `selection`, and each image's frame number."""
    has_file = _find_existing_files(dataset)
    numbers = np.zeros(len(dataset), np.int64)
    if not source.live:
        # Images that exist need not be frames of `source`.
        with suppress(*([UserError] if has_file.all() else [])):
            numbers = match_source_frames(dataset, source)
    if len(missing_files := dataset.files[~has_file & (numbers == 0)]):
        raise UserError(
            f"{dataset.source}: {missing_files[0]} is missing, and is no frame of {source.name}"
        )
    keep_mask = has_file | select_frames(numbers, selection)
    if not keep_mask.any():
        raise UserError(f"{dataset.source}: --frames selects none of the labelled frames")
    return dataset.select_images(keep_mask), numbers[keep_mask]


def _load_frames(
    dataset: Dataset, numbers: NDArray[np.int64], source: FrameSource
) -> list[PseudoLabeledFrame]:
    def build_frame(index: int, image: ImageArray) -> PseudoLabeledFrame:
        record, downscaled = dataset[index], limit_image_size(image)
        labelled_size = dataset.sizes[index] if dataset.sizes[index].all() else image.shape[1::-1]
        boxes = record.boxes * np.tile(np.divide(downscaled.shape[1::-1], labelled_size), 2)
        labels = np.where(record.ignored, IGNORE_LABEL, record.labels)
        return PseudoLabeledFrame(
            int(numbers[index]), downscaled, boxes, labels, np.ones(len(boxes))
        )

    has_file = _find_existing_files(dataset)
    frames = {
        index: build_frame(index, read_image(dataset[index].path))
        for index in np.flatnonzero(has_file).tolist()
    }
    if pending := {int(numbers[index]): index for index in np.flatnonzero(~has_file).tolist()}:
        with closing(source.frames(range(min(pending), max(pending) + 1))) as source_frames:
            for number, _, image in source_frames:
                if (index := pending.pop(number, None)) is not None:
                    frames[index] = build_frame(index, image)
    if pending:
        raise UserError(f"{dataset.source}: cannot read frame {min(pending)} of {source.name}")
    return [frames[index] for index in dataset.get_frame_order()]

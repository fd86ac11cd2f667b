"""AP against the user's ground-truth labels. It is reported, and reaches no decision."""

import logging
from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import find_missing_classes, format_names, rename_classes
from vda.data.dataset import Dataset, DatasetBuilder
from vda.data.formats import TEST_SPLITS, read_labelled
from vda.data.frames import FrameSource
from vda.data.frames.image_sequence import ImageSequenceSource
from vda.data.images import read_size_or_unknown
from vda.detection.predictor import Prediction
from vda.errors import UserError
from vda.evaluation.average_precision import compute_average_precision
from vda.evaluation.frame_matching import (
    find_image_indices,
    match_frames,
    match_image_sequence,
    warn_of_unmatched_images,
)

log = logging.getLogger(__name__)

SIZE_TOLERANCE = 0.05  # relative: KITTI's sequences vary this much, and its labels state no size


class GroundTruthScorer:
    """Matches a label file to the frames of a source, and scores detections against it.

    Args:
        labels: The path of the ground truth, in any supported format.
        source: The frames that were labelled.
        classes: The detector's classes. A single one is matched to a single labelled class,
            whatever their names.

    Raises:
        UserError: If the labels do not match the classes, frames or image size.
    """

    def __init__(self, labels: str | Path, source: FrameSource, classes: Sequence[str]) -> None:
        ground_truth = read_labelled(labels, TEST_SPLITS)
        ground_truth.require_pixels()
        self._ground_truth = match_classes(ground_truth, classes)
        self._frame_numbers = match_source_frames(ground_truth, source)
        warn_of_unmatched_images(ground_truth, self._frame_numbers, source.name)

    def compute_ap(
        self,
        scored_frames: Container[int],
        frame_numbers: NDArray[np.int64],
        detections: Prediction,
        classes: Sequence[str],
    ) -> dict[str, Any] | None:
        """Compute AP on those of `scored_frames` that have labels.

        Args:
            scored_frames: The numbers of the frames that the detector has run on.
            frame_numbers: The (N,) frame number of each detection.
            detections: The N detections of all frames, in the source's pixels.
            classes: The names of the class indices in `detections`.

        Returns:
            The result of `compute_average_precision`, or None, with a warning, if it is undefined.
        """
        all_labels = self._ground_truth
        is_scored = np.array([number in scored_frames for number in self._frame_numbers.tolist()])
        if not is_scored.any():
            log.warning("AP is unavailable: %s has none of the scored frames", all_labels.source)
            return None
        ground_truth = all_labels.select_images(is_scored)
        if not is_scored.all():
            counts = f"{len(ground_truth)} of {len(all_labels)} images"
            description = f"the scored part of {all_labels.source} ({counts})"
            ground_truth = replace(ground_truth, source=description)
        if not _has_any_class(ground_truth, classes):
            names = format_names(classes)
            log.warning("AP is unavailable: %s has no boxes of %s", ground_truth.source, names)
            return None

        builder = DatasetBuilder("detections", classes)
        builder.clips_detections = True  # as `vda evaluate` does with MOTChallenge rows
        for file, size in zip(
            ground_truth.files.tolist(), ground_truth.sizes.tolist(), strict=True
        ):
            builder.add_image(file, size)
        image_indices = find_image_indices(frame_numbers, self._frame_numbers[is_scored])
        keep_mask = image_indices >= 0
        boxes, scores = detections.boxes[keep_mask].astype(float), detections.scores[keep_mask]
        builder.add_boxes(
            image_indices[keep_mask], detections.labels[keep_mask], boxes, scores=scores
        )
        try:
            return compute_average_precision(ground_truth, builder.build(quiet=True))
        except UserError as error:  # this must not discard the run's other results
            log.warning("AP is unavailable: %s", error)
            return None


def match_classes(labels: Dataset, classes: Sequence[str]) -> Dataset:
    """Return `labels`, with a single labelled class renamed to the single one of `classes`.

    Raises:
        UserError: If `labels` has no boxes of `classes`.
    """
    labelled_classes = list_labelled_classes(labels)
    if len(labelled_classes) == len(classes) == 1:
        return rename_classes(labels, {labelled_classes[0]: classes[0]})
    if not _has_any_class(labels, classes):
        hint = " Select the matching class with --classes." if len(labelled_classes) == 1 else ""
        raise UserError(
            f"{labels.source} has no boxes of {format_names(classes)}. "
            f"It has {format_names(labelled_classes)}.{hint}"
        )
    return labels


def match_source_frames(labels: Dataset, source: FrameSource) -> NDArray[np.int64]:
    """Return the frame number in `source` of each image of `labels`, or 0 if it has none.

    Raises:
        UserError: If the numbering is ambiguous, or the labels are for another image size.
    """
    if isinstance(source, ImageSequenceSource):
        frame_numbers = match_image_sequence(labels, source.files, source.name)
    else:
        frame_numbers = match_frames(labels, source.name, source.count)
    _check_image_sizes(labels, frame_numbers, source)
    return frame_numbers


def list_labelled_classes(dataset: Dataset) -> list[str]:
    """Return the classes of which `dataset` has at least one object."""
    return [name for name, count in dataset.count_boxes_by_class().items() if count]


def _has_any_class(dataset: Dataset, classes: Sequence[str]) -> bool:
    return len(find_missing_classes(classes, list_labelled_classes(dataset))) < len(classes)


def _check_image_sizes(
    ground_truth: Dataset, frame_numbers: NDArray[np.int64], source: FrameSource
) -> None:
    """Raise UserError if `ground_truth` was labelled on resized copies of `source`'s frames."""
    if source.live:
        return
    is_matched = frame_numbers > 0
    labelled_sizes = ground_truth.sizes[ground_truth.sizes.all(1) & is_matched]
    size = 0, 0
    if isinstance(source, ImageSequenceSource):
        size = read_size_or_unknown(source.files[frame_numbers[is_matched][0] - 1])
    else:
        with closing(source.frames(range(1, 2))) as frames:
            for frame in frames:
                size = frame.picture.shape[1], frame.picture.shape[0]
    if not (len(labelled_sizes) and all(size)):
        return
    if (abs(labelled_sizes / size - 1) > SIZE_TOLERANCE).any(1).all():
        width, height = labelled_sizes[0]
        raise UserError(
            f"{ground_truth.source} is for images of {width}x{height}, "
            f"but {source.name} has {size[0]}x{size[1]}"
        )

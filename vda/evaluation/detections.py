"""Read a detections file, and align its images with those of the ground truth."""

import logging
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import format_names
from vda.data.dataset import Dataset, DatasetBuilder
from vda.data.documents import read_text_prefix
from vda.data.formats import coco, mot, read_labelled, visdrone
from vda.data.result_location import locate_results
from vda.data.segments import get_active_path, list_segments
from vda.errors import UserError
from vda.evaluation.frame_matching import (
    find_image_indices,
    match_frames,
    match_image_names,
    select_frames,
    warn_of_unmatched_images,
)

log = logging.getLogger(__name__)

MOT_LABEL_COLUMN_COUNT = 9  # of a gt.txt; result files have 10
# If a smaller fraction of frames has detections, --frames was probably omitted. Empirical.
MIN_FRAME_COVERAGE = 0.9


def read_selected_detections(
    name: str | Path, ground_truth: Dataset, classes: Sequence[str], frames: Container[int]
) -> tuple[Dataset, NDArray[np.bool_]]:
    """Read detections in any supported format.

    Args:
        name: The path of a dataset with scores, a COCO results list, or MOTChallenge rows.
        ground_truth: The labels, which resolve COCO ids and frame numbers.
        classes: The names of classes 1, 2, ... in MOTChallenge rows. It may be empty if both
            sides have one class.
        frames: The frame numbers to evaluate.

    Returns:
        The detections, and a mask (images,) of the images of `ground_truth` in `frames`.
    """
    location = locate_results(name)
    path = location.path
    is_text_file = path.is_file() and path.suffix.lower() == ".txt"
    is_rotated = bool(list_segments(get_active_path(path)))
    if is_rotated or (is_text_file and not visdrone.FORMAT.find_parts(path)):
        return _read_mot_detections(path, ground_truth, classes, frames)
    image_mask = _select_images(ground_truth, np.array(ground_truth.get_frame_numbers()), frames)
    text = read_text_prefix(path) if path.is_file() else ""
    is_coco_results = text.startswith("[") and ('"image_id"' in text or '"name"' not in text)
    if is_coco_results:
        detections = coco.read_results(path, ground_truth)
    else:
        detections = read_labelled(location)
    if np.isnan(detections.scores).any():
        raise UserError(f"{name}: its boxes have no score. Give the labels first.")
    return detections, image_mask


def align_detections(detections: Dataset, ground_truth: Dataset) -> Dataset:
    """Return `detections` with the images of `ground_truth`, matched by name and in that order.

    Detections on other images are dropped.
    """
    image_indices = _match_images(ground_truth, detections)[detections.image_indices]
    aligned = replace(
        detections,
        files=ground_truth.files,
        sizes=ground_truth.sizes,
        image_ids=ground_truth.image_ids,
        image_indices=image_indices,
    )
    order = np.argsort(image_indices, kind="stable")
    return aligned.select_boxes(order[image_indices[order] >= 0])


def _select_images(
    ground_truth: Dataset, frame_numbers: NDArray[np.int64], frames: Container[int]
) -> NDArray[np.bool_]:
    """Return a mask of the images whose `frame_numbers` are in `frames`. It must not be empty."""
    image_mask = select_frames(frame_numbers, frames)
    if not image_mask.any():
        raise UserError(
            f"{ground_truth.source}: has {len(ground_truth)} images, of frames "
            f"{frame_numbers.min()} to {frame_numbers.max()}, so --frames selects none"
        )
    return image_mask


def _read_mot_detections(
    path: Path, ground_truth: Dataset, classes: Sequence[str], frames: Container[int]
) -> tuple[Dataset, NDArray[np.bool_]]:
    rows = mot.read_rows(path)
    last_frame = int(rows.frames.max(initial=0))
    frame_numbers = match_frames(ground_truth, path, last_row_frame=last_frame, selection=frames)
    warn_of_unmatched_images(ground_truth, frame_numbers, path)
    image_mask = _select_images(ground_truth, frame_numbers, frames)
    if not np.isnan(ground_truth.scores).all():
        raise UserError(f"{ground_truth.source}: contains detections. Give the labels first.")
    has_label_columns = (rows.table.widths == MOT_LABEL_COLUMN_COUNT).all()
    if (rows.tracks >= 0).any() and has_label_columns and not rows.has_scores:
        raise UserError(f"{path}: its rows have no score. Give the labels first.")
    if not classes:
        classes = [name for name, count in ground_truth.count_boxes_by_class().items() if count]
        if len(classes) != 1 or (rows.classes != 1).any():
            raise UserError(
                f"{path} has numeric class ids. Name them in order with --classes, as for "
                f"vda detect. The labels have {format_names(classes)}."
            )
    rows.require_classes(len(classes))

    builder = DatasetBuilder(path)
    # MOTChallenge labels also extend past the image, and are clipped to it.
    builder.clips_detections = True
    for file, size in zip(ground_truth.files.tolist(), ground_truth.sizes.tolist(), strict=True):
        builder.add_image(file, size)
    image_indices = find_image_indices(rows.frames, frame_numbers)
    matched_rows = np.flatnonzero(image_indices >= 0)
    if unmatched_count := len(image_indices) - len(matched_rows):
        first_line = rows.table.where(int(np.argmin(image_indices)))
        builder.report("skipped {} rows on unlabelled frames", [first_line], unmatched_count)
    builder.add_boxes(
        image_indices[matched_rows],
        builder.register_classes(classes)[rows.classes[matched_rows] - 1],
        rows.boxes[matched_rows],
        scores=rows.scores[matched_rows],
        where=lambda index: rows.table.where(matched_rows[index]),
    )
    covered_count = image_mask[np.unique(image_indices[matched_rows])].sum()
    if covered_count < MIN_FRAME_COVERAGE * image_mask.sum():
        log.warning(
            "%s has rows for only %d of %d frames. If it was made with --frames, "
            "pass the same --frames here.",
            path,
            covered_count,
            image_mask.sum(),
        )
    return builder.build(), image_mask


def _match_images(ground_truth: Dataset, detections: Dataset) -> NDArray[np.int64]:
    """Return the index in `ground_truth` of each image of `detections`, or -1."""
    matches = np.arange(len(ground_truth))
    if not np.array_equal(ground_truth.files, detections.files):
        matches = match_image_names(detections.files.tolist(), ground_truth.files.tolist())
    missing_files = np.delete(ground_truth.files, matches[matches >= 0])
    if len(missing_files):
        if len(missing_files) == len(ground_truth):
            raise UserError(
                f"{detections.source} and {ground_truth.source} have no image in common"
            )
        log.warning(
            "%s lacks %d of the labelled images, such as %s; their objects count as missed",
            detections.source,
            len(missing_files),
            Path(missing_files[0]).stem,
        )
    expected_sizes = ground_truth.sizes[matches]
    has_both_sizes = (matches >= 0) & expected_sizes.all(1) & detections.sizes.all(1)
    resized_files = detections.files[has_both_sizes & (detections.sizes != expected_sizes).any(1)]
    if len(resized_files):
        raise UserError(f"{resized_files[0]} has a different size in {ground_truth.source}")
    return matches

"""Sparse box overlaps, computed for a whole dataset at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import Dataset

CHUNK_PAIR_COUNT = 100_000  # candidate pairs per vectorized chunk, which bounds memory


def find_overlapping_pairs(
    detections: Dataset, ground_truth: Dataset, threshold: float, use_ioa: bool = False
) -> tuple[NDArray[Any], ...]:
    """Apply `find_overlaps` to `detections` and `ground_truth`, which have the same images."""
    return find_overlaps(
        detections.boxes,
        detections.image_indices,
        ground_truth.boxes,
        ground_truth.image_indices,
        threshold,
        use_ioa,
    )


def find_overlaps(
    boxes: NDArray[Any],
    image_indices: NDArray[np.int64],
    other_boxes: NDArray[Any],
    other_image_indices: NDArray[np.int64],
    threshold: float,
    use_ioa: bool = False,
) -> tuple[NDArray[Any], ...]:
    """Find the pairs of boxes in the same image whose overlap exceeds `threshold`.

    Args:
        boxes: (N, 4), as x1 y1 x2 y2.
        image_indices: The image of each of `boxes`, (N,).
        other_boxes: (M, 4).
        other_image_indices: The image of each of `other_boxes`, (M,), sorted.
        threshold: The exclusive lower bound of the overlap.
        use_ioa: Measure intersection over the area of the box in `boxes` (IoA), instead of IoU.

    Returns:
        Three arrays with one entry per pair: the index in `boxes` (sorted), the index in
        `other_boxes`, and the overlap.
    """
    # The candidates of boxes[i] are other_boxes[starts[i] : starts[i] + counts[i]].
    starts = np.searchsorted(other_image_indices, image_indices)
    counts = np.searchsorted(other_image_indices, image_indices, "right") - starts
    chunk_starts = np.flatnonzero(np.diff(np.cumsum(counts) // CHUNK_PAIR_COUNT)) + 1
    x1, y1, x2, y2 = np.array(boxes.T, order="C")
    other_x1, other_y1, other_x2, other_y2 = np.array(other_boxes.T, order="C")
    areas = (x2 - x1) * (y2 - y1)
    other_areas = (other_x2 - other_x1) * (other_y2 - other_y1)
    results = []
    for chunk in np.split(np.arange(len(counts)), chunk_starts):
        rows = np.repeat(chunk, counts[chunk])  # indices in `boxes`
        offsets = starts[chunk] - (np.cumsum(counts[chunk]) - counts[chunk])
        columns = np.arange(len(rows)) + np.repeat(offsets, counts[chunk])  # in `other_boxes`
        widths = np.minimum(x2[rows], other_x2[columns]) - np.maximum(x1[rows], other_x1[columns])
        rows, columns, widths = rows[widths > 0], columns[widths > 0], widths[widths > 0]
        heights = np.minimum(y2[rows], other_y2[columns]) - np.maximum(y1[rows], other_y1[columns])
        intersections = widths * heights.clip(0)
        divisors = areas[rows] if use_ioa else areas[rows] + other_areas[columns] - intersections
        overlaps = intersections / np.where(divisors > 0, divisors, 1)
        results.append([values[overlaps > threshold] for values in (rows, columns, overlaps)])
    return tuple(map(np.concatenate, zip(*results, strict=True)))


def find_boxes_in_regions(
    detections: Dataset, regions: Dataset, threshold: float
) -> NDArray[np.bool_]:
    """Return a mask (N,) of the `detections` whose IoA with one of `regions` is > `threshold`."""
    is_inside = np.zeros(len(detections.boxes), bool)
    is_inside[find_overlapping_pairs(detections, regions, threshold, use_ioa=True)[0]] = True
    return is_inside

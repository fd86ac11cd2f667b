"""KITTI's 2D AP40 per difficulty level, with its rules for neutral classes and DontCare regions.

In this module, `rows` index detections and `columns` index ground-truth objects.
"""

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import find_class_indices, normalize_class_name
from vda.data.dataset import ANY_CLASS, Dataset
from vda.evaluation.coco_ap import interpolate_precisions
from vda.evaluation.overlaps import find_boxes_in_regions, find_overlapping_pairs

# The KITTI benchmark's parameters.
MIN_HEIGHTS = {"easy": 40, "moderate": 25, "hard": 25}  # pixels
VEHICLE_IOU_THRESHOLD, DEFAULT_IOU_THRESHOLD = 0.7, 0.5
RECALL_POINT_COUNT = 40
VEHICLE_CLASSES = "car", "van", "truck", "tram", "bus", "vehicle"
# A detection of the key's class that matches an object of the value's class is ignored.
NEUTRAL_CLASSES = {"car": "van", "pedestrian": "person_sitting", "person": "person_sitting"}


def compute_kitti_ap(
    ground_truth: Dataset, detections: Dataset, class_name: str
) -> dict[str, float | None]:
    """Compute KITTI's AP40 for one class.

    Args:
        ground_truth: The labels.
        detections: Predicted boxes with scores, on the same images in the same order.
        class_name: The class to evaluate.

    Returns:
        KITTI_AP40_easy, KITTI_AP40_moderate and KITTI_AP40_hard, from 0 to 1. A level without
        objects has the value None.
    """
    class_name = normalize_class_name(class_name)
    threshold = VEHICLE_IOU_THRESHOLD if class_name in VEHICLE_CLASSES else DEFAULT_IOU_THRESHOLD
    class_mask = _get_class_mask(ground_truth, class_name)
    neutral_mask = _get_class_mask(ground_truth, NEUTRAL_CLASSES.get(class_name, class_name))
    is_region = (ground_truth.labels == ANY_CLASS) | (class_mask & ground_truth.ignored)
    regions = ground_truth.select_boxes(is_region)
    objects = ground_truth.select_boxes((class_mask | neutral_mask) & ~ground_truth.ignored)
    # As in the benchmark, a detection below the minimum height can match an object of any class.
    may_be_small = _compute_heights(detections) < max(MIN_HEIGHTS.values())
    detections = detections.select_boxes(_get_class_mask(detections, class_name) | may_be_small)
    pairs = find_overlapping_pairs(detections, objects, threshold)
    is_in_region = find_boxes_in_regions(detections, regions, threshold)

    ap_by_level: dict[str, float | None] = {}
    for level, (level_name, min_height) in enumerate(MIN_HEIGHTS.items()):
        valid_objects = _get_class_mask(objects, class_name) & (objects.levels <= level)
        valid_objects &= _compute_heights(objects) > min_height
        is_small = _compute_heights(detections) < min_height
        valid_detections = _get_class_mask(detections, class_name) & ~is_small

        pair_mask = (valid_detections | is_small)[pairs[0]]
        rows, columns, ious = (values[pair_mask] for values in pairs)
        score_thresholds = _select_score_thresholds(
            rows, columns, detections.scores, valid_objects, valid_detections
        )

        pair_mask = valid_detections[rows]
        rows, columns, ious = rows[pair_mask], columns[pair_mask], ious[pair_mask]
        order = np.lexsort((rows, -ious, columns))
        is_above_threshold = detections.scores[:, None] >= score_thresholds
        true_counts, is_unmatched = _match_per_threshold(
            rows[order], columns[order], is_above_threshold, valid_objects
        )
        false_counts = is_unmatched[valid_detections & ~is_in_region].sum(0)
        precisions = interpolate_precisions(true_counts / np.maximum(true_counts + false_counts, 1))
        ap = precisions[1:].sum() / RECALL_POINT_COUNT  # AP40 omits the point at recall 0
        ap_by_level[f"KITTI_AP40_{level_name}"] = ap if valid_objects.any() else None
    return ap_by_level


def _get_class_mask(dataset: Dataset, class_name: str) -> NDArray[np.bool_]:
    [label] = find_class_indices([class_name], dataset.classes)
    return (dataset.labels == label) & (label >= 0)


def _compute_heights(dataset: Dataset) -> NDArray[np.float64]:
    return dataset.boxes[:, 3] - dataset.boxes[:, 1]


def _select_score_thresholds(
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    scores: NDArray[np.float64],
    valid_objects: NDArray[np.bool_],
    valid_detections: NDArray[np.bool_],
) -> NDArray[np.float64]:
    """Return the scores whose recall is nearest to 0, 1/40, 2/40, ...

    For this step, each object is matched to its highest-scoring unmatched detection.
    """
    order = np.lexsort((rows, -scores[rows], columns))
    column_by_row: dict[int, int] = {}
    last_matched_column = -1
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if column != last_matched_column and row not in column_by_row:
            column_by_row[row] = last_matched_column = column
    matched_rows = np.fromiter(column_by_row, np.int64)
    matched_columns = np.fromiter(column_by_row.values(), np.int64)
    is_true_positive = valid_detections[matched_rows] & valid_objects[matched_columns]
    true_scores = np.sort(scores[matched_rows[is_true_positive]])[::-1].tolist()

    thresholds, target_recall, object_count = [], 0.0, int(valid_objects.sum())
    for count, score in enumerate(true_scores, 1):
        recall, next_recall = count / object_count, (count + 1) / object_count
        if count == len(true_scores) or next_recall - target_recall >= target_recall - recall:
            thresholds.append(score)
            target_recall += 1 / RECALL_POINT_COUNT
    return np.array(thresholds)


def _match_per_threshold(
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    is_above_threshold: NDArray[np.bool_],
    valid_objects: NDArray[np.bool_],
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Match each object to its highest-IoU unmatched detection, at each of T score thresholds.

    The T matchings are independent, and run together as the bits of an integer.

    Args:
        rows: The detection of each overlapping pair.
        columns: The object of each pair. Pairs are sorted by object, then by descending IoU.
        is_above_threshold: Whether each detection reaches each threshold, (N, T).
        valid_objects: A mask (M,) of the objects that count at this level.

    Returns:
        The true-positive counts (T,), and a mask (N, T) of the detections that reach a threshold
        and remain unmatched.
    """
    bits = 1 << np.arange(is_above_threshold.shape[1])
    paired_rows = np.unique(rows)
    bitsets = is_above_threshold[paired_rows] @ bits
    available_bits = dict(zip(paired_rows.tolist(), bitsets.tolist(), strict=True))
    matched_bits = [0] * len(valid_objects)
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        new_bits = available_bits[row] & ~matched_bits[column]
        available_bits[row] ^= new_bits
        matched_bits[column] |= new_bits
    is_unmatched = is_above_threshold.copy()
    is_unmatched[paired_rows] = np.fromiter(available_bits.values(), np.int64)[:, None] & bits
    valid_bitsets = np.array(matched_bits, np.int64)[valid_objects]
    true_counts = np.array([np.count_nonzero(valid_bitsets & bit) for bit in bits], np.int64)
    return true_counts, is_unmatched

"""Pascal VOC's AP at an IoU of 0.5. Class-specific ignore regions are its `difficult` objects."""

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import select_classes
from vda.data.dataset import ANY_CLASS, Dataset
from vda.evaluation.coco_ap import interpolate_precisions
from vda.evaluation.overlaps import find_boxes_in_regions, find_overlapping_pairs

IOU_THRESHOLD = 0.5
# Computed as in the reference code, including its floating-point error (0.30000000000000004).
VOC07_RECALL_THRESHOLDS = np.arange(0, 1.1, 0.1)


def compute_voc_ap(
    ground_truth: Dataset, detections: Dataset, class_name: str
) -> dict[str, float | None]:
    """Return VOC_AP50 of `class_name`, from 0 to 1, with all-point interpolation (VOC 2010+).

    `ground_truth` and `detections` have the same images, in the same order.
    """
    recalls, precisions = _compute_precision_recall(ground_truth, detections, class_name)
    return {"VOC_AP50": float(np.diff(recalls, prepend=0) @ precisions)}


def compute_voc07_ap(
    ground_truth: Dataset, detections: Dataset, class_name: str
) -> dict[str, float | None]:
    """Return VOC07_AP50 of `class_name`, from 0 to 1, with 11-point interpolation.

    `ground_truth` and `detections` have the same images, in the same order.
    """
    recalls, precisions = _compute_precision_recall(ground_truth, detections, class_name)
    indices = np.searchsorted(recalls, VOC07_RECALL_THRESHOLDS)
    return {"VOC07_AP50": np.append(precisions, 0)[indices].mean()}


def _compute_precision_recall(
    ground_truth: Dataset, detections: Dataset, class_name: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the recall and the interpolated precision after each non-ignored detection."""
    ground_truth = select_classes(ground_truth, [class_name])
    objects = ground_truth.select_boxes(ground_truth.labels != ANY_CLASS)
    regions = ground_truth.select_boxes(ground_truth.labels == ANY_CLASS)
    detections = select_classes(detections, [class_name])
    detections = detections.select_boxes(np.argsort(-detections.scores, kind="stable"))

    # Rows index detections and columns index objects. A detection can match only its highest-IoU
    # object, and is a false positive if a higher-scoring detection has matched that object.
    rows, columns, ious = find_overlapping_pairs(detections, objects, IOU_THRESHOLD)
    order = np.lexsort((-ious, rows))
    rows, best_pairs = np.unique(rows[order], return_index=True)
    columns = columns[order][best_pairs]
    _, first_pairs = np.unique(columns, return_index=True)
    is_true_positive = np.zeros(len(detections.boxes), bool)
    is_true_positive[rows[first_pairs]] = True

    is_ignored = ~is_true_positive & find_boxes_in_regions(detections, regions, IOU_THRESHOLD)
    is_ignored[rows[objects.ignored[columns]]] = True  # matches of `difficult` objects
    true_counts = np.cumsum(is_true_positive[~is_ignored])
    precisions = true_counts / np.arange(1, len(true_counts) + 1)
    return true_counts / (~objects.ignored).sum(), interpolate_precisions(precisions)

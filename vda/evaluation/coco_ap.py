"""COCO's matching of detections to ground truth, and the AP and error counts derived from it.

pycocotools returns only totals, whereas bootstrap intervals and error analysis need the result of
every detection. The tests check this implementation against pycocotools.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import select_classes
from vda.data.dataset import Dataset
from vda.evaluation.assignment import find_contested_edges
from vda.evaluation.label_free import CONFIDENT_SCORE
from vda.evaluation.overlaps import find_overlapping_pairs

# COCO's evaluation parameters.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AP50_INDEX, AP75_INDEX = 0, 5  # in IOU_THRESHOLDS
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
MAX_DETECTIONS = 100  # per class and image

BACKGROUND_IOU = 0.1  # separates background from localization errors (Hoiem et al. 2012)
# COCO's thresholds are inclusive: `iou > threshold * _INCLUSIVE_FACTOR` stands for `>=`.
_INCLUSIVE_FACTOR = 1 - 1e-10


@dataclass(frozen=True)
class MatchResults:
    """The matching of one class's N detections, sorted by descending score, at T IoU thresholds.

    A detection that is neither a true nor a false positive is ignored.

    Attributes:
        image_indices: The image of each detection, (N,).
        true_positives: A mask (T, N).
        false_positives: A mask (T, N).
        object_counts: The number of ground-truth objects in each image, (images,).
    """

    image_indices: NDArray[np.int64]
    true_positives: NDArray[np.bool_]
    false_positives: NDArray[np.bool_]
    object_counts: NDArray[np.int64]

    def compute_precisions(
        self, image_weights: NDArray[np.int64] | None = None
    ) -> NDArray[np.float64]:
        """Compute the interpolated precision at each of RECALL_THRESHOLDS.

        Args:
            image_weights: How often a bootstrap sample contains each image, (images,). By
                default, once.

        Returns:
            Precisions (T, 101), which are NaN if there is no ground-truth object.
        """
        if image_weights is None:
            image_weights = np.ones_like(self.object_counts)
        object_count = self.object_counts @ image_weights
        if not object_count:
            return np.full((len(self.true_positives), len(RECALL_THRESHOLDS)), np.nan)
        weights, curves = image_weights[self.image_indices], []
        for is_true, is_false in zip(self.true_positives, self.false_positives, strict=True):
            # Recall changes only at true positives, so only those are points of the curve.
            true_counts = weights[is_true].cumsum()
            false_counts = (weights * is_false).cumsum()[is_true]
            # The appended 0 is the precision at recalls that are never reached.
            precisions = np.append(true_counts / np.maximum(true_counts + false_counts, 1), 0)
            indices = np.searchsorted(true_counts / object_count, RECALL_THRESHOLDS)
            curves.append(interpolate_precisions(precisions)[indices])
        return np.array(curves)


def interpolate_precisions(precisions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replace each of `precisions` (N,), ordered by recall, with the maximum from there on."""
    return np.maximum.accumulate(precisions[::-1])[::-1]


def match_detections(
    ground_truth: Dataset,
    detections: Dataset,
    class_name: str,
    iou_thresholds: NDArray[np.float64] = IOU_THRESHOLDS,
    area_range: tuple[float, float] = (0, np.inf),
) -> MatchResults:
    """Match one class's detections to ground truth greedily, by descending score.

    Args:
        ground_truth: The labels. Ignore regions are treated as COCO's crowd regions.
        detections: Predicted boxes with scores, on the same images in the same order.
        class_name: The class to match.
        iou_thresholds: (T,), ascending.
        area_range: Objects and unmatched detections whose area in pixels is outside this
            inclusive range are ignored.

    Returns:
        The result of each detection, for at most MAX_DETECTIONS per image.
    """
    ground_truth = select_classes(ground_truth, [class_name])
    detections = _select_top_detections(select_classes(detections, [class_name]))
    regions = ground_truth.select_boxes(ground_truth.ignored)
    objects = ground_truth.select_boxes(~ground_truth.ignored)
    object_in_range = _is_in_area_range(objects, area_range)
    detection_in_range = _is_in_area_range(detections, area_range)
    thresholds = iou_thresholds * _INCLUSIVE_FACTOR

    # Rows index detections and columns index objects. As in pycocotools, a detection prefers an
    # object in the area range, then the highest IoU, then the last object.
    rows, columns, ious = find_overlapping_pairs(detections, objects, thresholds[0])
    order = np.lexsort((-columns, -ious, ~object_in_range[columns], rows))
    rows, columns, ious = rows[order], columns[order], ious[order]

    max_region_ioas = np.zeros(len(detections.boxes))
    region_rows, _, ioas = find_overlapping_pairs(detections, regions, thresholds[0], use_ioa=True)
    np.maximum.at(max_region_ioas, region_rows, ioas)

    true_positives, false_positives = np.zeros((2, len(thresholds), len(detections.boxes)), bool)
    for index, threshold in enumerate(thresholds):
        is_candidate = ious > threshold
        matched_rows, matched_columns = _match_greedily(rows[is_candidate], columns[is_candidate])
        true_positives[index, matched_rows] = object_in_range[matched_columns]
        false_positives[index] = detection_in_range & (max_region_ioas <= threshold)
        false_positives[index, matched_rows] = False
    order = np.argsort(-detections.scores, kind="stable")
    return MatchResults(
        detections.image_indices[order],
        true_positives[:, order],
        false_positives[:, order],
        np.bincount(objects.image_indices[object_in_range], minlength=len(objects)),
    )


def compute_coco_ap(
    ground_truth: Dataset, detections: Dataset, class_name: str
) -> dict[str, float | None]:
    """Return AP50, AP75 and AP, from 0 to 1. The arguments are as for `match_detections`."""
    ap_by_iou = match_detections(ground_truth, detections, class_name).compute_precisions().mean(1)
    return {"AP50": ap_by_iou[AP50_INDEX], "AP75": ap_by_iou[AP75_INDEX], "AP": ap_by_iou.mean()}


def count_error_types(
    ground_truth: Dataset, detections: Dataset, classes: list[str]
) -> dict[str, int]:
    """Count confident detections by error type at an IoU of 0.5, after Hoiem et al. 2012.

    Args:
        ground_truth: The labels.
        detections: Predicted boxes with scores, on the same images in the same order.
        classes: The classes to count.

    Returns:
        Counts under the keys that metrics.json stores: "right" (true positives), "missed" (false
        negatives), and the false positives "twice" (duplicate), "wrong class" (classification),
        "badly placed" (localization) and "nothing" (background).
    """
    ground_truth = select_classes(ground_truth, classes)
    objects = ground_truth.select_boxes(~ground_truth.ignored)
    detections = select_classes(detections, classes)
    detections = detections.select_boxes(detections.scores >= CONFIDENT_SCORE)
    counts = dict.fromkeys(
        ("right", "missed", "twice", "wrong class", "badly placed", "nothing"), 0
    )
    for label, class_name in enumerate(classes):
        class_detections = _select_top_detections(select_classes(detections, [class_name]))
        matches = match_detections(ground_truth, class_detections, class_name, IOU_THRESHOLDS[:1])
        counts["right"] += int(matches.true_positives.sum())
        counts["missed"] += int(matches.object_counts.sum() - matches.true_positives.sum())

        # The false positives that have no error type yet, in the order of `class_detections`.
        pending = np.zeros(len(class_detections.boxes), bool)
        pending[np.argsort(-class_detections.scores, kind="stable")] = matches.false_positives[0]
        rows, columns, ious = find_overlapping_pairs(class_detections, objects, BACKGROUND_IOU)
        is_same_class = objects.labels[columns] == label
        is_localized = ious > IOU_THRESHOLDS[AP50_INDEX] * _INCLUSIVE_FACTOR
        for error_type, pair_mask in (  # the first type that applies is counted
            ("twice", is_same_class & is_localized),
            ("wrong class", is_localized),
            ("badly placed", is_same_class),
        ):
            counts[error_type] += int(pending[np.unique(rows[pair_mask])].sum())
            pending[rows[pair_mask]] = False
        counts["nothing"] += int(pending.sum())
    return counts


def _match_greedily(
    rows: NDArray[np.intp], columns: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Accept the pairs (`rows[i]`, `columns[i]`) in order, unless the row or column is matched."""
    is_accepted = ~find_contested_edges(rows, columns)  # only the others need the Python loop
    indices = np.flatnonzero(~is_accepted)
    matched_rows, matched_columns = set(), set()
    for index, row, column in np.stack([indices, rows[indices], columns[indices]], 1).tolist():
        if row not in matched_rows and column not in matched_columns:
            is_accepted[index] = True
            matched_rows.add(row)
            matched_columns.add(column)
    return rows[is_accepted], columns[is_accepted]


def _select_top_detections(detections: Dataset) -> Dataset:
    """Keep the MAX_DETECTIONS highest scores of each image, sorted by descending score."""
    detections = detections.select_boxes(np.lexsort((-detections.scores, detections.image_indices)))
    image_starts = np.searchsorted(detections.image_indices, detections.image_indices)
    ranks = np.arange(len(detections.boxes)) - image_starts
    return detections.select_boxes(ranks < MAX_DETECTIONS)


def _is_in_area_range(dataset: Dataset, area_range: tuple[float, float]) -> NDArray[np.bool_]:
    areas = (dataset.boxes[:, 2:] - dataset.boxes[:, :2]).prod(1)
    return (areas >= area_range[0]) & (areas <= area_range[1])

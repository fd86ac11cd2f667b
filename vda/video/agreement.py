"""Agreement: a model's AP against pseudo-labels, by class, with its rate of duplicate boxes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import nms

from vda.data.classes import select_classes
from vda.data.dataset import ANY_CLASS, Dataset, DatasetBuilder
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.evaluation.coco_ap import AP50_INDEX, MAX_DETECTIONS, match_detections
from vda.evaluation.overlaps import find_overlapping_pairs

# All values are empirical.
SAME_POSITION_IOU = 0.5  # boxes in different frames that overlap more may be one static object
DUPLICATE_IOA = 0.7  # a false positive with more of its area inside an object repeats that object
MIN_SCORE_THRESHOLD = 0.05


class ClassAgreement(NamedTuple):
    """The agreement on one class.

    Attributes:
        ap50: In percent.
        ap: In percent, averaged over IoU thresholds, so that it reflects localization.
        box_count: The number of pseudo-labels.
        position_count: The number of those that remain if a static object counts once.
    """

    ap50: float
    ap: float
    box_count: int
    position_count: int


class Agreement(NamedTuple):
    """The agreement of one model. All but `by_class` cover the adapted classes, by box count.

    Attributes:
        ap50: In percent.
        ap: In percent, averaged over IoU thresholds.
        duplicates: Surplus boxes on objects at `score_threshold`, per 100 objects.
        score_threshold: The minimum score that maximizes F1.
        by_class: The figures of every class that has pseudo-labels, adapted or not.
        flip_consistency: The result of `compute_flip_consistency`, if it was measured.
    """

    ap50: float
    ap: float
    duplicates: float
    score_threshold: float
    by_class: dict[str, ClassAgreement]
    flip_consistency: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as metrics.json has them."""
        return {
            "AP50": self.ap50,
            "AP": self.ap,
            "duplicates": self.duplicates,
            "flip_consistency": self.flip_consistency and round(self.flip_consistency, 3),
            "score_threshold": self.score_threshold,
            "classes": {
                name: {"AP50": row.ap50, "AP": row.ap, "boxes": row.box_count}
                for name, row in self.by_class.items()
            },
        }


def compute_agreement(
    predictions: Sequence[Prediction],
    pseudo_labels: Sequence[PseudoLabeledFrame],
    classes: Sequence[str],
    adapted_classes: Sequence[str],
) -> Agreement:
    """Score `predictions` against `pseudo_labels`, which both have one entry per frame.

    Labels index `classes`. At least one pseudo-label must be of `adapted_classes`.
    """
    targets, detections = _build_datasets(predictions, pseudo_labels, classes)
    by_class, scores, true_flags, false_flags, duplicate_flags = {}, [], [], [], []
    for name, box_count in targets.count_boxes_by_class().items():
        if not box_count:
            continue
        objects = select_classes(targets.select_boxes(~targets.ignored), [name])
        class_detections = select_classes(detections, [name])
        matches = match_detections(targets, class_detections, name)
        ap_by_iou = 100 * matches.compute_precisions().mean(1)
        position_count = _count_positions(objects.boxes)
        by_class[name] = ClassAgreement(
            _round(ap_by_iou[AP50_INDEX]), _round(ap_by_iou.mean()), box_count, position_count
        )
        if name in adapted_classes:
            order = np.argsort(-class_detections.scores, kind="stable")
            rows, _, _ = find_overlapping_pairs(
                class_detections, objects, DUPLICATE_IOA, use_ioa=True
            )
            scores.append(class_detections.scores[order])
            true_flags.append(matches.true_positives[AP50_INDEX])
            false_flags.append(matches.false_positives[AP50_INDEX])
            duplicate_flags.append(false_flags[-1] & np.isin(order, rows))

    adapted = np.array([row for name, row in by_class.items() if name in adapted_classes])
    ap50s, aps, box_counts, _ = adapted.T
    all_scores, is_true, is_false, is_duplicate = map(
        np.concatenate, (scores, true_flags, false_flags, duplicate_flags)
    )
    threshold = find_best_f1_threshold(all_scores, is_true, is_false, box_counts.sum())
    return Agreement(
        _round(np.average(ap50s, weights=box_counts)),
        _round(np.average(aps, weights=box_counts)),
        _round(100 * is_duplicate[all_scores >= threshold].sum() / box_counts.sum()),
        threshold,
        by_class,
    )


def find_best_f1_threshold(
    scores: NDArray[np.floating],
    is_true: NDArray[np.bool_],
    is_false: NDArray[np.bool_],
    object_count: float,
) -> float:
    """Return the threshold with the highest F1, midway between the two scores that it separates.

    Args:
        scores: The (N,) scores of the detections.
        is_true: The (N,) mask of true positives.
        is_false: The (N,) mask of false positives. The remaining detections are ignored.
        object_count: The number of objects.
    """
    rows = np.flatnonzero(is_true | is_false)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    if not len(rows):
        return MIN_SCORE_THRESHOLD
    best = (is_true[rows].cumsum() / (np.arange(1, len(rows) + 1) + object_count)).argmax()
    midpoint = np.append(scores[rows], 0)[best : best + 2].mean()
    return max(MIN_SCORE_THRESHOLD, float(np.floor(1000 * midpoint) / 1000))


def _build_datasets(
    predictions: Sequence[Prediction],
    pseudo_labels: Sequence[PseudoLabeledFrame],
    classes: Sequence[str],
) -> tuple[Dataset, Dataset]:
    """Return the targets, and the detections that COCO's limit per image and class allows."""
    target_builder = DatasetBuilder("pseudo-labels", classes)
    detection_builder = DatasetBuilder("detections", classes)
    for index, (frame, prediction) in enumerate(zip(pseudo_labels, predictions, strict=True)):
        for builder in target_builder, detection_builder:
            builder.add_image(f"{index:09}", frame.image.shape[1::-1])
        target_labels = np.where(frame.labels < 0, ANY_CLASS, frame.labels)
        target_builder.add_boxes(index, target_labels, frame.boxes)
        # Each detection's rank within its class, since `prediction` is sorted by score.
        ranks = np.tril(prediction.labels[:, None] == prediction.labels, -1).sum(1)
        boxes, labels, scores = prediction.select(ranks < MAX_DETECTIONS)
        detection_builder.add_boxes(index, labels, boxes, scores=scores)
    return target_builder.build(quiet=True), detection_builder.build(quiet=True)


def _count_positions(boxes: NDArray[np.float64]) -> int:
    tensor = torch.from_numpy(boxes)
    return len(nms(tensor, tensor.new_ones(len(boxes)), SAME_POSITION_IOU))


def _round(percent: float | np.floating) -> float:
    return round(float(percent), 1)

"""Scoring runs without labels, by their agreement with other runs and with themselves."""

from collections.abc import Mapping, Sequence

import numpy as np

from vda.data.dataset import Dataset
from vda.detection.pseudo_labels.target_views import TargetPredictions
from vda.detection.pseudo_labels.thresholds import threshold_pseudo_labels
from vda.detection.pseudo_labels.tta import (
    convert_predictions_to_dataset,
    fuse_boxes,
)
from vda.evaluation.coco_ap import match_detections


def compute_label_free_scores(
    predictions: Mapping[str, Sequence[TargetPredictions]],
    ensemble_names: Sequence[str],
    target: Dataset,
    classes: Sequence[str],
) -> dict[str, list[float] | None]:
    """Score every run by the geometric mean of its consensus AP50 and its stability.

    The consensus is a set of pseudo-labels fused from the ensemble's augmented views. Alone, it
    would penalize a run that is better than all others. Stability alone would reward a run that
    repeats its own errors.

    Args:
        predictions: The predictions on `target`, by row name and then by seed.
        ensemble_names: The rows whose runs generate the pseudo-labels.
        target: The unlabelled images.
        classes: The class names that the predicted labels index.

    Returns:
        By row name, each seed's score in percent; or None if there are no pseudo-labels.
    """
    ensemble = [run.augmented for name in ensemble_names for run in predictions[name]]
    fused_predictions = map(fuse_boxes, zip(*ensemble, strict=True))
    pseudo_labels = threshold_pseudo_labels(
        convert_predictions_to_dataset(target, classes, fused_predictions)
    )
    box_counts = pseudo_labels.count_boxes_by_class()
    labelled_classes = [name for name, count in box_counts.items() if count]
    if not labelled_classes:
        return dict.fromkeys(predictions)

    def compute_score(run: TargetPredictions) -> float:
        detections = convert_predictions_to_dataset(target, classes, run.original)
        ap50_per_class = [
            match_detections(pseudo_labels, detections, name).compute_precisions()[0].mean()
            for name in labelled_classes
        ]
        return round(100 * float(np.sqrt(np.mean(ap50_per_class) * run.compute_stability())), 2)

    return {name: [compute_score(run) for run in runs] for name, runs in predictions.items()}

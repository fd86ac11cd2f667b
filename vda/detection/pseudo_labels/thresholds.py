"""Score thresholds that split detections into pseudo-labels, ignore regions and background.

- `threshold_detections`: fixed thresholds, applied to a batch on the device (mean teacher).
- `threshold_pseudo_labels`: an Otsu threshold per class, applied to a dataset (self-training).
- `TrackThresholds`: thresholds for linking detections into tracks (cameras).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from vda.data.batches import IGNORE_LABEL, PADDING_LABEL, Detections, Targets
from vda.data.dataset import Dataset
from vda.detection.predictor import Prediction
from vda.evaluation.overlaps import find_overlapping_pairs

# All values are empirical.
MIN_SCORE = 0.15  # below this score, every detector outputs very many boxes
MIN_OTSU_THRESHOLD, MAX_OTSU_THRESHOLD = 0.3, 0.8
MIN_OTSU_SAMPLE_COUNT = 20
IGNORE_THRESHOLD_RATIO = 0.55  # ignore regions score at least this fraction of the class threshold
DUPLICATE_IOU = 0.4

MIN_NONEMPTY_FRAME_SCORE = 0.3  # a frame with a lower top score is taken to be empty
TYPICAL_SCORE_QUANTILE = 0.75
TYPICAL_SCORE_RANGE = 0.5, 0.999
# logit(threshold) = slope * logit(typical top score) - offset, for each field of TrackThresholds.
LOGIT_SLOPES = np.array([0.5, 0.42, 0.2])
LOGIT_OFFSETS = np.array([0.3, 0.9, 2.0])


def threshold_detections(
    detections: Detections, threshold: float, ignore_threshold: float
) -> Targets:
    """Convert a batch of detections into training targets, on their device.

    Args:
        detections: Boxes (B, N, 4), labels (B, N) and scores (B, N), sorted by descending score.
        threshold: The minimum score of a pseudo-label.
        ignore_threshold: The minimum score of an ignore region. Lower scores become padding.

    Returns:
        Targets with N rows per image. On a CPU, trailing rows of padding are removed.
    """
    is_ignored = (detections.labels >= 0) & (detections.scores >= ignore_threshold)
    labels = detections.labels.where(
        detections.scores >= threshold, torch.where(is_ignored, IGNORE_LABEL, PADDING_LABEL)
    )
    targets = Targets(detections.boxes, labels, torch.ones_like(detections.scores))
    if not labels.is_cpu:
        return targets
    # Matching takes time for every row, and counting rows on a CPU needs no device synchronization.
    row_count = max(1, int((labels != PADDING_LABEL).sum(1).max()))
    return Targets(*(column[:, :row_count] for column in targets))


def compute_otsu_threshold(scores: NDArray[np.float64]) -> float:
    """Return the threshold on `scores` (N,) that maximizes the between-class variance (Otsu 1979).

    It needs no prior on the number of objects. The result is clipped to `MIN_OTSU_THRESHOLD` and
    `MAX_OTSU_THRESHOLD`, and is their midpoint if there are too few scores.
    """
    scores = np.sort(scores[scores >= MIN_SCORE])
    if len(scores) < MIN_OTSU_SAMPLE_COUNT:
        return (MIN_OTSU_THRESHOLD + MAX_OTSU_THRESHOLD) / 2
    lower_counts = np.arange(1, len(scores))
    upper_counts = lower_counts[::-1]
    variances = (scores - scores.mean()).cumsum()[:-1] ** 2 / (lower_counts * upper_counts)
    split_index = variances.argmax()
    threshold = scores[split_index : split_index + 2].mean()
    return float(np.clip(threshold, MIN_OTSU_THRESHOLD, MAX_OTSU_THRESHOLD))


def threshold_pseudo_labels(detections: Dataset) -> Dataset:
    """Convert scored `detections` into pseudo-labels, with an Otsu threshold per class.

    Returns:
        The boxes that reach their class's threshold, and as ignore regions those that reach
        `IGNORE_THRESHOLD_RATIO` of it.
    """
    class_thresholds = np.array(
        [
            compute_otsu_threshold(detections.scores[detections.labels == label])
            for label in range(len(detections.classes))
        ]
    )
    box_thresholds = class_thresholds[detections.labels]
    candidates = replace(detections, ignored=detections.scores < box_thresholds)
    candidates = candidates.select_boxes(
        detections.scores >= IGNORE_THRESHOLD_RATIO * box_thresholds
    )
    # Drop ignore regions that overlap a pseudo-label, so that duplicate detections are penalized.
    objects = candidates.select_boxes(~candidates.ignored)
    overlaps_object = np.zeros(len(candidates.boxes), bool)
    overlaps_object[find_overlapping_pairs(candidates, objects, DUPLICATE_IOU)[0]] = True
    return candidates.select_boxes(~(overlaps_object & candidates.ignored))


def compute_typical_score(predictions: Sequence[Prediction]) -> float:
    """Return the typical top score of `predictions`, one per frame.

    It is about 0.999 for DETR, and 0.7 for a model under a large domain shift.
    """
    top_scores = np.array([prediction.scores.max(initial=0) for prediction in predictions])
    top_scores = top_scores[top_scores >= MIN_NONEMPTY_FRAME_SCORE]
    quantile = np.quantile(top_scores, TYPICAL_SCORE_QUANTILE) if len(top_scores) else 1
    return float(np.clip(quantile, *TYPICAL_SCORE_RANGE))


class TrackThresholds(NamedTuple):
    """Minimum scores for pseudo-labelling with tracks.

    Attributes:
        accept: For a track to count as an object.
        track_start: For a detection to start a track.
        track_continue: For a detection to extend a track.
    """

    accept: float
    track_start: float
    track_continue: float

    @classmethod
    def from_predictions(cls, predictions: Sequence[Prediction]) -> Self:
        """Calibrate the thresholds to the typical top score of `predictions`, one per frame."""
        typical_score = compute_typical_score(predictions)
        typical_logit = np.log(typical_score / (1 - typical_score))
        thresholds = 1 / (1 + np.exp(LOGIT_OFFSETS - typical_logit * LOGIT_SLOPES))
        return cls(*thresholds.tolist())

"""Label-free scores of a detector, from its predictions on images and on their flips."""

from collections.abc import Sequence

import numpy as np

from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.tta import match_predictions

PredictionPair = tuple[Prediction, Prediction]  # on an image, and on its flip

# Both values are empirical.
SCORE_EXPONENT = 4  # makes low-scoring boxes negligible
DEFAULT_MARGIN = 1.08  # the smallest ratio of two consistencies that counts as a gain


def compute_flip_consistency(pairs: Sequence[PredictionPair]) -> float:
    """Return the confident boxes per image that both predictions contain, times their fraction.

    Boxes count with a power of their score, and a match also with its IoU.
    """
    overlap, matched, total = _sum_weights(pairs)
    return overlap**2 / (overlap + total - matched) / len(pairs) if overlap else 0.0


def compute_flip_stability(pairs: Sequence[PredictionPair]) -> float:
    """Return the mean IoU of a confident box with its match, or with 0 if it has none."""
    overlap, _, total = _sum_weights(pairs)
    return overlap / total if overlap else 0.0


def _sum_weights(pairs: Sequence[PredictionPair]) -> tuple[float, float, float]:
    """Return the weight of the matches times their IoU, of the matches, and of all boxes."""
    overlap = matched = total = 0.0
    for prediction, flipped in pairs:
        rows, flipped_rows, iou = match_predictions(prediction, flipped)
        weights, flipped_weights = prediction.scores**SCORE_EXPONENT, flipped.scores**SCORE_EXPONENT
        matched_weights = np.minimum(weights[rows], flipped_weights[flipped_rows])
        overlap += float((matched_weights * iou).sum())
        matched += float(matched_weights.sum())
        total += float(weights.sum() + flipped_weights.sum()) / 2
    return overlap, matched, total

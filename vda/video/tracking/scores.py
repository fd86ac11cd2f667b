"""Choose the tracker's high-score threshold, however a detector's scores are calibrated.

The constants are empirical. docs/tracking.md names the data that the tracker was tuned on.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_HIGH_THRESHOLD = 0.3
MAX_SCORE = 0.999  # scores are clipped to this, which keeps their logits finite
AVERAGING_WINDOW = 2000  # frames
# logit(high threshold) = SLOPE * mean logit of the top scores - OFFSET. This gives a threshold of
# 0.90 for a top score of 0.999, 0.62 for 0.94, and 0.39 for 0.6.
THRESHOLD_LOGIT_SLOPE, THRESHOLD_LOGIT_OFFSET = 0.4, 0.6
# For uniformly low scores: the high threshold as a fraction of the median top score. It is the
# ratio of MIN_HIGH_THRESHOLD to a top score of 0.6.
LOW_SCALE_RATIO = 0.5
MAX_RANK_SCORE = 0.95  # the value of the highest score in `normalize_by_rank`


@dataclass
class AdaptiveThreshold:
    """A threshold that follows the running mean of each frame's top score.

    The field names are stored in `Tracker.state()`.

    Attributes:
        best: The running mean of the top score's logit.
        frames: The number of frames in that mean, at most AVERAGING_WINDOW.
    """

    best: float = 0.0
    frames: int = 0

    def observe_scores(self, scores: NDArray[np.float64]) -> None:
        """Add one frame's `scores` (N,). It is skipped if all are below MIN_HIGH_THRESHOLD."""
        top_score = min(float(np.fmax.reduce(scores, initial=0)), MAX_SCORE)
        if top_score < MIN_HIGH_THRESHOLD:
            return
        if not self.frames or top_score >= self.value:
            window = self.frames = min(self.frames + 1, AVERAGING_WINDOW)
        else:
            # An empty scene is likelier than a change in calibration, so use the minimum weight.
            window = AVERAGING_WINDOW
        self.best += (math.log(top_score / (1 - top_score)) - self.best) / window

    @property
    def value(self) -> float:
        """The current high-score threshold."""
        logit = THRESHOLD_LOGIT_SLOPE * self.best - THRESHOLD_LOGIT_OFFSET
        return max(MIN_HIGH_THRESHOLD, 1 / (1 + math.exp(-logit)))


def infer_low_scale_threshold(frames: NDArray[np.int64], scores: NDArray[np.float64]) -> float:
    """Return a high-score threshold for `scores` (N,) that stay below MIN_HIGH_THRESHOLD.

    `frames` (N,) is the frame number of each score, sorted.
    """
    top_scores = np.maximum.reduceat(scores, np.unique(frames, return_index=True)[1])
    return LOW_SCALE_RATIO * float(np.median(top_scores))


def normalize_by_rank(values: ArrayLike, scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Map `values` to 0 to MAX_RANK_SCORE, by their quantile among the unbounded `scores` (N,).

    The square root puts about the top 55% of `scores` above the adaptive threshold.
    """
    quantiles = np.searchsorted(np.sort(scores), values, "right") / len(scores)
    return MAX_RANK_SCORE * np.sqrt(quantiles)

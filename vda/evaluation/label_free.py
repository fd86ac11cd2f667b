"""Checks of an adapted model that need no labels."""

import numpy as np
from numpy.typing import NDArray

CONFIDENT_SCORE = 0.5  # the minimum score of detections that are counted and drawn
HIGH_CONFIDENCE_SCORE = 0.8  # an untrained model's scores stay below this

# Empirical bounds on detection counts. They are wide, because successful adaptation can multiply
# or halve the count.
COLLAPSE_FACTOR = 10
MIN_DETECTIONS_BEFORE_DROP = 10
MIN_DETECTIONS_PER_IMAGE_BEFORE_DROP = 0.5
MIN_DETECTIONS_PER_IMAGE_AFTER_RISE = 50


def detect_collapse(
    scores_before: NDArray[np.floating], scores_after: NDArray[np.floating], images: int
) -> str | None:
    """Detect whether self-training has collapsed to almost no detections, or to far too many.

    The larger count uses HIGH_CONFIDENCE_SCORE and the smaller one CONFIDENT_SCORE, so a small
    shift in calibration is not reported as a collapse.

    Args:
        scores_before: The scores of all detections before adaptation, (N,).
        scores_after: The adapted model's scores on the same images, (M,).
        images: The number of images.

    Returns:
        A description of the collapse, or None.
    """
    count_before = (scores_before >= HIGH_CONFIDENCE_SCORE).sum()
    count_after = (scores_after >= CONFIDENT_SCORE).sum()
    min_count = max(MIN_DETECTIONS_BEFORE_DROP, MIN_DETECTIONS_PER_IMAGE_BEFORE_DROP * images)
    if count_before >= min_count and count_after < count_before / COLLAPSE_FACTOR:
        return f"detections on {images} target images fell from {count_before} to {count_after}"

    count_before = (scores_before >= CONFIDENT_SCORE).sum()
    count_after = (scores_after >= HIGH_CONFIDENCE_SCORE).sum()
    max_count = max(COLLAPSE_FACTOR * count_before, MIN_DETECTIONS_PER_IMAGE_AFTER_RISE * images)
    if count_after > max_count:
        return f"detections on {images} target images rose from {count_before} to {count_after}"
    return None

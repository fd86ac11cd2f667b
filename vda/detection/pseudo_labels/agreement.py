"""Scoring a teacher's detections by their agreement with an independent labeller's."""

import numpy as np

from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.tta import match_predictions

# All empirical. The DINO labeller localizes on coarse patches, and an outside labeller may have
# other box conventions. So their boxes match the teacher's at a low IoU, and have less weight.
MIN_IOU = 0.3
FULL_AGREEMENT_IOU = 0.7  # below it, the labeller's score is reduced in proportion
TEACHER_BOX_WEIGHT = 1.5
MISS_SCORE = 0.1  # of a model that misses a box


def combine_by_agreement(teacher: Prediction, labeller: Prediction) -> Prediction:
    """Merge two predictions for one image, with the geometric mean of each box's two scores.

    Under an arithmetic mean, a false positive that the teacher has learned from its own
    pseudo-labels would pass the threshold without the labeller.
    """
    rows, labeller_rows, ious = match_predictions(teacher, labeller, MIN_IOU)
    matched_scores = labeller.scores[labeller_rows]
    support = np.full(len(teacher.scores), MISS_SCORE)
    support[rows] = (matched_scores * (ious / FULL_AGREEMENT_IOU).clip(max=1)).clip(MISS_SCORE)
    fractions = matched_scores / (matched_scores + TEACHER_BOX_WEIGHT * teacher.scores[rows])
    boxes = teacher.boxes.copy()
    boxes[rows] += (labeller.boxes[labeller_rows] - boxes[rows]) * fractions[:, None]
    unmatched_rows = np.setdiff1d(np.arange(len(labeller.scores)), labeller_rows)
    return Prediction(
        np.concatenate([boxes, labeller.boxes[unmatched_rows]]),
        np.concatenate([teacher.labels, labeller.labels[unmatched_rows]]),
        np.sqrt(np.append(teacher.scores * support, MISS_SCORE * labeller.scores[unmatched_rows])),
    )

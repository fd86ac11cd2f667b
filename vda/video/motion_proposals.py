"""Propose moving regions that the teacher has missed (Csurka 2017, section 5.1)."""

from collections.abc import Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.boxes import compute_iou_matrix
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.thresholds import TrackThresholds

# All values are empirical.
MIN_REFERENCE_BOXES = 10
MAX_SIZE_RATIO = 1.3  # between a region and the most similar confident box, on either side
MAX_ROW_OFFSET = 0.5  # between their bottom edges, in heights of the confident box
MAX_DETECTED_IOU = 0.2


def add_motion_proposals(
    predictions: Mapping[int, Prediction],
    foreground_masks: Mapping[int, NDArray[np.uint8]],
    thresholds: TrackThresholds,
) -> dict[int, Prediction]:
    """Add the undetected foreground regions that have the size of a confident box in that row.

    A proposal takes that box's class and the score `thresholds.track_start`. So it extends a
    confident track, and is otherwise an ignore region instead of background.

    Args:
        predictions: The teacher's detections, by frame number.
        foreground_masks: The (H, W) mask of each of those frames.
        thresholds: The teacher's score thresholds.
    """
    detections = Prediction.concatenate(predictions.values())
    references = detections.select(detections.scores >= thresholds.accept)
    if len(references.boxes) < MIN_REFERENCE_BOXES:
        return dict(predictions)
    reference_sizes = (references.boxes[:, 2:] - references.boxes[:, :2]).clip(1)

    def add_proposals(prediction: Prediction, mask: NDArray[np.uint8]) -> Prediction:
        statistics = cv2.connectedComponentsWithStats(mask // 128)[2][1:]
        corners, sizes = statistics[:, :2], statistics[:, 2:4]
        regions = np.hstack([corners, corners + sizes]).astype(np.float32)
        size_errors = np.abs(np.log(sizes[:, None] / reference_sizes)).max(2)
        row_offsets = np.abs(regions[:, 3:] - references.boxes[:, 3]) / reference_sizes[:, 1]
        size_errors[row_offsets > MAX_ROW_OFFSET] = np.inf
        detected = prediction.boxes[prediction.scores >= thresholds.track_continue]
        is_missed = compute_iou_matrix(regions, detected).max(1, initial=0) < MAX_DETECTED_IOU
        proposals = Prediction(
            regions,
            references.labels[size_errors.argmin(1)],
            np.full(len(regions), thresholds.track_start),
        ).select(is_missed & (size_errors.min(1) < np.log(MAX_SIZE_RATIO)))
        return Prediction.concatenate([prediction, proposals])

    return {
        number: add_proposals(prediction, foreground_masks[number])
        for number, prediction in predictions.items()
    }

"""The result of detecting and tracking in one frame."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class TrackedDetections(NamedTuple):
    """The K detections of one frame, in descending order of score."""

    boxes: NDArray[np.floating]  # (K, 4) x1 y1 x2 y2, in pixels of the frame
    labels: NDArray[np.int64]  # (K,) indices into `classes`
    scores: NDArray[np.floating]  # (K,)
    ids: NDArray[np.int64]  # (K,) track ids from 1, or -1 without a confirmed track
    classes: tuple[str, ...]

    def select(self, rows: NDArray[Any]) -> "TrackedDetections":
        """Return the detections in `rows`, a (K,) mask or an array of indices."""
        boxes, labels, scores, ids, classes = self
        return TrackedDetections(boxes[rows], labels[rows], scores[rows], ids[rows], classes)

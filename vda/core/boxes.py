"""Box IoU and one-to-one assignment, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

MIN_UNION_AREA = 1e-12  # avoids a division by zero between empty boxes


def compute_iou_matrix(
    boxes1: NDArray[Any], boxes2: NDArray[Any], margin: NDArray[Any] | float = 0.0
) -> NDArray[np.float64]:
    """Return the (N, M) IoU of all pairs of boxes.

    Args:
        boxes1: (N, 4) boxes, as `x1 y1 x2 y2`.
        boxes2: (M, 4) boxes, as `x1 y1 x2 y2`.
        margin: A scalar or (N, 1) pixels, added to the width and height of both boxes of a pair.
    """
    left1, top1, right1, bottom1 = boxes1.T[:, :, None]
    left2, top2, right2, bottom2 = np.ascontiguousarray(boxes2.T)
    intersection = np.maximum(np.minimum(right1, right2) - np.maximum(left1, left2) + margin, 0)
    intersection *= np.maximum(np.minimum(bottom1, bottom2) - np.maximum(top1, top2) + margin, 0)
    areas1 = (right1 - left1 + margin) * (bottom1 - top1 + margin)
    areas2 = (right2 - left2 + margin) * (bottom2 - top2 + margin)
    return intersection / np.maximum(areas1 + areas2 - intersection, MIN_UNION_AREA)


def solve_linear_assignment(scores: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Match rows to columns one to one, maximizing the total of the (N, M) `scores`.

    Returns:
        The row indices and the column indices of the matched pairs whose score is positive.
    """
    rows, columns = linear_sum_assignment(np.maximum(scores, 0), maximize=True)
    keep_mask = scores[rows, columns] > 0
    return rows[keep_mask], columns[keep_mask]

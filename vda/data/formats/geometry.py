"""Axis-aligned boxes from the other shapes that label files contain."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray


def parse_degrees(attribute: object) -> float:
    """Return the angle in a `rotation` attribute, or 0 for a user-defined value, such as "left"."""
    try:
        degrees = float(str(attribute)) if attribute else 0
    except ValueError:
        return 0
    return degrees if math.isfinite(degrees) else 0


def compute_rotated_extent(boxes: ArrayLike, degrees: ArrayLike) -> NDArray[np.float64]:
    """Compute the axis-aligned boxes that enclose `boxes` rotated about their centres.

    Args:
        boxes: (N, 4) or (4,), x1 y1 x2 y2 in pixels before the rotation.
        degrees: (N,) or a scalar. The direction of rotation does not affect the result.

    Returns:
        x1 y1 x2 y2, with the shape of `boxes`. A box with an angle of 0 is returned exactly.
    """
    corners = np.asarray(boxes, np.float64)
    radians = np.deg2rad(np.asarray(degrees, np.float64))[..., None]
    sizes = corners[..., 2:] - corners[..., :2]
    # The signs are kept, so that a box with a negative size stays invalid.
    extents = np.abs(sizes * np.cos(radians)) + np.abs(sizes[..., ::-1] * np.sin(radians))
    margins = (np.copysign(extents, sizes) - sizes) / 2
    return corners + np.concatenate([-margins, margins], axis=-1)

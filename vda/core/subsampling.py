"""Deterministic, evenly spaced subsampling."""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Sliceable = TypeVar("Sliceable", bound=Any)

GOLDEN_RATIO = (1 + 5**0.5) / 2


def get_uniform_indices(total: int, count: int) -> NDArray[np.intp]:
    """Return `min(count, total)` evenly spaced indices in `range(total)`, starting at 0."""
    count = min(count, total)
    return np.arange(count) * total // max(count, 1)


def subsample_uniformly(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """Return `count` evenly spaced entries of `rows`, or `rows` itself if it has no more."""
    return rows if len(rows) <= count else rows[get_uniform_indices(len(rows), count)]


def subsample_by_stride(items: Sliceable, limit: int) -> Sliceable:
    """Return `items[::stride]`, with the smallest stride that leaves at most `limit` items."""
    stride = max(1, math.ceil(len(items) / limit))
    return items[::stride]


def get_low_discrepancy_value(index: int, irrational: float = GOLDEN_RATIO) -> float:
    """Return element `index` of the additive recurrence with step `irrational`, in [0, 1).

    Unlike random draws, any few consecutive elements cover the interval evenly, so each batch has
    nearly the requested proportions.
    """
    return index * irrational % 1

"""Frame rate estimation, and uniform sampling in time, from frame timestamps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

DEFAULT_FRAME_RATE = 25.0  # FFmpeg's default
MAX_FRAME_RATE = 1000  # a header's rate of this or more is really the container's time base
# An interval that differs from the median by more than this fraction is a pause or a lost frame.
# Empirical.
MAX_JITTER = 0.75
_ROUNDING_ERROR = 1e-6  # relative


def estimate_rate(timestamps: NDArray[np.float64], header_rates: Sequence[float]) -> float:
    """Return frames per second, from the intervals of `timestamps` (N,) near their median.

    Averaging those cancels jitter and rounding. A whole number, or one of
    `header_rates`, is returned instead if it is within the error of that measurement.
    """
    intervals = np.diff(timestamps)
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return next(iter(header_rates), DEFAULT_FRAME_RATE)
    median = np.quantile(intervals, 0.5, method="lower")
    is_typical = np.abs(intervals - median) <= MAX_JITTER * median
    typical_intervals = intervals[is_typical]
    rate = float(1 / typical_intervals.mean())
    # Within a run of consecutive intervals, only the errors of the end points remain.
    run_count = 1 + np.count_nonzero(is_typical[1:] & ~is_typical[:-1])
    tolerance = (
        np.ptp(typical_intervals) * np.sqrt(run_count) / typical_intervals.sum() + _ROUNDING_ERROR
    )
    candidates = (*header_rates, float(round(rate)))
    matching_rates = [value for value in candidates if value and abs(value / rate - 1) <= tolerance]
    # An average of jittered timestamps matches too, so prefer a nominal rate such as 30000/1001.
    return min(matching_rates, key=lambda value: not _is_nominal(value), default=rate)


def select_evenly_in_time(timestamps: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Return up to `count` ascending indices into `timestamps` (N,), at a constant period.

    A pause counts as one period, so it takes one index however long it is.
    """
    if len(timestamps) <= count:
        return np.arange(len(timestamps))
    durations = np.maximum(np.diff(timestamps), 1 / MAX_FRAME_RATE)
    durations = np.append(durations, durations[-1])
    # The period if the k longest frames take one index each, for each k below `count`.
    remaining_durations = np.cumsum(np.sort(durations))[::-1][:count]
    period = (remaining_durations / np.arange(count, 0, -1)).min()
    end_positions = np.cumsum(np.minimum(durations / period, 1))
    return np.unique(np.searchsorted(end_positions, np.arange(count) + _ROUNDING_ERROR))


def _is_nominal(rate: float) -> bool:
    """Return whether `rate` is an integer, or an NTSC rate: an integer divided by 1.001."""
    return any(abs(value - round(value)) < _ROUNDING_ERROR for value in (rate, rate * 1.001))

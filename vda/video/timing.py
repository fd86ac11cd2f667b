"""Frame rates and durations from timestamps.

Where timestamps agree with a constant rate, these functions return exactly that rate's values, so
rounded or jittered timestamps do not change which frames are sampled.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import median_filter

from vda.data.frames import Frame
from vda.data.timestamps import TIME_TOLERANCE

# Less than the millisecond by which 30 NTSC frames exceed a second.
DURATION_TOLERANCE = TIME_TOLERANCE / 2
# Two intervals and their median each carry a rounding error.
INTERVAL_TOLERANCE = 3.5 * TIME_TOLERANCE
RATE_TOLERANCE = 0.25  # the relative deviation from a nominal rate that is taken for jitter
SMOOTHING_INTERVALS = 5  # a median over these ignores two pauses or lost frames in a row
MIN_RELATIVE_DURATION = 1e-3  # for frames that share a timestamp


def measure_rate(first: Frame, last: Frame, nominal_rate: float) -> float:
    """Return the frames per second from `first` to `last`, or `nominal_rate` if that is close."""
    if last.seconds <= first.seconds:
        return nominal_rate
    rate = (last.number - first.number) / (last.seconds - first.seconds)
    return nominal_rate if abs(nominal_rate / rate - 1) <= RATE_TOLERANCE else rate


def compute_relative_durations(timestamps: ArrayLike, interval: float) -> NDArray[np.float64]:
    """Return the duration of each frame of `timestamps` (N,) in units of `interval` seconds.

    A pause adds nothing, and a constant `interval` gives exact ones.
    """
    seconds = np.asarray(timestamps, float)
    if len(seconds) < 2 or interval <= 0:
        return np.ones(len(seconds))
    durations = median_filter(np.diff(seconds), SMOOTHING_INTERVALS, mode="mirror") / interval
    durations[abs(durations - 1) <= RATE_TOLERANCE] = 1
    return np.append(durations, durations[-1]).clip(MIN_RELATIVE_DURATION)


def sample_evenly(durations: NDArray[np.float64], stride: float) -> NDArray[np.intp]:
    """Return the index of the first frame in each `stride` of time, in units of `durations`."""
    return np.unique((np.cumsum(durations) - durations) // stride, return_index=True)[1]

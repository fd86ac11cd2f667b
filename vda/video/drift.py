"""Detecting a lasting change in a camera's appearance, as opposed to a transient glitch."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from vda.data.frames import Frame
from vda.data.images import ImageArray
from vda.video.contrast import compute_colour_statistics
from vda.video.image_size import get_limited_size

# All values are empirical.
# One unit of drift: this many grey levels in a colour's mean, or this factor in contrast.
DRIFT_GREY_LEVELS, DRIFT_CONTRAST_RATIO = 40.0, 1.7
SMOOTHING_SECONDS = 1.0  # the EMA's time constant, which suppresses a passing truck or a flash
# A change must last for both. The frame count covers time-lapse, where any frame is a second long.
MIN_CHANGE_SECONDS, MIN_CHANGE_FRAMES = 1.0, 10
MAX_BLANK_STD = 1.0  # grey levels; a frame with no higher standard deviation is blank


class Appearance(NamedTuple):
    """The resolution and first-order statistics of frames, in units of drift."""

    size: tuple[int, ...]  # width and height, as `limit_image_size` leaves them
    statistics: tuple[float, ...]  # the means of red, green and blue, and the log contrast

    @classmethod
    def measure(cls, images: Sequence[ImageArray]) -> Self:
        """Return the median appearance of (H, W, 3) `images`, which have one size."""
        rows = [
            np.append(means / DRIFT_GREY_LEVELS, np.log(std + 1) / np.log(DRIFT_CONTRAST_RATIO))
            for means, std in map(compute_colour_statistics, images)
        ]
        statistics = rows[0] if len(rows) == 1 else np.median(rows, 0)  # np.median is slow
        return cls(get_limited_size(images[0]), tuple(statistics.tolist()))

    @property
    def is_blank(self) -> bool:
        return DRIFT_CONTRAST_RATIO ** self.statistics[-1] - 1 <= MAX_BLANK_STD

    def compute_distance(self, other: "Appearance") -> float:
        """Return the distance to `other` in units of drift; at least 1 if the sizes differ."""
        difference = float(abs(np.subtract(self.statistics, other.statistics)).max())
        return max(difference, float(self.size != other.size))


class DriftDetector:
    """Tracks the distance of recent frames from a reference, which a confirmed change resets.

    Attributes:
        reference: The appearance at the start, or at the latest confirmed change.
        value: The smoothed distance. A change is confirmed once it is 1 and the change has lasted.
        is_outlier: Whether the latest frame is blank, or has jumped away from the reference.
        change_start: The number of the first frame of the latest change.
    """

    def __init__(self, reference: Appearance | None = None) -> None:
        self.reference = reference
        self.value = 0.0
        self.is_outlier = False
        self.change_start = 0
        self._smoothed = np.array(reference.statistics if reference else ())
        self._last_inlier = reference
        self._seconds: float | None = None
        self._change_start_seconds = 0.0
        self._changed_frame_count = 0

    @property
    def current(self) -> Appearance | None:
        """The smoothed appearance of the recent frames."""
        return self.reference and self.reference._replace(statistics=tuple(self._smoothed.tolist()))

    def update(self, frame: Frame) -> bool:
        """Add the next `frame`, and return whether it confirms a change."""
        appearance = Appearance.measure([frame.picture])
        interval = 0.0 if self._seconds is None else max(0.0, frame.seconds - self._seconds)
        self._seconds = frame.seconds
        if appearance.is_blank:  # a lost signal says nothing about the scene, however long it is
            self.is_outlier = True
            return False
        if self.reference is None or self._last_inlier is None:
            self._reset_reference(appearance)
            return False
        ema_weight = -np.expm1(-interval / SMOOTHING_SECONDS)
        self._smoothed += ema_weight * (appearance.statistics - self._smoothed)
        self.value = self.reference.compute_distance(
            appearance._replace(statistics=tuple(self._smoothed))
        )
        is_changed = self.reference.compute_distance(appearance) >= 1
        self.is_outlier = is_changed and self._last_inlier.compute_distance(appearance) >= 1
        if not self.is_outlier:
            self._last_inlier = appearance
        self._changed_frame_count = self._changed_frame_count + 1 if is_changed else 0
        if self._changed_frame_count == 1:
            self.change_start, self._change_start_seconds = frame.number, frame.seconds
        is_confirmed = (
            self.value >= 1
            and self._changed_frame_count >= MIN_CHANGE_FRAMES
            and frame.seconds - self._change_start_seconds >= MIN_CHANGE_SECONDS
        )
        if is_confirmed:
            self._reset_reference(appearance)
        return is_confirmed

    def _reset_reference(self, appearance: Appearance) -> None:
        self.reference = self._last_inlier = appearance
        self._smoothed = np.array(appearance.statistics)
        self.is_outlier, self._changed_frame_count = False, 0

"""Limiting what a live stream decodes on an overloaded machine, so that it cannot slow others."""

import math
import weakref
from time import monotonic

import cv2

# All values are empirical.
PIXELS_PER_CORE_SECOND = 200e6  # of H.264 in software
DECODING_CORE_FRACTION = 0.5  # which the open live streams share equally
OVERLOAD_SECONDS = 2.0  # how long a dropped frame counts as a sign of overload
MAX_CREDIT_SECONDS = 2.0  # the unused share that a stream can save up
# A skip lasts until a key frame, so a stream whose key frames are further apart is decoded in full.
MAX_KEY_FRAME_SECONDS = 4.5
MIN_SKIP_SECONDS = 1.0  # a key frame ends a skip of this length, even without credit

_open_shedders: "weakref.WeakSet[LoadShedder]" = weakref.WeakSet()


class LoadShedder:
    """A token bucket of pixels for one live stream. It acts only while the consumer drops frames.

    A frame depends on those before it, so the rest of a group of pictures is skipped as a whole.
    """

    def __init__(self) -> None:
        _open_shedders.add(self)
        self._core_count = cv2.getNumberOfCPUs()
        self._credit_pixels, self._update_time = 0.0, monotonic()
        self._drop_time = self._key_frame_time = -math.inf
        self._key_frame_interval = math.inf
        self._skip_start_time: float | None = None

    def close(self) -> None:
        """Return this stream's share to the others."""
        _open_shedders.discard(self)

    def record_drop(self) -> None:
        """Note that a decoded frame was replaced before the consumer took it."""
        self._drop_time = monotonic()

    def should_skip(self, is_key_frame: bool, pixel_count: int) -> bool:
        """Return whether to leave the next packet, of `pixel_count` pixels, undecoded."""
        now = monotonic()
        share = DECODING_CORE_FRACTION * self._core_count / max(1, len(_open_shedders))
        pixel_rate = share * PIXELS_PER_CORE_SECOND
        credit_pixels = self._credit_pixels + (now - self._update_time) * pixel_rate
        self._credit_pixels = min(credit_pixels, MAX_CREDIT_SECONDS * pixel_rate)
        self._update_time = now

        if is_key_frame:
            self._key_frame_interval, self._key_frame_time = now - self._key_frame_time, now
        if self._skip_start_time is not None:
            is_due = self._credit_pixels >= 0 or now >= self._skip_start_time + MIN_SKIP_SECONDS
            if not (is_key_frame and is_due):
                return True
            self._skip_start_time = None
        elif (
            self._credit_pixels < 0
            and now < self._drop_time + OVERLOAD_SECONDS
            and self._key_frame_interval <= MAX_KEY_FRAME_SECONDS
        ):
            self._skip_start_time = now
            return True
        self._credit_pixels = max(self._credit_pixels - pixel_count, -pixel_count)
        return False

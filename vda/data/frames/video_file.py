"""A frame source for a finite video, on disk or on a web server."""

import logging
from collections.abc import Container
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_uniform_indices
from vda.data.decoding.address import Address
from vda.data.decoding.conversion import FrameConverter
from vda.data.decoding.decoder import Decoder
from vda.data.decoding.high_depth import VideoToneMapper, calibrate_video
from vda.data.decoding.probing import VideoInfo, read_frame_timestamps
from vda.data.decoding.rates import estimate_rate
from vda.data.frames.base import ALL_FRAMES, Frame, FrameIterator, FrameSource
from vda.data.frames.prefetch import prefetch_in_thread
from vda.data.tone_mapping import SAMPLE_COUNT

log = logging.getLogger(__name__)

MAX_REMOTE_SAMPLE_INDEX = 250  # 10 s at 25 fps; calibration does not download a whole file


class VideoFileSource(FrameSource):
    """Reads the video at `address`, for which `probe_video` returned `info`.

    Corrupt frames are skipped with one warning, and later frames keep their numbers.
    """

    def __init__(self, address: Address, info: VideoInfo) -> None:
        self.name, self._address, self._info = address.name, address, info
        self._has_warned = False

    @cached_property
    def rate(self) -> float:  # type: ignore[override]
        # Reading all timestamps of a remote file would download it.
        timestamps = self._info.initial_timestamps if self._address.is_remote else self._timestamps
        return estimate_rate(timestamps, self._info.header_rates)

    @property
    def count(self) -> int:
        if self._address.is_remote and self._info.header_frame_count:  # avoids a download
            return self._info.header_frame_count
        return len(self._timestamps)

    def get_timestamps(self) -> NDArray[np.float64]:
        return self._timestamps.copy()

    def frames(self, wanted: range = ALL_FRAMES) -> FrameIterator:
        self.dropped = 0
        last_number = wanted[-1] if wanted else 0
        return prefetch_in_thread(self._read_frames(wanted, wanted.start, last_number))

    def select_frames(self, numbers: set[int]) -> FrameIterator:
        """Return an iterator like that of `frames`, for any non-empty set of frame `numbers`."""
        self.dropped = 0
        return prefetch_in_thread(self._read_frames(numbers, min(numbers), max(numbers)))

    @cached_property
    def _timestamps(self) -> NDArray[np.float64]:
        return read_frame_timestamps(self._address, self._info)

    @cached_property
    def _tone_mapper(self) -> VideoToneMapper | None:
        if not self._info.is_high_depth:
            return None
        frame_count = MAX_REMOTE_SAMPLE_INDEX if self._address.is_remote else self.count
        frame_count = min(frame_count, self._info.header_frame_count or frame_count)
        indices = set(get_uniform_indices(frame_count, SAMPLE_COUNT).tolist())
        with Decoder(self._address) as decoder:
            return calibrate_video(decoder.sample_frames(indices))

    def _read_frames(
        self, numbers: Container[int], first_number: int, last_number: int
    ) -> FrameIterator:
        convert_frame = FrameConverter(self.name, self._tone_mapper)
        number, messages = 0, []
        with Decoder(self._address) as decoder:
            for decoded in decoder.decode(first_number):
                number = decoded.number
                if number in numbers:
                    if decoded.frame:
                        yield Frame(number, decoded.seconds, convert_frame(decoded))
                    else:
                        self.dropped += 1
                if number >= last_number:
                    break
            else:
                if decoder.read_error or decoder.is_truncated:
                    reason = f" ({decoder.read_error})" if decoder.read_error else ""
                    messages.append(f"is cut short after frame {number}{reason}")
        if self.dropped:
            messages.append(f"skipped {self.dropped} corrupt frames")
        if messages and not self._has_warned:
            self._has_warned = True
            log.warning("%s: %s", self.name, "; ".join(messages))

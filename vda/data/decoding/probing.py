"""Validation of a video, and measurement of its properties, by decoding its first frames."""

import itertools
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.decoding.address import Address
from vda.data.decoding.conversion import FrameConverter
from vda.data.decoding.decoder import MAX_GOP_LENGTH, Decoder
from vda.data.decoding.hardware import read_hardware_setting
from vda.data.decoding.high_depth import is_high_depth
from vda.data.images import MAX_PIXELS

# FFmpeg has buffered 20 to 40 packets after opening a stream whose header has no frame rate.
RATE_SAMPLE_COUNT = 40
RATE_SAMPLE_TIMEOUT = 2.0  # seconds
FIELD_SAMPLE_COUNT = 4  # frames; the packet of a second field is detected at the following frame


class VideoInfo(NamedTuple):
    """The properties of a video that its headers and first frames determine."""

    is_live: bool
    frame_size: tuple[int, int]  # displayed width and height of the first decodable frame
    initial_timestamps: NDArray[np.float64]  # of the first frames, in seconds
    header_rates: list[float]
    header_frame_count: int  # 0 if the header has none
    has_field_packets: bool
    is_high_depth: bool


def probe_video(address: Address) -> VideoInfo:
    """Return the properties of the video at `address`. Raise UserError if no frame decodes."""
    with Decoder(address, max_threads=1) as decoder:
        if is_live := decoder.is_live:
            read_hardware_setting()  # a later error would be retried like a lost connection
        frames = decoder.decode(max_packets=MAX_GOP_LENGTH if is_live else None)
        first = next((decoded for decoded in frames if decoded.frame), None)
        if first is None or first.frame is None:
            reason = (
                decoder.read_error
                or f"no frame can be decoded, within the limit of {MAX_PIXELS:,} pixels"
            )
            if address.is_remote and decoder.format == "mov":
                reason += ". Most MP4 files need a server that supports Range requests."
            raise address.make_read_error(reason)
        height, width = FrameConverter(address.name)(first).shape[:2]

        sample_count = FIELD_SAMPLE_COUNT if first.frame.interlaced_frame else 0
        if address.is_remote and decoder.has_timestamps:
            sample_count = RATE_SAMPLE_COUNT
        timestamps, deadline = [first.seconds], monotonic() + RATE_SAMPLE_TIMEOUT
        for decoded in itertools.islice(frames, sample_count):
            timestamps.append(decoded.seconds)
            if is_live and monotonic() > deadline:
                break
        return VideoInfo(
            is_live=is_live,
            frame_size=(width, height),
            initial_timestamps=np.array(timestamps),
            header_rates=decoder.header_rates,
            header_frame_count=decoder.stream.frames,
            has_field_packets=decoder.has_field_packets,
            is_high_depth=is_high_depth(first.frame.format),
        )


def read_frame_timestamps(address: Address, info: VideoInfo) -> NDArray[np.float64]:
    """Return the timestamps in seconds, (N,), of the finite video with `address` and `info`."""
    with Decoder(address) as decoder:
        if info.has_field_packets:  # only decoding can pair the fields
            return np.array([decoded.seconds for decoded in decoder.decode()])
        return decoder.read_timestamps()

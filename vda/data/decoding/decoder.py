"""A video decoder whose frame numbers and timestamps stay correct when frames are corrupt."""

import heapq
import itertools
import logging
from collections import deque
from collections.abc import Collection, Iterator
from fractions import Fraction
from time import monotonic, sleep
from typing import NamedTuple, Self

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from vda.data.decoding.address import TIMEOUT, Address, describe_ffmpeg_error, list_video_streams
from vda.data.decoding.cropping import Crop, read_crop
from vda.data.decoding.hardware import HardwareCodec, create_hardware_codec
from vda.data.decoding.load_shedding import LoadShedder
from vda.data.decoding.rates import DEFAULT_FRAME_RATE, MAX_FRAME_RATE
from vda.data.images import MAX_PIXELS
from vda.errors import UserError

log = logging.getLogger(__name__)

# Frames between a packet's decoding and presentation order: H.264's largest frame buffer.
MAX_REORDER_DEPTH = 16
MAX_GOP_LENGTH = 1000  # packets from one key frame to the next; empirical
# Threads add CPU time and latency, which pays off only for larger frames. Empirical.
MAX_SINGLE_THREAD_PIXELS = 1280 * 720
MPEGTS_PACKET_SIZES = 188, 192, 204  # bytes: standard, with a timecode, with error correction
DURATION_TOLERANCE_FRAMES = 3  # by which a complete file may fall short of its header; empirical
EAGAIN_RETRY_SECONDS = 0.005


class DecodedFrame(NamedTuple):
    """A frame in its native pixel format, with the geometry that is needed to display it."""

    number: int  # from 1
    seconds: float  # since frame 1
    frame: av.VideoFrame | None  # None if it is corrupt or was skipped
    pixel_aspect_ratio: Fraction  # width over height
    crop: Crop


def check_frame_size(name: str, width: int, height: int) -> None:
    """Raise a UserError about the video `name` if `width * height` exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise UserError(f"{name}: {width}x{height} is over the limit of {MAX_PIXELS:,} pixels")


class Decoder:
    """Reads the first video stream at `address` once, with at most `max_threads` threads.

    Each packet counts as one frame. A packet whose presentation timestamp (PTS) passes without
    decoder output is a corrupt frame, so later frames keep their numbers.

    Attributes:
        format: FFmpeg's name of the container format, such as "mov" or "matroska".
        has_timestamps: Whether the container stores timestamps. Raw streams and MJPEG do not.
        header_rates: The frame rates in the container and codec headers, most reliable first.
        has_field_packets: Whether `decode` has met an interlaced frame with a packet per field.
        read_error: Why the packets ended early, or "".
    """

    def __init__(self, address: Address, max_threads: int = 4) -> None:
        self.address = address
        self.container = address.open_container()
        self.stream = list_video_streams(self.container)[0]
        self.format = self.container.format.name.split(",")[0]
        self.has_field_packets = False
        self.read_error = ""

        self._codec = codec = self.stream.codec_context
        self._hardware: HardwareCodec | None = None
        self._initial_size = codec.width, codec.height
        self._crop = read_crop(self.stream) if self.format in ("mov", "matroska") else Crop()
        self._time_base = float(self.stream.time_base or 1)  # seconds per PTS unit
        self._end_pts = 0  # of the packets read so far

        flags = av.format.Flags(self.container.format.flags)
        self._allows_discontinuities = av.format.Flags.ts_discont in flags
        is_raw = av.format.Flags.no_timestamps in flags
        self.has_timestamps = not is_raw and not self.format.endswith(("mpjpeg", "_pipe"))
        # FFmpeg reports an average rate of 25 for a raw stream, regardless of the codec's header.
        rates = [codec.framerate] if is_raw else []
        rates += [self.stream.average_rate, self.stream.guessed_rate, codec.framerate]
        self.header_rates = [float(rate) for rate in rates if rate and rate < MAX_FRAME_RATE]
        self._frame_rate = next(iter(self.header_rates), DEFAULT_FRAME_RATE)

        # With B-frames, some containers timestamp packets in decoding order, or only some packets.
        has_sparse_pts = self.format == "mpeg" and codec.name in ("h264", "hevc")
        self._has_reliable_pts = not codec.has_b_frames or (
            self.has_timestamps and self.format not in ("avi", "asf") and not has_sparse_pts
        )

        codec.options = {"max_pixels": str(MAX_PIXELS)}
        codec.thread_type = "AUTO"
        is_large = codec.width * codec.height > MAX_SINGLE_THREAD_PIXELS
        codec.thread_count = min(max_threads, cv2.getNumberOfCPUs()) if is_large else 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hardware = None
        self.container.close()

    @property
    def is_live(self) -> bool:
        """Whether the input is a capture device, or a remote stream without a known length."""
        return bool(self.address.is_remote or self.address.format) and self.is_unbounded

    @property
    def is_unbounded(self) -> bool:
        """Whether the input is a capture device, or a stream without a known length."""
        if self.address.format or self.format in ("rtsp", "mpjpeg"):
            return True
        if self.format in ("hls", "dash"):
            return not self.container.duration
        # A fragmented MP4 stream reports the duration of its first fragment.
        length = self.stream.frames if self.format == "mov" else self.container.duration
        return not length and (self.container.size or 0) <= 0

    @property
    def is_truncated(self) -> bool:
        """Whether the packets, once all are read, end before the duration in the header."""
        if self.format == "mpegts":  # which has no header, but packets of a fixed size
            return all((self.container.size or 0) % size for size in MPEGTS_PACKET_SIZES)
        stream, header_seconds = self.stream, 0.0
        if self.format == "avi":
            header_seconds = stream.frames * self._time_base
        elif self.format == "mov":
            header_seconds = ((stream.start_time or 0) + (stream.duration or 0)) * self._time_base
        elif self.format == "matroska" and len(self.container.streams) == 1:  # audio may be longer
            header_seconds = (self.container.duration or 0) / av.time_base
        tolerance = DURATION_TOLERANCE_FRAMES / self._frame_rate
        return self._end_pts * self._time_base < header_seconds - tolerance

    def read_timestamps(self) -> NDArray[np.float64]:
        """Return the `seconds` that `decode` would give each frame, (N,), without decoding."""
        packets = (packet for packet in self._read_packets() if not packet.is_discard)
        pts = np.fromiter((packet.pts for packet in packets), np.int64)
        pts.sort()
        return (pts - pts[:1]).astype(np.float64) * self._time_base

    def decode(
        self,
        first_number: int = 1,
        max_packets: int | None = None,
        shedder: LoadShedder | None = None,
    ) -> Iterator[DecodedFrame]:
        """Yield every frame in presentation order, including the corrupt ones.

        Args:
            first_number: The first frame that is needed. Earlier ones may have `frame=None`.
            max_packets: The number of packets to read, or None for all. Only then may a live
                input be decoded in hardware.
            shedder: It selects packets to skip, whose frames are then None. It has no effect on
                hardware decoding, or without reliable timestamps.
        """
        check_frame_size(self.address.name, *self._initial_size)
        if max_packets is None and self.is_live:
            self._hardware = create_hardware_codec(self._codec, self.format, self.address.name)
        pending_pts: list[int] = []  # a heap, of the packets that are read but not yet yielded
        number, first_pts, error_count, is_skipping = 0, None, 0, False

        def read_and_record_packets() -> Iterator[av.Packet]:
            for packet in itertools.islice(self._read_packets(), max_packets):
                if not packet.is_discard:  # the flag of packets that an edit list trims
                    heapq.heappush(pending_pts, packet.pts or 0)
                yield packet

        def make_next_frame(frame: av.VideoFrame | None) -> DecodedFrame:
            nonlocal number, first_pts
            number += 1
            pts = heapq.heappop(pending_pts) if pending_pts else self._end_pts
            if first_pts is None:
                first_pts = pts
            valid_frame = frame if frame and not frame.is_corrupt else None
            seconds = (pts - first_pts) * self._time_base
            return DecodedFrame(number, seconds, valid_frame, *self._get_geometry(valid_frame))

        def is_late(frame: av.VideoFrame) -> bool:
            """Return whether `frame` was delayed by corruption and already counted as corrupt."""
            if not self._has_reliable_pts or frame.pts is None:
                return False
            return not pending_pts or frame.pts < pending_pts[0]

        def has_gap_before(frame: av.VideoFrame) -> bool:
            """Return whether a pending packet that precedes `frame` has produced no output."""
            if not pending_pts:
                return False
            return pending_pts[0] < (frame.pts or 0) if self._has_reliable_pts else error_count > 0

        packets = read_and_record_packets()
        if self._has_reliable_pts:
            packets = self._skip_to_key_frame(packets, first_number)
        for packet in itertools.chain(packets, [None]):  # None flushes the codec
            was_skipping = is_skipping
            if shedder and packet is not None and self._has_reliable_pts and not self._hardware:
                pixel_count = self._codec.width * self._codec.height
                is_skipping = shedder.should_skip(packet.is_keyframe, pixel_count)
            frames = None if is_skipping else self._decode_packet(packet)
            if is_skipping and not was_skipping:  # the codec may hold frames back
                frames = [*self._decode_and_flush([])]
            if frames is None:
                error_count += 1
            for frame in frames or []:
                if is_late(frame):
                    continue
                while has_gap_before(frame):
                    if frame.interlaced_frame and not error_count:  # the packet of a second field
                        self.has_field_packets = True
                        heapq.heappop(pending_pts)
                    else:
                        error_count = max(0, error_count - 1)
                        yield make_next_frame(None)
                yield make_next_frame(frame)
            # Keep yielding on undecodable input, so that the caller can stop.
            while len(pending_pts) > MAX_GOP_LENGTH + first_number:
                yield make_next_frame(None)
        while pending_pts:
            yield make_next_frame(None)

    def sample_frames(self, indices: Collection[int]) -> Iterator[tuple[av.VideoFrame, Crop]]:
        """Yield a frame and its crop per packet index in `indices`, decoding only their GOPs."""
        check_frame_size(self.address.name, *self._initial_size)
        gop_packets: list[av.Packet] = []
        packets = itertools.islice(self._read_packets(), max(indices, default=-1) + 1)
        for index, packet in enumerate(packets):
            if packet.is_keyframe or len(gop_packets) > MAX_GOP_LENGTH:
                gop_packets.clear()
            gop_packets.append(packet)
            if index in indices:
                frames = self._decode_and_flush(gop_packets)
                valid_frames = (frame for frame in frames if not frame.is_corrupt)
                for last_frame in deque(valid_frames, maxlen=1):
                    _, crop = self._get_geometry(last_frame)
                    yield last_frame, crop

    def _read_packets(self) -> Iterator[av.Packet]:
        """Yield the non-empty packets, each with a PTS that continues across discontinuities."""
        default_duration = max(1, round(1 / self._frame_rate / self._time_base))
        pts_offset, previous_dts = 0, None
        try:
            for packet in self._demux_with_retry():
                if not packet.size:
                    continue
                if packet.pts is None:
                    packet.pts = self._end_pts - pts_offset
                if self._allows_discontinuities and packet.dts is not None:
                    if previous_dts is not None and packet.dts < previous_dts:
                        pts_offset = self._end_pts - packet.pts
                    previous_dts = packet.dts
                packet.pts += pts_offset
                duration = packet.duration or default_duration
                self._end_pts = max(self._end_pts, packet.pts + duration)
                yield packet
        except av.FFmpegError as error:
            self.read_error = describe_ffmpeg_error(error)

    def _demux_with_retry(self) -> Iterator[av.Packet]:
        """Yield packets, retrying on EAGAIN, which a webcam on macOS returns between frames."""
        last_packet_time = monotonic()
        while True:
            try:
                for packet in self.container.demux(self.stream):
                    yield packet
                    last_packet_time = monotonic()
                return
            except av.error.BlockingIOError:
                if monotonic() > last_packet_time + TIMEOUT:
                    raise
                sleep(EAGAIN_RETRY_SECONDS)

    def _decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame] | None:
        """Return the frames that `packet` completes, or None if it is corrupt."""
        # MPEG-TS also flags intact packets as corrupt where two recordings were concatenated.
        if packet is not None and packet.is_corrupt and not self._allows_discontinuities:
            return None
        if self._hardware:
            try:
                return self._hardware.decode(packet)
            except av.FFmpegError as error:
                # A lasting failure recurs at the next key frame, where software can take over.
                if packet is None or not packet.is_keyframe:
                    return None
                self._hardware, reason = None, describe_ffmpeg_error(error)
                log.warning("%s: hardware decoding: %s. Using software.", self.address.name, reason)
        try:
            return self._codec.decode(packet)
        except av.FFmpegError:
            return None

    def _decode_and_flush(self, packets: list[av.Packet]) -> Iterator[av.VideoFrame]:
        """Yield all frames of `packets`, and then reset the codec."""
        for packet in [*packets, None]:
            yield from self._decode_packet(packet) or []
        self._codec.flush_buffers()

    def _skip_to_key_frame(
        self, packets: Iterator[av.Packet], first_number: int
    ) -> Iterator[av.Packet]:
        """Return `packets` from the last key frame that frame `first_number` is decodable from."""
        buffered: list[av.Packet] = []
        for packet in itertools.islice(packets, max(0, first_number - MAX_REORDER_DEPTH)):
            if packet.is_keyframe and len(buffered) > MAX_REORDER_DEPTH:
                # Intra refresh spreads a key frame over many packets, so test this one alone.
                frames = list(self._decode_and_flush([packet]))
                if frames and not frames[0].interlaced_frame:
                    buffered.clear()
            buffered.append(packet)
            if len(buffered) > MAX_GOP_LENGTH:
                break
        return itertools.chain(buffered, packets)

    def _get_geometry(self, frame: av.VideoFrame | None) -> tuple[Fraction, Crop]:
        """Return the pixel aspect ratio and the crop of `frame`."""
        # The container's values override the codec's, but apply only to the initial frame size.
        is_resized = frame and (frame.width, frame.height) != self._initial_size
        codec = self._hardware.codec if self._hardware else self._codec
        ratio = (codec if is_resized else self.stream).sample_aspect_ratio
        pixel_aspect_ratio = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
        return pixel_aspect_ratio, Crop() if is_resized else self._crop

"""A frame source for a camera or a live stream, with frame dropping and reconnection."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext

from vda.data.decoding.address import Address
from vda.data.decoding.conversion import FrameConverter
from vda.data.decoding.decoder import DecodedFrame, Decoder
from vda.data.decoding.high_depth import LiveToneMapper
from vda.data.decoding.load_shedding import LoadShedder
from vda.data.frames.base import ALL_FRAMES, Frame, FrameIterator, FrameSource
from vda.data.frames.prefetch import Admission, prefetch_in_thread
from vda.errors import UserError

log = logging.getLogger(__name__)

# The delay between reconnection attempts doubles from the first value to the second.
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 15.0
# For streams without timestamps, whose frames are timed on arrival.
MIN_FRAME_INTERVAL_SECONDS = 1e-3
MIN_RATE_MEASUREMENT_SECONDS = 1


class LiveSource(FrameSource):
    """Reads the live stream at `address`, whose initial frame rate estimate is `rate`.

    A thread decodes every frame and buffers only the newest, so a slow consumer skips frames
    instead of accumulating latency. A lost connection is retried indefinitely.
    """

    live = True

    def __init__(self, address: Address, rate: float) -> None:
        self.name, self.rate, self._address = address.name, rate, address

    def frames(self, wanted: range = ALL_FRAMES) -> FrameIterator:
        return self.serve_frames(wanted, nullcontext, threading.Event())

    def serve_frames(
        self, frame_range: range, admit: Admission, stop_event: threading.Event
    ) -> FrameIterator:
        self.dropped = 0
        convert_frame = FrameConverter(self.name, LiveToneMapper())
        shedder = LoadShedder()

        def count_replaced_frame() -> None:
            self.dropped += 1
            shedder.record_drop()

        incoming_frames = self._decode_with_reconnection(stop_event, shedder)
        decoded_frames = prefetch_in_thread(
            self._select_range(incoming_frames, frame_range),
            count_replaced_frame,
            stop_event,
            admit,
        )
        with closing(shedder), closing(decoded_frames):
            for decoded, arrival_time in decoded_frames:
                self.arrival_time = arrival_time
                yield Frame(decoded.number, decoded.seconds, convert_frame(decoded))

    def _select_range(
        self, decoded_frames: Generator[DecodedFrame, None, None], frame_range: range
    ) -> Generator[tuple[DecodedFrame, float], None, None]:
        """Number frames from `frame_range.start`, and yield those in it with their Unix time."""
        time_origin = None
        numbers = range(frame_range.start, frame_range.stop)
        with closing(decoded_frames):
            for number, decoded in zip(numbers, decoded_frames, strict=False):
                if time_origin is None:
                    time_origin = decoded.seconds - (number - 1) / self.rate
                if number not in frame_range:
                    continue
                if decoded.frame:
                    seconds = decoded.seconds - time_origin
                    yield decoded._replace(number=number, seconds=seconds), time.time()
                else:
                    self.dropped += 1

    def _decode_with_reconnection(
        self, stop_event: threading.Event, shedder: LoadShedder
    ) -> Generator[DecodedFrame, None, None]:
        """Yield the frames of successive connections until `stop_event` is set."""
        backoff_seconds, previous_seconds = 0.0, 0.0
        while not stop_event.wait(backoff_seconds):
            try:
                with Decoder(self._address) as decoder:
                    for decoded in self._decode_connection(
                        decoder, previous_seconds, stop_event, shedder
                    ):
                        if backoff_seconds:
                            log.info("%s: reconnected", self.name)
                        self.connection_error = ""
                        backoff_seconds, previous_seconds = 0.0, decoded.seconds
                        yield decoded
                    message = f"{self.name}: {decoder.read_error or 'the stream ended'}"
            except UserError as error:
                message = str(error)
            if stop_event.is_set():
                return
            self.connection_error = message
            if not backoff_seconds:
                log.warning("%s. Reconnecting.", message)
            backoff_seconds = min(2 * backoff_seconds or MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)

    def _decode_connection(
        self,
        decoder: Decoder,
        previous_seconds: float,
        stop_event: threading.Event,
        shedder: LoadShedder,
    ) -> Iterator[DecodedFrame]:
        """Yield frames with timestamps on the monotonic clock, rising from `previous_seconds`."""
        start_time, clock_offset, first_number = None, 0.0, 0
        for decoded in decoder.decode(shedder=shedder if decoder.has_timestamps else None):
            now = time.monotonic()
            if stop_event.is_set():
                return
            if start_time is None:
                if not decoded.frame:  # the connection started between key frames
                    continue
                start_time, first_number, clock_offset = now, decoded.number, now - decoded.seconds
            seconds = clock_offset + decoded.seconds if decoder.has_timestamps else now
            # The camera's clock was set back, or had run ahead of the local clock.
            if seconds <= previous_seconds:
                interval = 1 / self.rate if decoder.has_timestamps else MIN_FRAME_INTERVAL_SECONDS
                seconds = previous_seconds + interval
                clock_offset = seconds - decoded.seconds
            previous_seconds = seconds
            if not decoder.has_timestamps and now > start_time + MIN_RATE_MEASUREMENT_SECONDS:
                self.rate = (decoded.number - first_number) / (now - start_time)
            if decoder.format in ("hls", "dash"):
                # A segment arrives in one burst, so without pacing only its last frame would be
                # consumed. Wait for at most two frame intervals.
                stop_event.wait(min(seconds - now, 2 / self.rate))
            yield decoded._replace(seconds=seconds)

"""The interface of a frame source, and frame ranges."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.decoding.rates import DEFAULT_FRAME_RATE
from vda.data.frames.prefetch import Admission
from vda.data.images import ImageArray
from vda.errors import UserError

ALL_FRAMES = range(1, sys.maxsize)


class Frame(NamedTuple):
    """One image of a source, with its frame number and timestamp."""

    number: int  # from 1
    seconds: float  # since frame 1
    picture: ImageArray  # (H, W, 3) RGB, upright and with square pixels


FrameIterator = Generator[Frame, None, None]


class FrameSource(ABC):
    """A sequence of frames: a video file, an image sequence or a live stream.

    Attributes:
        name: The name for messages, without credentials.
        live: Whether the source produces frames in real time and has no end.
        rate: The typical number of frames per second, excluding pauses.
        dropped: The number of requested frames that the latest call of `frames` has skipped,
            because they were corrupt or, if `live`, because the consumer was too slow.
        arrival_time: The Unix time at which a live source decoded the frame that it yielded last.
        connection_error: Why a live source is reconnecting, or "".
    """

    name: str
    live = False
    rate = DEFAULT_FRAME_RATE
    dropped = 0
    arrival_time: float | None = None
    connection_error = ""

    @property
    def count(self) -> int | None:
        """The number of the last frame, or None if the source is live."""
        return None

    def get_timestamps(self) -> NDArray[np.float64]:
        """Return an array of shape (count,) whose element i is the `seconds` of frame i + 1.

        Corrupt frames are included. A live source raises UserError.
        """
        raise UserError(f"{self.name}: a live source has no list of timestamps")

    @abstractmethod
    def frames(self, wanted: range = ALL_FRAMES) -> FrameIterator:
        """Return an iterator over frames, which a thread reads until the iterator is closed.

        Args:
            wanted: The frame numbers to read. A live source assigns `wanted.start` to the first
                frame that it receives.
        """

    def serve_frames(
        self, frame_range: range, admit: Admission, stop_event: threading.Event
    ) -> FrameIterator:
        """Yield `frames(frame_range)`, each inside the context `admit()`, until `stop_event`.

        A live source yields the frame that is newest on admission. It sets `stop_event` when the
        iterator is closed.
        """
        with closing(self.frames(frame_range)) as frames:
            for frame in frames:
                with admit():
                    if stop_event.is_set():
                        return
                    yield frame


def parse_frame_range(text: str) -> range:
    """Return the frame numbers of `text`, FIRST:LAST[:STEP], which is one-based and inclusive."""
    numbers = [int(part) if part.isdecimal() else 0 for part in text.split(":")]
    if len(numbers) not in (2, 3) or min(numbers) < 1 or numbers[0] > numbers[1]:
        raise UserError(f"--frames {text}: expected FIRST:LAST[:STEP], counting from 1")
    first, last, *step = numbers
    return range(first, min(last + 1, ALL_FRAMES.stop), *step)

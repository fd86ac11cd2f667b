"""A frame source for an ordered list of image files."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.frames.base import ALL_FRAMES, Frame, FrameIterator, FrameSource
from vda.data.frames.prefetch import prefetch_in_thread
from vda.data.images import ImageArray, read_image
from vda.errors import UserError

log = logging.getLogger(__name__)


class ImageSequenceSource(FrameSource):
    """Reads the image `files` in order, as a video with `rate` frames per second.

    Unreadable images are skipped with one warning, and later frames keep their numbers.
    """

    def __init__(self, name: str, files: list[str], rate: float) -> None:
        if not files:
            raise UserError(f"{name}: found no images. To read a video, pass the path of its file.")
        self.name, self.files, self.rate = name, files, rate
        self._has_warned = False

    @property
    def count(self) -> int:
        return len(self.files)

    def get_timestamps(self) -> NDArray[np.float64]:
        return np.arange(self.count) / self.rate

    def frames(self, wanted: range = ALL_FRAMES) -> FrameIterator:
        self.dropped = 0
        return prefetch_in_thread(self._read_frames(wanted))

    def _read_image(self, index: int) -> ImageArray:
        return read_image(Path(self.files[index]))

    def _read_frames(self, frame_range: range) -> FrameIterator:
        first_error = ""
        stop = min(frame_range.stop, self.count + 1)
        for number in range(frame_range.start, stop, frame_range.step):
            try:
                image = self._read_image(number - 1)
            except UserError as error:
                self.dropped += 1
                first_error = first_error or str(error)
            else:
                yield Frame(number, (number - 1) / self.rate, image)
        if self.dropped == self.count:
            raise UserError(f"{self.name}: has no readable image. {first_error}")
        if first_error and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s: skipped %d unreadable images. %s", self.name, self.dropped, first_error
            )

"""The sampling stage for a stream: collect the latest frames into a clip."""

from collections import deque
from fractions import Fraction

import numpy as np

from vda.data.frames import Frame
from vda.detection.predictor import Prediction
from vda.video.background import MAX_BACKGROUND_IMAGES
from vda.video.frame_sampling import CLIP_KEY_FRAMES, MAX_KEY_INTERVAL
from vda.video.image_size import limit_image_size
from vda.video.timing import measure_rate

FRAMES_PER_KEY = 3  # frames stored per key frame, empirical
MAX_CLIP_LENGTH = CLIP_KEY_FRAMES * FRAMES_PER_KEY
BACKGROUND_INTERVAL = 2.0  # seconds, empirical


class ClipBuffer:
    """Frames about MAX_KEY_INTERVAL / FRAMES_PER_KEY apart, with their served predictions.

    Attributes:
        background_frames: Frames BACKGROUND_INTERVAL apart, for the background model.
    """

    def __init__(self, nominal_rate: float) -> None:
        self._nominal_rate = nominal_rate
        self._items: deque[tuple[Frame, Prediction]] = deque(maxlen=MAX_CLIP_LENGTH)
        # The intervals between the items, in sampling steps. A pause counts as one.
        self._intervals: deque[Fraction] = deque(maxlen=MAX_CLIP_LENGTH - 1)
        self.background_frames: deque[Frame] = deque(maxlen=MAX_BACKGROUND_IMAGES)

    def add(self, frame: Frame, prediction: Prediction) -> None:
        """Store `frame` and `prediction`, unless it is too soon after the last or equal to it.

        The image is copied or downscaled, so the caller may reuse its buffer.
        """
        interval = None
        if self._items:
            last = self._items[-1][0]
            rate = measure_rate(last, frame, self._nominal_rate)
            step = max(1, int(MAX_KEY_INTERVAL * rate / FRAMES_PER_KEY))
            if (interval := Fraction(frame.number - last.number, step)) < 1:
                return
        image = limit_image_size(frame.picture)
        if interval is not None:
            if np.array_equal(image, self._items[-1][0].picture):
                return
            self._intervals.append(interval)
        prediction = prediction._replace(
            boxes=prediction.boxes * (len(image[0]) / len(frame.picture[0]))
        )
        frame = frame._replace(picture=image.copy() if image is frame.picture else image)
        self._items.append((frame, prediction))
        if self._is_background_frame_due(frame):
            self.background_frames.append(frame)

    def _is_background_frame_due(self, frame: Frame) -> bool:
        if not self.background_frames:
            return True
        last = self.background_frames[-1]
        rate = measure_rate(last, frame, self._nominal_rate)
        return frame.number - last.number >= BACKGROUND_INTERVAL * rate

    @property
    def is_complete(self) -> bool:
        """Whether the items span CLIP_KEY_FRAMES key frames."""
        min_span = (CLIP_KEY_FRAMES - 1) * FRAMES_PER_KEY
        return len(self._items) >= CLIP_KEY_FRAMES and sum(self._intervals) >= min_span

    def pop_clip(self) -> list[tuple[Frame, Prediction]]:
        """Remove and return the items if `is_complete`, else return []."""
        if not self.is_complete:
            return []
        clip = list(self._items)
        self.clear()
        return clip

    def clear(self) -> None:
        """Discard the clip so far, but not `background_frames`."""
        self._items.clear()
        self._intervals.clear()

"""The sampling stage for a recording: the frames to load, and the teacher's key frames."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from vda.data.frames import ALL_FRAMES, Frame, FrameSource
from vda.data.frames.base import FrameIterator
from vda.data.images import ImageArray
from vda.errors import UserError
from vda.logs import create_progress_bar
from vda.video.contrast import compute_colour_statistics
from vda.video.drift import MAX_BLANK_STD
from vda.video.image_size import limit_image_size
from vda.video.timing import compute_relative_durations, measure_rate, sample_evenly

# All values are empirical.
MAX_KEY_FRAMES = 400
MIN_FRAMES, MAX_FRAMES = 10, 500  # held in memory
MAX_KEY_INTERVAL = 0.45  # seconds; tracking fails over longer intervals
MIN_FRAME_INTERVAL = 0.09  # seconds; closer frames are near duplicates
MIN_CANDIDATES = 100  # frames; a shorter recording keeps its near duplicates too
CLIP_KEY_FRAMES = 12  # consecutive key frames in a clip
LIVE_SECONDS = 120  # the default duration recorded from a live source
MAX_LIVE_INTERVAL = 10.0  # seconds; an outage counts only this much towards LIVE_SECONDS
RATE_SECONDS = 1.0  # the duration over which a live source's frame rate is measured
HELD_OUT_FRACTION = 0.12


@dataclass(frozen=True)
class SampledFrames:
    """The frames of a recording that are held in memory.

    Attributes:
        frames: The frames in order, downscaled to at most `MAX_SIDE`.
        rate: The source's frames per second.
        original_sizes: The (width, height) before downscaling, by frame number.
    """

    frames: list[Frame]
    rate: float
    original_sizes: dict[int, tuple[int, ...]]

    @classmethod
    def read(cls, source: FrameSource, selection: range, key_count: int) -> "SampledFrames":
        """Read enough frames of `selection` from `source` to choose `key_count` key frames.

        If those cannot cover the recording at `MAX_KEY_INTERVAL`, the frames form evenly spaced
        clips. Fewer than `MIN_FRAMES` raise UserError.
        """
        sample_frames = _sample_live if source.live else _sample_recording
        frames, original_sizes = [], {}
        with closing(sample_frames(source, selection, min(key_count, MAX_KEY_FRAMES))) as sampled:
            for frame in sampled:
                frames.append(frame._replace(picture=limit_image_size(frame.picture)))
                original_sizes[frame.number] = frame.picture.shape[1::-1]
        if len(frames) < MIN_FRAMES:
            raise UserError(
                f"{source.name}: gives {len(frames)} frames; adapt needs at least {MIN_FRAMES}"
            )
        return cls(frames, source.rate, original_sizes)

    def select_key_frames(self, count: int) -> list[Frame]:
        """Return at most `count` frames at equal intervals of time."""
        count, durations = min(count, MAX_KEY_FRAMES), self._durations
        stride = math.ceil(len(durations) / count)
        while len(indices := sample_evenly(durations, stride)) > count:
            stride += 1
        return [self.frames[index] for index in indices]

    def select_probe_images(self, count: int) -> list[ImageArray]:
        """Return at most `count` evenly spaced training images, blank ones only if all are.

        They are interleaved, so that the first third of them spans the training frames too.
        """
        images = [frame.picture for frame in self.frames if frame.number < self.first_held_out]
        non_blank = [
            image for image in images if compute_colour_statistics(image)[1] > MAX_BLANK_STD
        ]
        images = non_blank or images
        indices = ((np.arange(count) + 0.5) * len(images) / count).astype(int)
        indices = np.unique(indices)
        return [images[index] for offset in (1, 0, 2) for index in indices[offset::3]]

    @cached_property
    def first_held_out(self) -> int:
        """The first frame number of the validation split.

        The split is the contiguous end, because neighbouring frames are near duplicates.
        """
        time_from_end = np.cumsum(self._durations[::-1])
        count = np.searchsorted(
            time_from_end, round(HELD_OUT_FRACTION * time_from_end[-1]), "right"
        )
        return self.frames[-max(2, int(count))].number

    @cached_property
    def _durations(self) -> NDArray[np.float64]:
        """Each frame's duration, capped at MAX_KEY_INTERVAL, in units of the shortest."""
        timestamps = [frame.seconds for frame in self.frames]
        interval = float(np.median(np.diff(timestamps)))
        durations = compute_relative_durations(timestamps, interval)
        if interval > 0:
            durations = np.minimum(durations, MAX_KEY_INTERVAL / interval)
        return durations / durations.min()


def _plan_sampling(
    durations: NDArray[np.float64], rate: float, key_count: int
) -> tuple[NDArray[np.intp], int]:
    """Return the indices of the frames to keep, and their stride in units of the shortest frame.

    `durations` (N,) are in units of 1 / `rate` seconds. The frames surround `key_count` key frames.
    """
    rate, durations = rate / durations.min(), durations / durations.min()
    # Skip near duplicates, but leave at least MIN_CANDIDATES frames.
    stride = max(1, min(int(MIN_FRAME_INTERVAL * rate), int(durations.sum()) // MIN_CANDIDATES))
    frames_per_key = max(1, int(MAX_KEY_INTERVAL * rate / stride))
    # Widen the stride until the frames fit in MAX_FRAMES.
    candidate_count = len(sample_evenly(durations, stride))
    stride_multiplier = math.ceil(min(candidate_count, key_count * frames_per_key) / MAX_FRAMES)
    while True:
        indices = sample_evenly(durations, stride * stride_multiplier)
        # Keep one clip from each period, so that the clips have `key_count` key frames in total.
        clip_length = CLIP_KEY_FRAMES * max(1, frames_per_key // stride_multiplier)
        period = max(clip_length, math.ceil(len(indices) * CLIP_KEY_FRAMES / key_count))
        indices = indices[np.arange(len(indices)) % period < clip_length]
        if len(indices) <= MAX_FRAMES + clip_length:
            return indices, stride * stride_multiplier
        stride_multiplier += 1  # frames that last longer than the stride were all retained


def _sample_recording(source: FrameSource, selection: range, key_count: int) -> FrameIterator:
    timestamps = source.get_timestamps()[selection.start - 1 : selection.stop - 1 : selection.step]
    if not len(timestamps):
        return
    rate = source.rate / selection.step
    indices, _ = _plan_sampling(compute_relative_durations(timestamps, 1 / rate), rate, key_count)
    numbers = set((selection.start + selection.step * indices).tolist())
    # Reading on to the end of `selection` detects a truncated file.
    with (
        closing(source.frames(selection[:: max(1, int(np.gcd.reduce(indices)))])) as frames,
        create_progress_bar("reading", "frame", len(numbers)) as bar,
    ):
        for frame in frames:
            if frame.number in numbers:
                yield frame
                bar.update()


def _sample_live(source: FrameSource, selection: range, key_count: int) -> FrameIterator:
    """Yield frames of `selection`, or of its first LIVE_SECONDS if it has no end."""
    is_open_ended = selection.stop == ALL_FRAMES.stop
    with closing(source.frames(selection)) as frames:
        first_frames: list[Frame] = []
        for frame in frames:
            first_frames.append(frame)
            if frame.seconds - first_frames[0].seconds >= RATE_SECONDS:
                break
        if not first_frames:
            return
        rate = measure_rate(first_frames[0], first_frames[-1], source.rate) / selection.step
        count = max(1, round(LIVE_SECONDS * rate)) if is_open_ended else len(selection)
        indices, stride = _plan_sampling(np.ones(count), rate, key_count)
        elapsed, previous, last_slot = 0.0, first_frames[0], -1
        with create_progress_bar("reading", "frame", len(indices)) as bar:
            for frame in chain(first_frames, frames):
                elapsed += min(frame.seconds - previous.seconds, max(MAX_LIVE_INTERVAL, 1 / rate))
                previous = frame
                index = round(elapsed * rate) if is_open_ended else selection.index(frame.number)
                if index >= count:
                    return
                # The first frame at or after each planned index takes its slot.
                slot = int(np.searchsorted(indices, index, "right")) - 1
                if slot > last_slot and index < indices[slot] + stride:
                    yield frame
                    bar.update(slot - last_slot)
                    last_slot = slot

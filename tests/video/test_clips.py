"""Collecting a stream's frames into clips."""

import numpy as np
import pytest

from tests.helpers.cameras import TimestampedSource, make_prediction
from vda.video.clips import ClipBuffer


@pytest.mark.parametrize("nominal_rate", [1, 30, 300])
def test_clip_stride_follows_measured_frame_rate(nominal_rate):
    buffer = ClipBuffer(nominal_rate)
    for frame in TimestampedSource(np.arange(200) / 30, nominal_rate).frames():
        buffer.add(frame, make_prediction())
        if clip := buffer.pop_clip():
            break
    assert [frame.number for frame, _ in clip] == list(range(1, 134, 4))


def test_clip_excludes_frozen_frames():
    buffer, frames = ClipBuffer(5), list(TimestampedSource(np.arange(40) / 5, 5).frames())
    frames[10:15] = [frame._replace(picture=frames[9].picture) for frame in frames[10:15]]
    for frame in frames:
        buffer.add(frame, make_prediction())
    assert [frame.number for frame, _ in buffer.pop_clip()] == [*range(1, 11), *range(16, 41)]

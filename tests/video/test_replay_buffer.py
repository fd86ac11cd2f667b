"""The state that a stream accumulates is bounded."""

import numpy as np

from tests.helpers.cameras import (
    SCENE,
    STATIC_BOX,
    generate_pseudo_labels,
    make_prediction,
    predict_moving_box,
)
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.reporting.timeline import MAX_POINTS, Timeline
from vda.video import replay_buffer


def test_replay_buffer_limits_total_and_empty_frames(monkeypatch):
    monkeypatch.setattr(replay_buffer, "MAX_FRAMES", 20)
    buffer = replay_buffer.ReplayBuffer()
    empty_frame = PseudoLabeledFrame(99, SCENE, np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))
    buffer.add([*generate_pseudo_labels(predict_moving_box()).values(), *[empty_frame] * 1000])
    assert len(buffer.frames) == 20 and sum(frame is empty_frame for frame in buffer.frames) == 4


def test_timeline_limits_points_and_preserves_totals():
    timeline = Timeline()
    for number in range(1, 5001):
        timeline.add(number, make_prediction((STATIC_BOX, 0.75)), 0)
    assert len(timeline.points) < MAX_POINTS
    assert np.sum(timeline.points, 0)[[0, 2, 3]].tolist() == [5000, 5000, 3750]

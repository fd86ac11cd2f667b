"""Detecting lasting changes in a camera's appearance."""

import pytest

from tests.helpers.cameras import SCENE
from vda.data.frames import Frame
from vda.video.drift import DriftDetector


def list_changes(images, rate):
    """Return the frame numbers at which each change started and was confirmed."""
    drift = DriftDetector()
    frames = [Frame(number, (number - 1) / rate, image) for number, image in enumerate(images, 1)]
    return [(drift.change_start, frame.number) for frame in frames if drift.update(frame)]


@pytest.mark.parametrize(("rate", "delay"), [(0.01, 9), (8, 9), (32, 32)])
def test_drift_is_confirmed_after_one_second_and_ten_frames(rate, delay):
    dark_scene = SCENE // 5
    images = [SCENE] * 20 + [dark_scene] * 40 + [dark_scene[:50]] * 40
    assert list_changes(images, rate) == [(21, 21 + delay), (61, 61 + delay)]


@pytest.mark.parametrize("rate", [0.01, 8, 32])
def test_transient_change_or_blank_frames_are_not_drift(rate):
    blank_images = [0 * SCENE] * 100
    for glitch in blank_images, [SCENE // 5] * 9, [SCENE[:50]] * 9:
        assert list_changes(blank_images + [SCENE] * 20 + glitch + [SCENE] * 40, rate) == []

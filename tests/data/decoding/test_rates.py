"""Frame timestamps, frame rate estimation and uniform sampling in time."""

import numpy as np
import pytest

from tests.helpers.videos import encode_video
from vda.data.decoding.rates import estimate_rate, select_evenly_in_time
from vda.data.frames import open_source


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_pause_changes_timestamps_but_not_the_frame_rate(tmp_path, name):
    times_ms = [100 * index + 600_000 * (index >= 16) for index in range(32)]
    source = open_source(encode_video(tmp_path / name, 32, times_ms=times_ms))
    assert source.rate == 10
    assert source.get_timestamps().tolist() == [frame.seconds for frame in source.frames()]
    assert source.get_timestamps() * 1000 == pytest.approx(times_ms)


@pytest.mark.parametrize("name", ["a.avi", "a.h264", "a.mpg"])
def test_packet_timestamps_match_decoded_timestamps_with_b_frames(tmp_path, name):
    source = open_source(encode_video(tmp_path / name, 30, max_b_frames=3))
    assert source.get_timestamps().tolist() == [frame.seconds for frame in source.frames()]


@pytest.mark.parametrize("seed", range(5))
def test_jitter_and_rounding_do_not_change_the_rate(seed):
    jitter = np.random.default_rng(seed).uniform(-0.01, 0.01, 30)
    assert estimate_rate(np.arange(30) / 15 + jitter, [300]) == 15
    ntsc = 30000 / 1001
    assert estimate_rate((np.arange(30 + 99 * seed) / ntsc).round(3), [ntsc]) == ntsc
    assert estimate_rate(np.arange(3 + seed) * 60.0, [25]) == pytest.approx(1 / 60)


def test_selection_is_uniform_in_time_with_one_frame_per_pause():
    slow, fast = np.arange(100) / 10, 3600 + np.arange(300) / 30
    indices = select_evenly_in_time(np.concatenate([slow, fast]), 41)
    assert len(indices) == 41
    assert np.diff(slow[indices[indices < 100]]) == pytest.approx(0.5, abs=0.11)
    assert np.diff(fast[indices[indices >= 100] - 100]) == pytest.approx(0.5, abs=0.04)

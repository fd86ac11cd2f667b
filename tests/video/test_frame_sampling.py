"""Sampling the frames of a recording by their timestamps."""

import numpy as np
import pytest

from tests.helpers.cameras import TimestampedSource, render_dark_box
from tests.helpers.videos import encode_video
from vda.data.frames import ALL_FRAMES, Frame, open_source
from vda.video.frame_sampling import MAX_FRAMES, SampledFrames


def build_timestamps(*segments):
    """Each segment is a frame rate and a frame count."""
    intervals = np.concatenate([np.full(count, 1 / rate) for rate, count in segments])
    return np.cumsum(intervals) - intervals


def list_numbers(frames):
    return [frame.number for frame in frames]


@pytest.mark.parametrize("pause", [0, 600])
def test_sampling_is_invariant_to_pauses_and_timestamp_rounding(pause):
    timestamps = (np.arange(900) / 30 + pause * (np.arange(900) >= 300)).round(3)
    sampled = SampledFrames.read(TimestampedSource(timestamps, 30), ALL_FRAMES, 90)
    assert list_numbers(sampled.frames) == list(range(1, 901, 2))
    assert list_numbers(sampled.select_key_frames(90)) == list(range(1, 901, 10))
    assert sampled.first_held_out == 793


def test_variable_frame_rate_is_sampled_evenly_in_time():
    source = TimestampedSource(build_timestamps((30, 600), (5, 100)), 30)
    sampled = SampledFrames.read(source, ALL_FRAMES, 100)
    assert set(range(602, 701)) <= set(list_numbers(sampled.frames))
    key_seconds = np.array([frame.seconds for frame in sampled.select_key_frames(100)])
    assert np.diff(key_seconds).max() < 0.61
    assert (key_seconds < 20).sum() == pytest.approx(len(key_seconds) / 2, abs=2)
    assert sampled.first_held_out == pytest.approx(701 - 0.12 * 40 * 5, abs=1)


def test_time_lapse_segment_respects_frame_limit():
    source = TimestampedSource(build_timestamps((30, 1000), (0.1, 900)), 30)
    sampled = SampledFrames.read(source, ALL_FRAMES, 400)
    assert MAX_FRAMES / 2 < len(sampled.frames) < 1.1 * MAX_FRAMES


@pytest.mark.parametrize(("nominal_rate", "outage", "duration"), [(300, 0, 120), (1, 600, 710)])
def test_live_source_is_recorded_for_two_minutes(nominal_rate, outage, duration):
    timestamps = np.arange(3000) / 3 + outage * (np.arange(3000) >= 100)
    source = TimestampedSource(timestamps, nominal_rate, live=True)
    sampled = SampledFrames.read(source, ALL_FRAMES, 400)
    assert sampled.frames[-1].seconds == pytest.approx(duration, abs=0.5)
    assert set(np.diff(list_numbers(sampled.frames))) == {1}


def test_probe_images_exclude_blank_frames():
    frames = [Frame(number, 0, render_dark_box(number) * (number < 10)) for number in range(1, 41)]
    assert all(image.any() for image in SampledFrames(frames, 25, {}).select_probe_images(3))


def test_truncated_file_logs_warning(tmp_path, caplog):
    content = encode_video(tmp_path / "video.avi", 40, "mjpeg", pix_fmt="yuvj420p").read_bytes()
    (tmp_path / "video.avi").write_bytes(content[: len(content) * 3 // 4])
    SampledFrames.read(open_source(tmp_path / "video.avi"), ALL_FRAMES, 16)
    assert "cut short" in caplog.text

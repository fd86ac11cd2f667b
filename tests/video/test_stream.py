"""`vda stream`, end to end."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from tests.helpers.cameras import (
    TimestampedSource,
    add_haze,
    compute_ap50,
    compute_model_ap50,
    predict_dark_box,
    read_images,
    render_dark_box,
    save_dark_box_video,
    save_video,
)
from vda.data.frames import ALL_FRAMES, Frame, FrameSource
from vda.data.rows import RowWriter
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.video import session
from vda.video.recipe import Recipe
from vda.video.stream import stream
from vda.video.stream_runner import StreamRunner
from vda.video.tracking import Tracker
from vda.video.tracking.files import TrackWriter


class MjpegSource(FrameSource):
    """Reports the default 25 frames per second until it has measured its true rate of 5."""

    name, live = "camera", True

    def frames(self, selection=ALL_FRAMES):
        for index, number in enumerate(selection):
            if index > 5:
                self.rate = 5.0
            yield Frame(number, (number - 1) / 5, render_dark_box(number % 50))


def test_stream_improves_ap50_without_using_future_frames(
    trained_run, hazy_video, video_labels, tmp_path
):
    full_run, partial_run = tmp_path / "full", tmp_path / "partial"
    metrics = stream(trained_run, hazy_video, full_run, labels=video_labels)
    stream(trained_run, hazy_video, partial_run, frames=range(1, 121))
    for name in "detections.txt", "tracks.txt":
        assert (full_run / name).read_text().startswith((partial_run / name).read_text())
    detections = full_run / "detections.txt"
    original_ap50 = compute_model_ap50(trained_run, hazy_video, video_labels, tmp_path)
    assert compute_ap50(detections, video_labels) > original_ap50 + 20
    assert metrics["adapted"] and (metrics["frames"], metrics["dropped"]) == (192, 0)
    expected_ap50 = compute_ap50(detections, video_labels, range(193))
    assert metrics["labelled"]["adapted"]["AP50"] == expected_ap50
    assert "took over" in (full_run / "report.html").read_text()


def test_stream_reverts_to_original_when_haze_clears(
    trained_run, clear_video, video_labels, tmp_path
):
    images = read_images(clear_video)
    images[16:144] = map(add_haze, images[16:144])
    video, final_frames = save_video(tmp_path / "weather.mp4", images), range(155, 193)
    events = [event["what"] for event in stream(trained_run, video, tmp_path / "out")["events"]]
    assert any("took over" in event for event in events)
    assert "reverted to the original model" in events
    original_ap50 = compute_model_ap50(trained_run, video, video_labels, tmp_path, final_frames)
    stream_ap50 = compute_ap50(tmp_path / "out/detections.txt", video_labels, final_frames)
    assert stream_ap50 >= original_ap50 - 0.1 > 30


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_killed_stream_leaves_valid_outputs_and_resumes(
    trained_run, hazy_video, tmp_path, signal_number
):
    command = [sys.executable, "-m", "vda", "stream", trained_run, hazy_video, "--output", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if "took over" in line:
                break
        while load_detector(tmp_path).preprocessing == load_detector(trained_run).preprocessing:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    partial_rows = (tmp_path / "detections.txt").read_text()
    assert int(partial_rows.splitlines()[-1].split(",")[0]) < 192
    state = json.loads((tmp_path / "metrics.json").read_text())["state"]
    assert state == ("stopped" if signal_number == signal.SIGTERM else "running")
    assert stream(trained_run, hazy_video, tmp_path, resume=True)["adapted"]
    assert (tmp_path / "detections.txt").read_text().startswith(partial_rows)
    frame_numbers = np.loadtxt(tmp_path / "detections.txt", delimiter=",")[:, 0]
    assert (np.diff(frame_numbers) >= 0).all() and frame_numbers[-1] == 192
    assert np.unique(frame_numbers, return_counts=True)[1].max() <= 100


def test_stream_continues_after_resolution_change(trained_run, hazy_video, tmp_path):
    for number, image in enumerate(read_images(hazy_video)[:130], 1):
        image = image if number < 70 else image.repeat(2, 0).repeat(2, 1)[:, :401]
        Image.fromarray(image).save(tmp_path / f"{number}.png", compress_level=1)
    metrics = stream(
        trained_run, tmp_path, tmp_path / ".out", compact=True, recipe=Recipe(effort=0.5)
    )
    assert metrics["frames"] == 130
    assert {"frame": 70, "what": "drift detected"} in metrics["events"]


@pytest.mark.skipif(sys.platform != "linux", reason="file names are Unicode on other platforms")
def test_report_escapes_non_unicode_file_name(stub_model, tmp_path):
    stream(stub_model, save_dark_box_video(tmp_path / "caf\udce9<b>.mp4"), tmp_path / "out")
    assert "caf?&lt;b&gt;.mp4" in (tmp_path / "out/report.html").read_text()


def test_stream_resumes_with_stale_progress(stub_model, image_directory, tmp_path, monkeypatch):
    write, output = RowWriter.write, tmp_path / "out"

    def interrupt_on_fourth_frame(writer, number, *columns):
        if number == 4:  # the tracker has already processed it
            raise KeyboardInterrupt
        write(writer, number, *columns)

    with monkeypatch.context() as patch:
        patch.setattr(RowWriter, "write", interrupt_on_fourth_frame)
        assert stream(stub_model, image_directory, output)["frames"] == 3
    with monkeypatch.context() as patch:
        patch.setattr(StreamRunner, "save_progress", lambda _: None)  # as after SIGKILL
        stream(stub_model, image_directory, output, frames=range(1, 9), resume=True)
    metrics = stream(stub_model, image_directory, output, resume=True)
    rows = np.loadtxt(output / "detections.txt", delimiter=",")
    assert metrics["frames"] == 12 and rows[:, 0].tolist() == [*range(1, 13)]
    assert stream(stub_model, image_directory, output, resume=True) == metrics


def test_tracker_uses_measured_frame_rate(stub_model, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "open_source", lambda _: MjpegSource())
    stream(stub_model, "camera", tmp_path / "out", frames=range(1, 3))
    assert json.loads((tmp_path / "out/progress.json").read_text())["tracker"]["settings"][0] == 5

    source, frame_rates, update = MjpegSource(), [], Tracker.update

    def record_frame_rate(tracker, *arguments, **keywords):
        frame_rates.append(tracker.frame_rate)
        return update(tracker, *arguments, **keywords)

    monkeypatch.setattr(Tracker, "update", record_frame_rate)
    frames = source.frames(range(1, 9))
    TrackWriter(tmp_path)(((frame, predict_dark_box(frame.picture)) for frame in frames), source)
    assert frame_rates[-1] == 5


@pytest.fixture
def stream_track_ids(untrained_model, tmp_path, monkeypatch):
    """A function that streams a source with one static box, and returns each row's track id."""
    prediction = Prediction.from_lists([0, 0, 2, 2], [0], [0.95])
    monkeypatch.setattr(Detector, "predict", lambda _, images: (prediction for _ in images))
    monkeypatch.setattr("vda.video.stream_runner.write_report", lambda *_: {})

    def run_stream(source, **options):
        monkeypatch.setattr(session, "open_source", lambda _: source)
        stream(untrained_model, "camera", tmp_path / "out", **options)
        return np.loadtxt(tmp_path / "out/tracks.txt", delimiter=",")[:, 1].tolist()

    return run_stream


def test_timestamp_gap_ends_tracks_across_resume(stream_track_ids):
    source = TimestampedSource([0, 0.1, 0.2, 600, 600.1, 600.2], 10)
    stream_track_ids(source, frames=range(1, 4))
    assert stream_track_ids(source, frames=range(1, 7), resume=True) == [1, 1, 1, 2, 2]


def test_downtime_ends_tracks_of_live_stream(stream_track_ids, tmp_path):
    source = TimestampedSource(np.arange(6) / 10, 10, live=True)
    stream_track_ids(source, frames=range(1, 4))
    os.utime(tmp_path / "out/progress.json", (time.time() - 600,) * 2)
    assert stream_track_ids(source, frames=range(1, 7), resume=True) == [1, 1, 1, 2, 2]

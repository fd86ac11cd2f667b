"""`vda stream` on several cameras."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import vda
from tests.helpers.cameras import (
    DAY,
    read_images,
    render_dark_box,
    render_phases,
    save_dark_box_video,
    save_video,
)
from tests.helpers.videos import PASSWORD, WebServer, wait_until
from tests.helpers.zoo import make_noise_image
from vda.data.camera_list import Camera
from vda.detection.detectors.base import Detector
from vda.serving.camera_group import CameraGroup
from vda.video import validation
from vda.video.recipe import Recipe


def read_rows(directory):
    return [(directory / name).read_text() for name in ("detections.txt", "tracks.txt")]


@contextmanager
def serve_camera(directory):
    """Yield a `WebServer` whose MJPEG camera shows `render_dark_box`."""
    with WebServer(directory) as server:
        server.make_image = lambda number: render_dark_box(number % 50)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.is_streaming.set()
            server.shutdown()


@pytest.fixture
def unused_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("name", ["yolo11", "detr"])
def test_each_recording_gives_the_rows_of_a_run_on_it_alone(name, zoo, tmp_path, run_cli):
    zoo(name).load().save(model := tmp_path / "model")
    (directory := tmp_path / "videos").mkdir()
    for camera, height, frame_count in ("a", 96, 19), ("b", 96, 9), ("c", 120, 3):
        image = make_noise_image(height + frame_count, 160)
        images = [image[index : index + height] for index in range(frame_count)]
        save_video(directory / f"{camera}.mp4", images)
    exit_code, _ = run_cli("stream", model, directory, "--no-adapt", "--output", tmp_path / "all")
    assert not exit_code and "cameras/b/report.html" in (tmp_path / "all/report.html").read_text()
    for camera in "bc":
        vda.stream(model, directory / f"{camera}.mp4", tmp_path / camera, adapt=False)
        rows = read_rows(tmp_path / camera)
        assert rows[0] and read_rows(tmp_path / "all/cameras" / camera) == rows


def test_recordings_learn_as_alone_and_resume(contrast_sensitive_model, tmp_path):
    videos = [save_video(tmp_path / f"{level}.mp4", render_phases(level)) for level in (DAY, 120)]
    options = {"model": contrast_sensitive_model, "recipe": Recipe(effort=100)}
    vda.stream(input=videos, output=tmp_path / "all", frames=range(1, 11), **options)
    with pytest.raises(vda.UserError, match="--overwrite"):
        vda.stream(input=videos, output=tmp_path / "all", **options)
    metrics = vda.stream(input=videos, output=tmp_path / "all", resume=True, **options)
    vda.stream(input=videos[1], output=tmp_path / "alone", frames=range(1, 11), **options)
    vda.stream(input=videos[1], output=tmp_path / "alone", resume=True, **options)
    assert [camera["adapted"] for camera in metrics["cameras"].values()] == [True, True]
    assert read_rows(tmp_path / "all/cameras/120") == read_rows(tmp_path / "alone")


def test_cameras_serve_one_shared_student_from_one_copy(
    trained_run, clear_video, tmp_path, monkeypatch
):
    monkeypatch.setattr(validation.Validator, "judge", lambda *_: validation.Verdict(True, ""))
    monkeypatch.setattr(validation.Validator, "has_low_agreement", True)
    monkeypatch.setattr("vda.video.online_student.ROUND_TRAINING_BUDGET", 1e-4)  # one step
    images = read_images(clear_video)
    clips = {"a": images[:110], "b": [image[:, 16:] for image in images[80:190]]}
    cameras = [
        Camera(name=name, input=str(save_video(tmp_path / f"{name}.mp4", clip)))
        for name, clip in clips.items()
    ]
    recipe = Recipe(effort=100, correction=False, views=False)
    directories, shared_networks = {name: tmp_path / name for name in clips}, []
    group = CameraGroup(trained_run, cameras, directories, {"shared_model": True, "recipe": recipe})

    def record_shared_network():
        adapters = [row.runner.adapter for row in group._monitors.values() if row.runner]
        networks = [adapter.model.model for adapter in adapters if adapter.is_adapted]
        if len(networks) == 2 and networks[0] is networks[1]:
            shared_networks.append(networks[0])

    group.run(record_shared_network)
    assert shared_networks
    original_weights = vda.load_detector(trained_run).model.parameters()
    assert not all(map(torch.equal, shared_networks[0].parameters(), original_weights))


def test_failed_recording_does_not_stop_the_others(stub_model, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    videos = [tmp_path / "broken.mp4", save_dark_box_video(tmp_path / "good.mp4")]
    with pytest.raises(vda.UserError, match="broken"):
        vda.stream(stub_model, videos, tmp_path / "out")
    cameras = json.loads((tmp_path / "out/metrics.json").read_text())["cameras"]
    assert cameras["good"]["frames"] == 12 and cameras["broken"]["state"] == "failed"


def test_interrupt_leaves_a_report_for_each_open_recording(stub_model, tmp_path, monkeypatch):
    videos, predict = (
        [save_dark_box_video(tmp_path / f"{name}.mp4") for name in "ab"],
        Detector.predict,
    )
    interrupts = iter([False] * 7 + [True])

    def predict_or_interrupt(detector, images):
        if next(interrupts, False):
            raise KeyboardInterrupt
        return predict(detector, images)

    monkeypatch.setattr(Detector, "predict", predict_or_interrupt)
    cameras = vda.stream(stub_model, videos, tmp_path / "out")["cameras"]
    assert all(row["state"] == "stopped" and 0 < row["frames"] < 12 for row in cameras.values())
    vda.stream(stub_model, videos, tmp_path / "out", resume=True)
    rows = np.loadtxt(tmp_path / "out/cameras/b/detections.txt", delimiter=",")
    assert rows[:, 0].tolist() == [*range(1, 13)]


def test_stalled_and_dead_cameras_do_not_stop_a_live_one(
    stub_model, tmp_path, unused_port, monkeypatch, caplog
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("vda.serving.camera_monitor.MIN_STALL_SECONDS", 0.3)
    with (
        serve_camera(tmp_path) as healthy,
        serve_camera(tmp_path) as stalling,
        ThreadPoolExecutor(1) as executor,
    ):
        inputs = {
            "healthy": healthy.make_url("private/camera", f"admin:{PASSWORD}@"),
            "stalling": stalling.make_url("camera"),
            "dead": f"rtsp://admin:{PASSWORD}@127.0.0.1:{unused_port}/1",
        }
        cameras = [Camera(name=name, input=url) for name, url in inputs.items()]
        directories = {name: tmp_path / name for name in inputs}
        group = CameraGroup(stub_model, cameras, directories, {"adapt": False})
        future = executor.submit(group.run)
        try:
            wait_until(lambda: all(status.frames for status in group.list_statuses()[:2]))
            stalling.is_streaming.clear()
            wait_until(lambda: group.list_statuses()[1].state == "stalled")
            _, cursor = group.list_results()
            wait_until(lambda: len(group.list_results(cursor)[0]) > 20)
            results, statuses = group.list_results(cursor)[0], group.list_statuses()
            running_metrics = json.loads((tmp_path / "healthy/metrics.json").read_text())
        finally:
            group.stop()
        future.result()
    assert {result.camera for result in results} == {"healthy"}
    assert (np.diff([result.number for result in results]) > 0).all()
    assert statuses[0].frame_rate > 0 and statuses[0].latency_p95 > 0
    assert statuses[2].state == "connecting" and "nothing is listening" in statuses[2].error
    assert running_metrics["state"] == "running"
    metrics = group.list_metrics()
    assert metrics["stalling"]["state"] == "stopped" and "error" in metrics["dead"]
    assert PASSWORD not in repr((statuses, metrics)) + caplog.text


def test_command_fails_if_no_camera_connects(stub_model, tmp_path, unused_port):
    urls = [f"rtsp://127.0.0.1:{unused_port}/{index}" for index in (1, 2)]
    with pytest.raises(vda.UserError, match="nothing is listening"):
        vda.stream(stub_model, urls, tmp_path / "out", adapt=False)


def test_one_input_with_the_page_keeps_its_layout(stub_model, tmp_path):
    video = save_dark_box_video(tmp_path / "a.mp4")
    assert vda.stream(stub_model, video, tmp_path / "out", serve=0)["frames"] == 12
    assert (tmp_path / "out/tracks.txt").exists() and not (tmp_path / "out/cameras").exists()
    with pytest.raises(vda.UserError, match="already holds a run"):
        vda.stream(stub_model, video, tmp_path / "out", serve=0)

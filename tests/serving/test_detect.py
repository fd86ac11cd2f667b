"""`vda detect` on several inputs, and the output directory of such a run."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import vda
from tests.helpers.videos import PASSWORD, WebServer, encode_video, wait_until
from vda.data import rotation
from vda.data.camera_list import Camera, resolve_cameras
from vda.data.formats import mot
from vda.detection.detect import detect
from vda.detection.predictor import Prediction, Predictor
from vda.detection.predictors import load_predictor
from vda.engine.acceleration import onnx_runtime
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate
from vda.evaluation.tracking import evaluate_tracks
from vda.files import write_text
from vda.outputs import OutputDirectory
from vda.serving.camera_directories import open_camera_directories
from vda.serving.detect import detect_cameras
from vda.video.tracking.files import TrackWriter, track


class ConstantPredictor(Predictor):
    """Reports a car on the left, a person on the right, and a car with a low score."""

    classes, score_threshold = ("car", "person"), 0.5

    def predict(self, images):
        for _ in images:
            boxes = [[2, 2, 22, 22], [40, 10, 60, 40], [5, 30, 15, 40]]
            yield Prediction.from_lists(boxes, [0, 1, 0], [0.9, 0.8, 0.1])


@pytest.fixture
def loaded_models(monkeypatch):
    names = []

    def load(name, *_, **__):
        names.append(name)
        return ConstantPredictor()

    for module in "vda.serving.detect", "vda.detection.detect":
        monkeypatch.setattr(f"{module}.load_predictor", load)
    return names


@pytest.fixture
def videos(tmp_path):
    (tmp_path / "videos").mkdir()
    return [encode_video(tmp_path / f"videos/{name}.mp4", 6) for name in ("gate", "yard")]


@pytest.fixture
def web_server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with WebServer(tmp_path / "videos") as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def read_scores(path):
    return set(mot.read_rows(path).scores.tolist())


def test_each_camera_gets_its_own_settings(run_cli, loaded_models, videos, tmp_path):
    (tmp_path / "stills").mkdir()
    cv2.imwrite(str(tmp_path / "stills/1.png"), np.zeros((48, 64, 3), np.uint8))
    (tmp_path / "cameras.yaml").write_text(
        """
        - {url: videos/gate.mp4, classes: [person], frame_rate: 0.001}
        - {url: videos/yard.mp4, ignored_regions: [[32, 0, 64, 48]]}
        - {url: stills, model: other, ignored_regions: [[0.5, 0, 1, 1]]}
        """
    )
    output = tmp_path / "output"
    arguments = "detect", "model", tmp_path / "cameras.yaml", "--output", output
    assert run_cli(*arguments, "--min-score", 0.5)[0] == 0
    assert loaded_models == ["model", "other"]
    gate_rows = (output / "cameras/gate/detections.txt").read_text()
    assert gate_rows == "1,-1,41.00,11.00,20.00,30.00,0.800000,1,-1,-1\n"
    assert read_scores(output / "cameras/yard/detections.txt") == {0.9}
    coco = json.loads((output / "cameras/stills/detections.json").read_text())
    assert [annotation["score"] for annotation in coco["annotations"]] == [0.9]
    results = json.loads((output / "metrics.json").read_text())["cameras"].values()
    assert [(row["frames"], row["detections"]) for row in results] == [(1, 1), (6, 6), (1, 1)]
    assert "already holds results" in run_cli(*arguments)[0]
    assert len(loaded_models) == 2
    assert track(output, output) == [
        output / f"cameras/{name}/tracks.txt" for name in ("gate", "yard")
    ]


def test_files_equal_separate_runs_across_the_switch_to_onnx_runtime(
    zoo, videos, tmp_path, monkeypatch
):
    # A stand-in for a session, with a visible rounding error, makes the switch quick to test.
    def run_session(forward_function, image):
        return [output * 1.001 for output in forward_function(image)]

    monkeypatch.setattr(onnx_runtime, "WARMUP_IMAGE_COUNT", 8)
    monkeypatch.setattr(onnx_runtime, "_build_session", lambda _, function, *__: function)
    monkeypatch.setattr(onnx_runtime, "_run_session", run_session)
    model = zoo("yolo11").model
    detect_cameras(model, resolve_cameras(videos), tmp_path / "both", track=True, device="cpu")
    predictor, alone = load_predictor(model, "cpu"), tmp_path / "alone"
    expected = detect(predictor, videos[1], alone, follower=TrackWriter(alone)).read_bytes()
    for name in "detections.txt", "detections.timestamps.csv", "tracks.txt":
        assert (tmp_path / "both/cameras/yard" / name).read_bytes() == (alone / name).read_bytes()
    assert detect(predictor, videos[1], tmp_path / "warm").read_bytes() != expected


def test_one_input_keeps_its_layout_and_selects_its_camera_model(loaded_models, videos, tmp_path):
    (tmp_path / "run/cameras/gate/model").mkdir(parents=True)
    path = vda.detect(tmp_path / "run", videos[:1], tmp_path / "output", track=True, min_score=0.85)
    assert loaded_models == [str(tmp_path / "run/cameras/gate")]
    assert path == tmp_path / "output/detections.txt" and read_scores(path) == {0.9}
    assert read_scores(path.with_name("tracks.txt")) == {0.9, 0.8}


def test_bad_input_fails_the_command_after_the_others(run_cli, loaded_models, videos, tmp_path):
    videos[0].write_text("not a video")
    message, _ = run_cli("detect", "model", videos[0].parent, "--output", tmp_path / "output")
    assert "1 of 2 cameras failed" in message and "gate.mp4: cannot read" in message
    assert [path.name for path in (tmp_path / "output/cameras").iterdir()] == ["yard"]
    assert read_scores(tmp_path / "output/cameras/yard/detections.txt") == {0.9, 0.8, 0.1}


def test_typo_is_reported_before_earlier_results_are_removed(videos, tmp_path):
    cameras, output = resolve_cameras(videos), tmp_path / "output"
    assert list(vda.detect(ConstantPredictor(), videos, output)["cameras"]) == ["gate", "yard"]
    for options, message in ({"classes": ["bus"]}, "no class 'bus'"), ({"min_score": 50}, "0 to 1"):
        with pytest.raises(UserError, match=message):
            detect_cameras(ConstantPredictor(), cameras, output, overwrite=True, **options)
    for video in videos:
        video.write_text("not a video")
    with pytest.raises(UserError, match="cannot read"):
        detect_cameras(ConstantPredictor(), cameras, output, overwrite=True)
    (output / "cameras/yard/run.yaml").touch()
    with pytest.raises(UserError, match="holds a run of another command"):
        detect_cameras(ConstantPredictor(), cameras, output, overwrite=True)
    assert len(list(output.glob("cameras/*/detections.txt"))) == 2


def test_live_cameras_run_at_once_until_sigint(web_server, videos, tmp_path, monkeypatch):
    monkeypatch.setattr(rotation, "MAX_SEGMENT_BYTES", 300)
    url, output = web_server.make_url("private/camera", f"admin:{PASSWORD}@"), tmp_path / "output"
    urls = {"a": url, "b": url, "file": web_server.make_url("gate.mp4"), "dead": f"{url}-gone"}

    def interrupt():
        try:
            wait_until(lambda: len(list(output.glob("cameras/*/segments/tracks.000002.*bz2"))) == 2)
            wait_until(lambda: (output / "cameras/file/tracks.txt").exists())
            wait_until(
                lambda: "null" not in (output / "cameras/file/.vda-outputs.json").read_text()
            )
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    cameras = [Camera(name=name, input=input) for name, input in urls.items()]
    with pytest.raises(UserError, match=r"1 of 4 cameras failed.*\n  dead: "):
        detect_cameras(ConstantPredictor(), cameras, output, track=True)
    signal.signal(signal.SIGINT, previous_handler)
    assert not any(thread.name == "vda-camera" for thread in threading.enumerate())
    assert PASSWORD not in (summary := (output / "metrics.json").read_text())
    assert read_scores(output / "cameras/file/detections.txt") == {0.9, 0.8, 0.1}
    assert read_scores(output / "cameras/b/detections.txt") == {0.9, 0.8}
    path = output / "cameras/a/detections.txt"
    frames = mot.read_rows(path).frames
    assert len(frames) == json.loads(summary)["cameras"]["a"]["detections"]

    # Every reader sees the segments, even if a kill during a rotation left no active file.
    labels = tmp_path / "gt.txt"
    labels.write_text("".join(f"{n},1,3,3,20,20,1,3,1\n" for n in np.unique(frames)))
    for active_path in path, path.with_name("tracks.txt"):
        active_path.rename(path.parent / f"segments/{active_path.stem}.999999.2027-01-01T00Z.txt")
    assert evaluate(labels, path, classes=["car", "person"])["classes"]["car"]["AP50"] == 100
    assert (
        evaluate_tracks(labels, path.parent, classes=["car", "person"])["classes"]["car"]["IDF1"]
        == 100
    )
    [offline_path] = track(path, tmp_path / "offline")
    assert set(mot.read_rows(offline_path).frames) >= set(frames)


def write_result(directory, name):
    with OutputDirectory(directory).lock():
        write_text(directory / name, "earlier")
    return directory / name


def test_overwrite_removes_every_stale_result_and_resume_keeps_them(tmp_path):
    cameras = [Camera(name="gate", input="0")]
    single_result = write_result(tmp_path, "detections.txt")
    with pytest.raises(UserError, match="holds a run on one input"):
        open_camera_directories(tmp_path, cameras, resume=True).__enter__()
    results = [write_result(tmp_path / "cameras" / name, "model/a") for name in ("gate", "old")]
    (notes := tmp_path / "cameras/old/notes.txt").touch()
    with open_camera_directories(tmp_path, cameras, resume=True) as directories:
        assert directories == {"gate": tmp_path / "cameras/gate"}
    for model in tmp_path, tmp_path / "cameras/old":
        with pytest.raises(UserError, match="would replace its own input"):
            open_camera_directories(tmp_path, cameras, overwrite=True, inputs=[model]).__enter__()
    with OutputDirectory(tmp_path / "cameras/old").lock(), pytest.raises(UserError, match="in use"):
        open_camera_directories(tmp_path, cameras, overwrite=True).__enter__()
    assert all(path.exists() for path in [single_result, *results])
    with open_camera_directories(tmp_path, cameras, overwrite=True):
        assert not any(path.exists() for path in [single_result, *results])
    assert notes.exists()


def test_threads_write_in_one_locked_directory(tmp_path):
    def write_files(prefix):
        for index in range(10):
            write_text(tmp_path / f"{prefix}/{index}.txt", "text")
            write_text(tmp_path / "shared.txt", prefix * 1000)
            directory.remove(tmp_path / f"{prefix}/{index - 2}.txt")

    with (directory := OutputDirectory(tmp_path)).lock(), ThreadPoolExecutor(4) as executor:
        list(executor.map(write_files, "abcd"))
    assert sorted(directory.list_outputs(tmp_path)) == sorted(tmp_path.rglob("*.txt"))
    assert len(directory.list_outputs(tmp_path)) == 9

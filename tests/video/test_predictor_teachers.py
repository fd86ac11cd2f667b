"""`adapt` and `stream` with an original model that can only predict."""

import json

import pytest

from tests.helpers.cameras import LOW_EFFORT, predict_dark_box, render_dark_box
from vda.detection.detectors import load_detector
from vda.detection.predictor import Predictor
from vda.errors import UserError
from vda.video import camera_models
from vda.video.active_classes import with_active_classes
from vda.video.adapt import adapt
from vda.video.compute_budget import estimate_inference_cost
from vda.video.stream import stream


class DarkBoxPredictor(Predictor):
    classes = ("bus", "box")

    def predict(self, images):
        return (predict_dark_box(image).relabel(["box"], self.classes) for image in images)


class InferenceOnly(Predictor):
    def __init__(self, detector):
        self.detector = detector

    @property
    def classes(self):
        return self.detector.classes

    def predict(self, images):
        return self.detector.predict(images)


def test_class_subset_relabels_and_can_be_undone():
    subset = with_active_classes(DarkBoxPredictor(), ["BOX"])
    images = [render_dark_box(1)]
    assert subset.classes == ("box",) and next(subset.predict(images)).labels.tolist() == [0]
    assert next(with_active_classes(subset).predict(images)).labels.tolist() == [1]
    assert not len(next(with_active_classes(subset, ["bus"]).predict(images)).labels)


def test_predictor_outside_torch_is_timed(monkeypatch):
    monkeypatch.setattr("timeit.timeit", lambda *_, **__: 0.9)
    assert estimate_inference_cost(DarkBoxPredictor(), render_dark_box(1)) == 1


def test_predictor_teaches_named_student_on_the_command_line(
    trained_run, clear_video, run_cli, tmp_path, monkeypatch
):
    predictor = InferenceOnly(load_detector(trained_run))
    monkeypatch.setattr(camera_models, "load_predictor", lambda *_, **__: predictor)
    arguments = "--student", trained_run, "--classes", "car", "--frames", "1:96", "--effort", "0.03"
    run_cli("adapt", "model.onnx", clear_video, *arguments, "--output", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["verdict"].startswith("Saved the distilled model")
    assert list(metrics["views"]) == ["plain"] and "car" in load_detector(tmp_path).classes


@pytest.mark.parametrize("command", [adapt, stream])
def test_run_without_accepted_student_has_no_model_and_resumes(
    command, untrained_model, image_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(camera_models, "load_predictor", lambda *_, **__: DarkBoxPredictor())
    arguments = "model.onnx", image_directory, tmp_path / "out", ["box"]
    options = {"student": untrained_model, "recipe": LOW_EFFORT}
    command(*arguments, **options)
    (tmp_path / "out/metrics.json").unlink()
    metrics = command(*arguments, resume=True, **options)
    assert (metrics["adapted"], metrics["model"], metrics["classes"]) == (False, None, ["box"])
    assert not (tmp_path / "out/model").exists()


def test_predictor_cannot_be_fine_tuned(image_directory, tmp_path):
    with pytest.raises(UserError, match=r"model\.onnx: .*--compact"):
        adapt("model.onnx", image_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()

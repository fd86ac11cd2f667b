"""The commands accept an Ultralytics checkpoint as their model."""

import json

import pytest

from tests.helpers.support import toy_settings
from tests.helpers.zoo import CLASSES
from vda.detection.detectors import load_detector


@pytest.fixture
def model(zoo):
    return zoo("yolov8").model


def test_detect_and_select(model, toy_data, tmp_path, run_cli):
    images = toy_data / "fog/val/images"
    assert run_cli("detect", model, images, "--output", tmp_path / "detections")[0] == 0
    assert json.loads((tmp_path / "detections/detections.json").read_text())["annotations"]
    options = "--count", 2, "--output", tmp_path / "review"
    assert run_cli("data", "select", model, images, *options)[0] == 0
    assert len([*(tmp_path / "review/images").iterdir()]) == 2


@pytest.mark.parametrize("command", ["adapt", "stream"])
def test_camera_commands_save_a_yolo(command, model, toy_data, tmp_path, run_cli):
    options = "--frames", "1:10", "--effort", 0.02, "--classes", "car", "--output", tmp_path
    assert run_cli(command, model, toy_data / "fog/val/images", *options)[0] == 0
    detector = load_detector(tmp_path)
    assert (detector.framework, detector.classes) == ("ultralytics", tuple(CLASSES))


def test_study_runs_the_shipped_config(model, toy_data, tmp_path, run_cli):
    settings = {
        "MODEL.WEIGHTS": model,
        "DATASETS.UNLABELED": toy_data / "fog/val/images",
        "DATASETS.TEST": toy_data / "fog/val/labels.json",
        "INPUT.MIN_SIZE": 64,
        "INPUT.CROP": "[64, 64]",
        "SOLVER.MAX_ITER": 2,
        "STUDY.SEEDS": "[0]",
        "STUDY.METHODS.best": "false",
    }
    arguments = "--config-file", "configs/ultralytics/own_data/study.yaml"
    code, output = run_cli("transfer", *arguments, *toy_settings(toy_data, tmp_path, settings))
    assert code == 0 and "mean teacher" in output

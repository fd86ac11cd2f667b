"""Loading Ultralytics checkpoints: its side effects, unusual files and error messages."""

import json
import os
import subprocess
import sys
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

from tests.helpers import reference_models
from tests.helpers.support import ROOT
from tests.helpers.zoo import assert_same_boxes, build_yolo, make_noise_image, save_yolo
from vda.detection.detectors import load_detector
from vda.errors import UserError

SIDE_EFFECTS_SCRIPT = """
import os, sys, warnings
import cv2, numpy, PIL.Image, torch
from vda.detection.detectors import load_detector

def reject_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname") or (
        event == "subprocess.Popen" and "install" in str(arguments[1])
    ):
        os.write(2, f"{event} {arguments}".encode())
        os._exit(1)

def get_state():
    return (
        dict(os.environ), torch.save, PIL.Image.open, cv2.imread, cv2.getNumThreads(),
        torch.get_num_threads(), numpy.get_printoptions(), repr(torch.ones(99)),
        set(torch.serialization.get_safe_globals()), list(warnings.filters),
    )

import torchvision
sys.addaudithook(reject_event)
cv2.setNumThreads(3)
before = get_state()
detector = load_detector(sys.argv[1], "cpu")
next(detector.predict([numpy.zeros((40, 50, 3), numpy.uint8)]))
assert get_state() == before, [pair for pair in zip(before, get_state()) if pair[0] != pair[1]]
assert not sys.modules["ultralytics.utils"].SETTINGS["sync"]
"""


class CreatesFile:
    """An object whose unpickling creates the directory `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


@pytest.fixture
def model(zoo):
    return zoo("yolov8").build_reference()


def assert_matches_ultralytics(path):
    [prediction] = load_detector(path, "cpu", "float32").predict([make_noise_image()])
    assert_same_boxes(prediction, reference_models.ultralytics(path, make_noise_image()))


def test_loading_changes_no_global_state_and_stays_offline(zoo, tmp_path):
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-c", SIDE_EFFECTS_SCRIPT, zoo("yolov8").model]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not [*tmp_path.rglob("*Ultralytics*")]


def test_missing_library_error_gives_install_command(zoo, monkeypatch):
    path = zoo("yolov8").model
    for name in [*sys.modules]:
        if name.startswith("vda.detection.detectors.ultralytics"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("vda.detection.detectors.ultralytics")
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(UserError, match="AGPL") as error:
        load_detector(path)
    assert f'"{ROOT}[ultralytics]"' in str(error.value)


def test_pickled_call_is_refused(model, tmp_path):
    model.extra = CreatesFile(tmp_path / "created")
    torch.save({"model": model}, tmp_path / "best.pt")
    with pytest.raises(UserError, match=r"best.pt: refused.*os.makedirs"):
        load_detector(tmp_path / "best.pt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("activation", "__import__('os').mkdir('created')", "is not one of torch.nn's"),
        ("backbone", [[-1, 1, "check_requirements", ["x"]]], "'check_requirements' is not part"),
        ("backbone", [[-1, 1, "TorchVision", [8, "fcos_resnet50_fpn"]]], "torchvision's classif"),
        ("head", [[-1, 1, "Classify", ["nc"]]], "has the head Classify"),
        ("head", [[[15, 18, 21], 1, "OBB", ["nc", 1]]], "has the head OBB"),
        ("head", [], "cannot build"),
        ("channels", 1, "has 1 input channels"),
        ("scales", {"n": [0.33, 0.25, 1024]}, "does not fit"),
    ],
)
def test_unsupported_description_is_rejected(model, key, value, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.yaml[key] = value
    with pytest.raises(UserError, match=f"best.pt: .*{message}"):
        load_detector(save_yolo(model, tmp_path / "best.pt"))
    assert not (tmp_path / "created").exists()


def test_saved_model_description_is_validated(zoo, tmp_path):
    zoo("yolov8").load().save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"model.json", "model.safetensors"}
    metadata = json.loads((tmp_path / "model.json").read_text())
    metadata["architecture"]["config"]["activation"] = "print(1)"
    (tmp_path / "model.json").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match=r"(?s)model.json: .*not one of torch.nn's"):
        load_detector(tmp_path)


def test_file_errors_name_the_cause(zoo, tmp_path):
    path = zoo("yolov8").model
    with open(path, "rb") as file:  # noqa: PTH123
        (tmp_path / "truncated.pt").write_bytes(file.read(100_000))
    with pytest.raises(UserError, match=r"truncated.pt: .*damaged"):
        load_detector(tmp_path / "truncated.pt")
    with pytest.raises(UserError, match=r"yolo11n.pt: no such file"):
        load_detector(tmp_path / "yolo11n.pt")
    with pytest.raises(UserError, match="is an Ultralytics model, not a weights file"):
        load_detector("torchvision:fcos_resnet50_fpn", weights=path)
    with pytest.raises(UserError, match="has its own weights"):
        load_detector(path, weights=path)
    with pytest.raises(UserError, match="has 3 classes, but 1 names"):
        load_detector(path, class_names=["a"])


def test_checkpoint_from_the_middle_of_training_loads(model, tmp_path):
    model.criterion = model.init_criterion()
    model.names = ["a", "b", "c"]  # a list, in early releases
    extras = {"best_fitness": np.float64(0.5), "optimizer": {"state": {0: torch.ones(1)}}}
    arguments = {"imgsz": 100, "box": 5, "data": PurePosixPath("data.yaml")}
    torch.save({"model": model, "train_args": arguments, **extras}, tmp_path / "last.pt")
    detector = load_detector(tmp_path / "last.pt")
    assert detector.classes == ("a", "b", "c") and detector.architecture.loss_gains.box == 5
    assert detector.preprocessing.resize.compute_output_size(400, 200) == (128, 64)


def test_replaced_activations_survive_loading_and_saving(model, tmp_path):
    model.model[1].act, model.model[9].cv1.act = torch.nn.LeakyReLU(0.2), torch.nn.Identity()
    assert_matches_ultralytics(path := save_yolo(model, tmp_path / "best.pt"))
    load_detector(path).save(tmp_path / "model")
    assert load_detector(tmp_path / "model").model.model[1].act.negative_slope == 0.2


def test_fused_checkpoint_loads(zoo, tmp_path):
    model = zoo("yolo26").build_reference().eval().fuse(verbose=False)
    assert_matches_ultralytics(save_yolo(model, tmp_path / "best.pt"))


def test_torchvision_backbone_is_not_downloaded(tmp_path, monkeypatch):
    backbone = [
        [-1, 1, "TorchVision", [48, "shufflenet_v2_x0_5", None, True, 3, True]],
        [0, 1, "Index", [48, -2]],
        [0, 1, "Index", [96, -1]],
    ]
    scales = {"n": [1, 1, 1024]}
    model = build_yolo(
        "yolov8", backbone=backbone, head=[[[1, 2], 1, "Detect", ["nc"]]], scales=scales
    )
    model.yaml["backbone"][0][3][2] = "DEFAULT"
    monkeypatch.delattr("torchvision.models._api.load_state_dict_from_url")
    assert_matches_ultralytics(save_yolo(model, tmp_path / "best.pt"))

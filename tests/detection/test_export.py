"""A model that is exported to its framework or to ONNX gives the same detections as in vda."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.helpers import reference_models
from tests.helpers.onnx_runtimes import compile_with_openvino, list_tensorrt_violations
from tests.helpers.support import ROOT, same_weights, tiny_detector, toy_config
from tests.helpers.zoo import CLASSES, assert_same_boxes, get_output_ids, make_noise_image
from vda.cli import main
from vda.data.images import read_image
from vda.detection.detectors import load_detector
from vda.detection.export import export
from vda.detection.train import train
from vda.errors import UserError


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    assert exit_info.value.code == 0


def read_toy_image(toy_data):
    return np.vstack([read_image(toy_data / f"fog/val/images/00000{n}.jpg") for n in (1, 9)])


def assert_onnx_matches_detector(onnx_path, detector, images, **tolerances):
    """Check the graph against TensorRT's rules, and run it in ONNX Runtime and OpenVINO."""
    assert list_tensorrt_violations(onnx.load(onnx_path)) == []
    session = onnxruntime.InferenceSession(onnx_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [*detector.classes]
    predictions = list(detector.predict(images))
    for image, expected in zip(images, predictions, strict=True):
        actual = session.run(["boxes", "labels", "scores"], {"image": image})
        assert_same_boxes(actual, expected, **tolerances)
    run_openvino = compile_with_openvino(onnx_path)
    for image, expected in zip(images, predictions, strict=True):
        assert_same_boxes(run_openvino(image), expected, **tolerances)


def train_one_step(zoo_model, toy_data, directory):
    """Adapt `zoo_model` for one mean-teacher step, and return the run `directory`."""
    teacher = {"ADAPT.MEAN_TEACHER": "{THRESHOLD: 0.3}", "ADAPT.BURN_IN": 0}
    sizes = {"INPUT.MIN_SIZE": 64, "INPUT.MAX_SIZE": 128, "INPUT.CROP": "[96, 128]"}
    budget = {"SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 2, "SOLVER.BASE_LR": 1e-5}
    train(toy_config(toy_data, directory, zoo_model.settings | teacher | sizes | budget))
    return directory


@pytest.mark.parametrize(
    "names",
    [
        ["torchvision-rcnn", "torchvision-fcos", "detr", "rt_detr", "d_fine", "deformable_detr"],
        ["rf_detr", "lw_detr", "deimv2", "deimv2-dinov3"],
        ["detectron2-fpn", "detectron2-c4", "detectron2-mask", "detectron2-retinanet"],
    ],
    ids=["torchvision and transformers", "RF-DETR, LW-DETR and DEIMv2", "detectron2"],
)
def test_adapted_model_runs_in_original_framework_without_vda(names, zoo, toy_data, tmp_path):
    image, arguments, predictions = make_noise_image(), [], []
    for name in names:
        zoo_model, directory = zoo(name), tmp_path / f"exported {name}"
        run_directory = train_one_step(zoo_model, toy_data, tmp_path / name)
        detector = load_detector(run_directory, "cpu", "float32")
        keeps_other_classes = zoo_model.framework == "transformers"
        assert detector.classes == (tuple(CLASSES) if keeps_other_classes else ("car", "person"))
        export(run_directory, zoo_model.framework, directory)
        [(boxes, labels, scores)] = detector.predict([image])
        arguments += [zoo_model.framework, directory]
        predictions.append((boxes, get_output_ids(detector, labels), scores))

        reloaded = load_detector(directory, "cpu")
        assert (reloaded.classes, reloaded.preprocessing) == (
            detector.classes,
            detector.preprocessing,
        )
        assert same_weights(reloaded.state_dict(), detector.state_dict())
    np.save(tmp_path / "image.npy", image)
    command = [
        sys.executable,
        ROOT / "tests/helpers/reference_models.py",
        tmp_path / "image.npy",
        *arguments,
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for actual, expected in zip(predictions, json.loads(result.stdout), strict=True):
        assert_same_boxes(actual, expected, min_match_fraction=0.9)


def test_timm_backbone_exports_to_torchvision(trained_run, toy_data, tmp_path):
    run_command("export", trained_run, "--format", "torchvision", "--output", tmp_path)
    image, detector = read_toy_image(toy_data), load_detector(trained_run, "cpu", "float32")
    [(boxes, labels, scores)] = detector.predict([image])
    assert_same_boxes((boxes, labels + 1, scores), reference_models.torchvision(tmp_path, image))


def test_onnx_rcnn_accepts_any_image_size(trained_run, toy_data, tmp_path):
    onnx_path, image = export(trained_run, "onnx", tmp_path), read_toy_image(toy_data)
    images = [image, image[:, 37:].repeat(2, 0).repeat(2, 1), image[:200].copy()]
    assert_onnx_matches_detector(onnx_path, load_detector(trained_run, "cpu", "float32"), images)


def test_onnx_detr_accepts_any_image_size(zoo, tmp_path):
    onnx_path = export(zoo("detr").model, "onnx", tmp_path / "detr.onnx")
    images = [make_noise_image(), make_noise_image(211, 83)]
    assert_onnx_matches_detector(
        onnx_path, zoo("detr").load(), images, box_tolerance=0.1, score_tolerance=1e-3
    )


@pytest.mark.parametrize("name", ["detectron2-fpn", "detectron2-retinanet", "d_fine"])
def test_onnx_with_fixed_size_matches_detector(zoo, name, tmp_path):
    zoo_model, onnx_path = zoo(name), tmp_path / "model.onnx"
    options = ["--format", "onnx", "--output", onnx_path, "--size", "160x96"]
    if zoo_model.weights:
        options += ["--weights", zoo_model.weights, "--class-names", ",".join(CLASSES)]
    run_command("export", zoo_model.model, *options)
    assert_onnx_matches_detector(onnx_path, zoo_model.load(), [make_noise_image(96, 160)])


def test_export_rejects_existing_output_and_wrong_format(zoo, tmp_path):
    model, directory = tmp_path / "model", tmp_path / "exported"
    tiny_detector().save(model)
    export(model, "torchvision", directory)
    (directory / "notes.txt").write_text("user notes")
    with pytest.raises(UserError, match="already exists"):
        export(model, "torchvision", directory)
    export(model, "torchvision", directory, overwrite=True)
    assert (directory / "notes.txt").read_text() == "user notes"
    with pytest.raises(UserError, match="a saved model"):
        export(zoo("detr").model, "transformers", model, overwrite=True)
    with pytest.raises(UserError, match="is a torchvision model"):
        export(model, "detectron2", tmp_path / "other")

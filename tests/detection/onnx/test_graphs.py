"""A graph with a batch dimension, and the verification that precedes writing any graph."""

import copy
import logging
import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch

from tests.helpers.onnx_runtimes import compile_with_openvino, list_tensorrt_violations
from tests.helpers.zoo import assert_same_boxes, initialize_unit_variance, make_noise_image
from vda.data.batches import PADDING_LABEL
from vda.data.resize import Resize
from vda.detection import onnx as onnx_export
from vda.detection.detectors import load_detector
from vda.detection.detectors.torchvision.architectures import BackboneOptions, CompactArchitecture
from vda.detection.detectors.torchvision.loading import create_detector
from vda.detection.export import export
from vda.detection.onnx import InputShape, build_graph, read_check_images
from vda.detection.predictor import Prediction
from vda.detection.predictors import load_predictor
from vda.errors import UserError

SIZE = 201, 150


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A small FCOS with random weights, which resizes as a compact model does."""
    torch.manual_seed(0)
    backbone = BackboneOptions(name="test_resnet", pretrained=False)
    detector = create_detector(
        CompactArchitecture(backbone=backbone, fcos_convs=1), ("car", "person")
    )
    detector.precision = "float32"
    resize = Resize(min_size=96, max_size=128, rule="fit")
    detector.preprocessing = detector.preprocessing.model_copy(update={"resize": resize})
    initialize_unit_variance(detector, lambda model: list(model.predict([make_noise_image()])))
    detector.save(directory := tmp_path_factory.mktemp("fcos") / "model")
    return directory


@pytest.fixture(scope="module")
def graph(model_directory):
    return build_graph(
        load_detector(model_directory, "cpu", "float32"), InputShape(SIZE, "dynamic")
    )


@pytest.fixture
def export_graph(model_directory, tmp_path, monkeypatch):
    """Return a function that runs `export` on a given graph instead of tracing one."""

    def run_export(graph, model=model_directory, **options):
        monkeypatch.setattr(onnx_export, "build_graph", lambda *_: graph)
        return export(
            model, "onnx", tmp_path / "a.onnx", size=SIZE, batch_size="dynamic", **options
        )

    return run_export


def alter_output(graph, name, operator, operand):
    """Return a copy of `graph` whose output `name` passes through the binary `operator`."""
    graph = copy.deepcopy(graph)
    for node in graph.graph.node:
        for names in node.input, node.output:
            names[:] = ["unaltered" if value == name else value for value in names]
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), "operand"))
    graph.graph.node.append(onnx.helper.make_node(operator, ["unaltered", "operand"], [name]))
    return graph


def test_batches_of_any_length_match_the_detector(graph, export_graph, model_directory):
    path, image = export_graph(graph), make_noise_image()
    images = [image, image[::-1].copy(), 255 - image]
    expected = list(load_detector(model_directory, "cpu", "float32").predict(images))
    for prediction, reference in zip(load_predictor(path).predict(images), expected, strict=True):
        assert_same_boxes(prediction, reference)
    assert list_tensorrt_violations(graph) == []
    assert b"network.py" not in path.read_bytes()  # a stack trace would name the user's directories
    outputs = compile_with_openvino(path)(np.stack(images))
    for prediction, reference in zip(map(Prediction, *outputs), expected, strict=True):
        assert_same_boxes(prediction.select(prediction.labels != PADDING_LABEL), reference)


def test_predictor_fills_a_fixed_batch(graph, export_graph, tmp_path):
    fixed_graph = copy.deepcopy(graph)
    fixed_graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(fixed_graph, tmp_path / "fixed.onnx")
    images = [np.roll(make_noise_image(), 30 * index, 1) for index in range(3)]
    predictors = load_predictor(tmp_path / "fixed.onnx"), load_predictor(export_graph(graph))
    for actual, expected in zip(*(model.predict(images) for model in predictors), strict=True):
        assert_same_boxes(actual, expected)


@pytest.mark.parametrize(
    ("alteration", "cause"),
    [
        (("boxes", "Add", np.float32(3)), "the model's detections are missing"),
        (("boxes", "Mul", np.float32("nan")), "the model's detections are missing"),
        (("labels", "Sub", np.int64(1)), "the model's detections are missing"),
        (("scores", "Add", np.float32(0.05)), "the model's detections are missing"),
        (("boxes", "Gather", np.int64([0, 0, 0])), "the model's detections are missing"),
        (("boxes", "Gather", np.int64([9])), "failed on an input of shape"),
    ],
    ids=["shifted boxes", "NaN", "labels", "scores", "boxes of another image", "runtime error"],
)
def test_wrong_graph_is_not_written(graph, export_graph, tmp_path, alteration, cause):
    with pytest.raises(UserError, match=rf"a\.onnx: not written.*sample photographs.*{cause}"):
        export_graph(alter_output(graph, *alteration))
    assert list(tmp_path.iterdir()) == []


def test_verification_without_detections_is_reported(
    graph, export_graph, model_directory, toy_data, tmp_path, caplog
):
    detector = load_detector(model_directory)
    detector.head.classifier.bias.data.fill_(-100)
    detector.save(model := tmp_path / "blind")
    empty_graph = alter_output(graph, "labels", "Min", np.int64(PADDING_LABEL))
    with pytest.raises(UserError, match="the graph's detections are missing from the model's"):
        export_graph(graph, model)
    with pytest.raises(UserError, match=r"not written.*detects nothing in .*video\.mp4"):
        export_graph(empty_graph, model, check_images=toy_data / "clear/val/video.mp4")
    with caplog.at_level(logging.WARNING):
        assert export_graph(empty_graph, model).exists()
    assert "cannot be verified. Give --check-images" in caplog.text


def test_check_images_default_to_the_review_set(model_directory, tmp_path):
    assert len(read_check_images("", model_directory).images) == 3
    shutil.copytree(model_directory, tmp_path / "model")
    (directory := tmp_path / "review/images").mkdir(parents=True)
    for index in range(7):
        cv2.imwrite(str(directory / f"{index}.png"), np.full((8, 8, 3), index, np.uint8))
    for input, model, expected in (
        ("", tmp_path, [0, 2, 4]),
        ("", tmp_path / "model", [0, 2, 4]),
        (directory / "5.png", tmp_path, [5]),
    ):
        assert [image.max() for image in read_check_images(input, model).images] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "onnx", "--batch-size", "0"], "--batch-size 0: expected a number"),
        (["--format", "onnx", "--check-images", "missing.jpg"], "missing.jpg"),
        (["--format", "torchvision", "--batch-size", "2"], "--batch-size is for ONNX alone"),
        (["--format", "torchvision", "--check-images", "."], "--check-images is for ONNX alone"),
    ],
)
def test_invalid_option_is_rejected(run_cli, model_directory, tmp_path, options, message):
    assert message in run_cli("export", model_directory, "--output", tmp_path / "a", *options)[0]

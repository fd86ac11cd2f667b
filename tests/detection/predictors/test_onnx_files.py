"""Loading and running ONNX files, on minimal graphs with known outputs."""

import json

import numpy as np
import onnx
import pytest

from tests.helpers.support import toy_config
from vda.data.formats import read_labelled
from vda.detection.export import export
from vda.detection.predictors import load_predictor
from vda.detection.select import select
from vda.detection.train import evaluate_only, train
from vda.errors import UserError

# Four candidates on a 64x64 input: centre, size, and the scores of three classes. The first two
# have an IoU of 0.6.
RAW_OUTPUT = np.zeros((1, 7, 21), np.float32)
RAW_OUTPUT[0, :, :4] = np.transpose(
    [
        [20, 32, 16, 8, 0.9, 0.1, 0],
        [24, 32, 16, 8, 0.8, 0.0, 0],
        [20, 32, 16, 8, 0.0, 0.7, 0],
        [62, 20, 12, 16, 0.0, 0.0, 0.6],
    ]
)
YOLO_METADATA = {
    "task": "detect",
    "names": "{0: 'car', 1: 'person', 2: 'bus'}",
    "version": "8.4.277",
}
IMAGE = np.zeros((64, 128, 3), np.uint8)


def write_graph(path, inputs, outputs, metadata):
    """Write a graph with constant `outputs`. Both `inputs` and `outputs` are arrays by name."""

    def describe_values(arrays):
        return [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ]

    nodes = [
        onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))
        for name, array in outputs.items()
    ]
    graph = onnx.helper.make_graph(nodes, "test", describe_values(inputs), describe_values(outputs))
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_yolo(directory, output=RAW_OUTPUT, channel_count=3, **metadata):
    """Write a YOLO's graph. A `metadata` value of None removes its key."""
    inputs = {"images": np.zeros((1, channel_count, 64, 64), output.dtype)}
    metadata = {key: value for key, value in (YOLO_METADATA | metadata).items() if value}
    return write_graph(directory / "yolo.onnx", inputs, {"output0": output}, metadata)


def write_vda_graph(directory, **metadata):
    """Write a graph with the interface of a `--size 64x64` export of release 0.1."""
    outputs = {
        "boxes": np.float32([[8, 24, 16, 40]]),
        "labels": np.int64([1]),
        "scores": np.float32([0.9]),
    }
    inputs = {"image": np.zeros((64, 64, 3), np.uint8)}
    return write_graph(directory / "vda.onnx", inputs, outputs, metadata)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_raw_output_is_suppressed_per_class_and_mapped_to_the_image(tmp_path, dtype):
    predictor = load_predictor(write_yolo(tmp_path, RAW_OUTPUT.astype(dtype)))
    [(boxes, labels, scores)] = predictor.predict([IMAGE])
    assert boxes.tolist() == [[24, 24, 56, 40], [24, 24, 56, 40], [112, 0, 128, 24]]
    assert labels.tolist() == [0, 1, 2]
    np.testing.assert_allclose(scores, [0.9, 0.7, 0.6], atol=1e-3)


def test_export_of_earlier_release_uses_its_nms_threshold(tmp_path):
    [prediction] = load_predictor(write_yolo(tmp_path, version="8.3.40")).predict([IMAGE])
    assert prediction.labels.tolist() == [0, 0, 1, 2]


def test_image_without_detections_gives_empty_prediction(tmp_path):
    [prediction] = load_predictor(write_yolo(tmp_path, 0 * RAW_OUTPUT)).predict([IMAGE])
    assert [field.shape for field in prediction] == [(0, 4), (0,), (0,)]


def test_class_names_replace_metadata_and_equal_names_form_one_class(tmp_path):
    path = write_yolo(tmp_path, task=None, names=None, version=None)
    predictor = load_predictor(path, class_names=["car", "N/A", "Car"])
    assert predictor.classes == ("car",)
    assert next(predictor.predict([IMAGE])).labels.tolist() == [0, 0]


def test_vda_graph_of_fixed_size_accepts_other_sizes(tmp_path):
    path = write_vda_graph(tmp_path, classes='["car", "person"]', score_threshold="0.4")
    predictor = load_predictor(path)
    assert (predictor.classes, predictor.score_threshold) == (("car", "person"), 0.4)
    same_size, larger = predictor.predict([IMAGE[:, :64], IMAGE])
    assert same_size.boxes.tolist() == [[8, 24, 16, 40]]
    assert larger.boxes.tolist() == [[16, 16, 32, 48]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "obb"}, "has the task 'obb'"),
        ({"head": "RTDETRDecoder"}, "RT-DETR"),
        ({"description": "Ultralytics rtdetr-l model"}, "RT-DETR"),
        ({"names": None}, "Give --class-names"),
        ({"names": "open('file')"}, "metadata 'names' is invalid"),
        ({"names": "{0: 'car'}"}, r"shape \(7, 21\) per image"),
        ({"channel_count": 1}, "1 channels"),
        ({"output": RAW_OUTPUT[0]}, "expected 3 output axes"),
        ({"output": RAW_OUTPUT[0], "task": None}, "not a detector that vda or Ultralytics"),
        ({"output": RAW_OUTPUT[:, :6].mT.copy(), "task": None}, r"to output0 .* \[1, 21, 6\]"),
    ],
)
def test_unsupported_graph_is_rejected(tmp_path, options, message):
    with pytest.raises(UserError, match=f"yolo.onnx: .*{message}"):
        list(load_predictor(write_yolo(tmp_path, **options)).predict([IMAGE]))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "Give --class-names"),
        ({"classes": "car"}, "metadata 'classes' is invalid"),
        ({"classes": '["car"]'}, "the label 1, but has only 1 class names"),
    ],
)
def test_vda_graph_with_wrong_metadata_is_rejected(tmp_path, metadata, message):
    with pytest.raises(UserError, match=f"vda.onnx: .*{message}"):
        list(load_predictor(write_vda_graph(tmp_path, **metadata)).predict([IMAGE]))


def test_unreadable_file_and_inapplicable_options_are_rejected(tmp_path):
    path = write_yolo(tmp_path)
    with pytest.raises(UserError, match="omit --weights"):
        load_predictor(path, weights="weights.pth")
    with pytest.raises(UserError, match="has 3 classes, but 1 names"):
        load_predictor(path, class_names=["car"])
    with pytest.raises(UserError, match=r"missing\.onnx: cannot read: No such file"):
        load_predictor(tmp_path / "missing.onnx")
    for content in path.read_bytes()[:200], b"<html>", b"":
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"yolo\.onnx: cannot load as an ONNX model"):
            load_predictor(path)


def test_detect_tracks_the_selected_classes(run_cli, toy_data, tmp_path):
    video, output = toy_data / "clear/val/video.mp4", tmp_path / "output"
    options = ["--output", output, "--classes", "person", "--frames", "1:10", "--track"]
    assert run_cli("detect", write_yolo(tmp_path), video, *options)[0] == 0
    detections = np.loadtxt(output / "detections.txt", delimiter=",")
    assert detections[:, 0].tolist() == list(range(1, 11))
    assert set(detections[:, 6].round(2)) == {0.7}
    assert len(set(np.loadtxt(output / "tracks.txt", delimiter=",")[:, 1])) == 1


def test_select_writes_review_set_of_the_selected_classes(toy_data, tmp_path):
    images, output = toy_data / "clear/val/images", tmp_path / "review"
    paths = select(write_yolo(tmp_path), images, output, count=3, classes=["Person"])
    content = json.loads((output / "labels.json").read_text())
    assert len(set(paths)) == len(content["images"]) == 3
    assert [category["name"] for category in content["categories"]] == ["person"]


def test_outside_labeller_is_matched_by_class_name(toy_data, tmp_path):
    path = write_yolo(
        tmp_path, RAW_OUTPUT[:, [0, 1, 2, 3, 6, 5, 4]], names="{0: 'bus', 1: 'car', 2: 'person'}"
    )
    options = {"LABELLER": None, "OUTSIDE_LABELLER": str(path), "SCALES": [1], "ROUNDS": 1}
    settings = {"ADAPT.SELF_TRAINING": json.dumps(options), "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1}
    assert train(toy_config(toy_data, tmp_path / "run", settings))["uses_outside_labeller"]
    [labels_path] = (tmp_path / "run").rglob("step*.json")
    labels = read_labelled(labels_path)
    # The teacher detects nothing, which halves the scores.
    assert labels.classes[labels.labels[labels.scores.argmax()]] == "person"
    assert labels.scores.max() == pytest.approx(0.45, abs=1e-3)


def test_commands_that_need_a_detector_name_the_alternatives(toy_data, tmp_path):
    path, message = write_yolo(tmp_path), r"yolo\.onnx: is an ONNX file.*--compact.*--teacher"
    settings = {"MODEL.WEIGHTS": path, "DATASETS.TEST": toy_data / "fog/val/labels.json"}
    for function in train, evaluate_only:
        with pytest.raises(UserError, match=message):
            function(toy_config(toy_data, tmp_path / "run", settings))
    with pytest.raises(UserError, match=message):
        export(path, "onnx", tmp_path / "copy.onnx")

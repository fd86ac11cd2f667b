"""Ultralytics' ONNX exports give the same detections in vda as in Ultralytics."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.helpers.support import ROOT
from tests.helpers.yolo_exports import EXPORTS, make_test_images
from tests.helpers.zoo import CLASSES, assert_same_boxes, make_noise_image
from vda.detection.predictors import load_predictor


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("needs ultralytics")
    directory = tmp_path_factory.mktemp("yolo exports")
    command = [sys.executable, "-m", "tests.helpers.yolo_exports", directory]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return directory


def test_detections_equal_those_of_ultralytics(export_directory):
    """One test, so that parallel workers do not each run the exports."""
    for name in EXPORTS:
        predictor = load_predictor(export_directory / f"{name}.onnx", "cpu")
        assert predictor.classes == tuple(CLASSES)
        expected = json.loads((export_directory / f"{name}.json").read_text())
        for prediction, result in zip(predictor.predict(make_test_images()), expected, strict=True):
            assert_same_boxes(prediction, result, min_match_fraction=1)

    narrow_image = make_noise_image(
        20, 400
    )  # its padded size has fewer anchors than the graph's TopK
    predictor = load_predictor(export_directory / "end-to-end-dynamic.onnx", "cpu")
    assert len(next(predictor.predict([narrow_image])).boxes) > 0

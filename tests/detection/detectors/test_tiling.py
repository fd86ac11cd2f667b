"""Tiled inference, against a plain loop over crops and in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.helpers.onnx_runtimes import compile_with_openvino, list_tensorrt_violations
from tests.helpers.zoo import assert_same_boxes, make_noise_image
from vda.data.resize import Resize
from vda.detection.detectors import load_detector
from vda.detection.export import export
from vda.detection.predictor import Prediction


def update_preprocessing(detector, **fields):
    detector.preprocessing = detector.preprocessing.model_copy(update=fields)
    return detector


@pytest.mark.parametrize("name", ["detr", "detectron2-fpn"])
def test_tiled_prediction_equals_crops_that_each_own_a_quadrant(zoo, name):
    detector = zoo(name).load()
    update_preprocessing(
        detector, resize=Resize(min_size=0, rule=detector.preprocessing.resize.rule)
    )
    image, expected = make_noise_image(160, 256), []
    for top in 0, 64:
        for left in 0, 96:
            [tile] = detector.predict([image[top : top + 96, left : left + 160]])
            tile = tile._replace(boxes=tile.boxes + np.array([left, top, left, top]))
            is_far = (tile.boxes[:, :2] + tile.boxes[:, 2:]) / 2 >= (128, 80)
            expected.append(tile.select((is_far == (left > 0, top > 0)).all(1)))
    update_preprocessing(detector, tiled=True)
    for actual in detector.predict([image, image]):
        assert_same_boxes(actual, Prediction.concatenate(expected))


def test_tiling_and_score_threshold_are_saved_and_exported_to_onnx(zoo, tmp_path, caplog):
    detector = update_preprocessing(zoo("detr").load(), tiled=True)
    detector.score_threshold = 0.7
    detector.save(tmp_path / "model")
    assert load_detector(tmp_path / "model").preprocessing.tiled
    session = onnxruntime.InferenceSession(export(tmp_path / "model", "onnx", tmp_path / "a.onnx"))
    assert session.get_modelmeta().custom_metadata_map["score_threshold"] == "0.7"
    for image in make_noise_image(), make_noise_image(210, 160):
        [expected] = detector.predict([image])
        assert_same_boxes(session.run(None, {"image": image}), expected, 0.5, 0.005)
    export(tmp_path / "model", "transformers", tmp_path / "exported")
    assert "runs on tiles" in caplog.text
    assert list_tensorrt_violations(onnx.load(tmp_path / "a.onnx")) == []
    assert_same_boxes(compile_with_openvino(tmp_path / "a.onnx")(image), expected, 0.5, 0.005)

"""An adapted YOLO gives the same boxes in Ultralytics and in ONNX Runtime, without vda."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.detection.test_export import assert_onnx_matches_detector, train_one_step
from tests.helpers.support import ROOT
from tests.helpers.zoo import CLASSES, YOLO_NAMES, assert_same_boxes, make_noise_image
from vda.detection.detectors import load_detector
from vda.detection.export import export
from vda.errors import UserError
from vda.video.contrast import ContrastNormalization
from vda.video.input_adaptation import InputAdaptation

ADAPTATION = InputAdaptation(
    scale=1.3, contrast=ContrastNormalization(1.2, (-20, -30, -25)).invert(), norm_momentum=0.5
)


def save_adapted_model(zoo_model, directory):
    """Save `zoo_model` with `ADAPTATION` and a new class in `directory`, and return it."""
    detector = ADAPTATION.apply(zoo_model.load(), [make_noise_image()])
    detector.set_classes(["tram"], keep_others=True)
    detector.set_active_classes()
    new_rows, old_rows = (detector.get_class_rows([name]) for name in ("tram", "person"))
    for rows, similar_rows in zip(new_rows, old_rows, strict=True):  # so that it wins some anchors
        rows.copy_(similar_rows + 0.01)
    detector.save(directory)
    return detector


def test_adapted_models_run_in_ultralytics_without_vda(zoo, toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    image, arguments, predictions = make_noise_image(), [], []
    directories = [train_one_step(zoo("yolo26"), toy_data, tmp_path / "run")]
    for name in YOLO_NAMES:
        save_adapted_model(zoo(name), tmp_path / name)
        directories.append(tmp_path / name)
    for directory in directories:
        path = export(directory, "ultralytics", directory.with_suffix(".pt"))
        detector, reloaded = (load_detector(model, "cpu", "float32") for model in (directory, path))
        assert reloaded.classes == detector.classes
        predictions += detector.predict([image])
        assert_same_boxes(next(reloaded.predict([image])), predictions[-1])
        arguments += ["ultralytics", path]
    assert detector.classes == (*CLASSES, "tram") and len(CLASSES) in predictions[-1].labels

    np.save(tmp_path / "image.npy", image)
    script = ROOT / "tests/helpers/reference_models.py"
    command = [sys.executable, script, tmp_path / "image.npy", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    results = json.loads(result.stdout.splitlines()[-1])
    for actual, expected in zip(predictions, results, strict=True):
        assert_same_boxes(actual, expected, min_match_fraction=0.98)


def test_inverted_polarity_undoes_an_inverted_image(zoo):
    detector, image = zoo("yolov8").load(), make_noise_image(128, 160)
    inverted = InputAdaptation(contrast=ContrastNormalization().invert()).apply(detector, [])
    assert_same_boxes(next(inverted.predict([255 - image])), next(detector.predict([image])))


def test_onnx_export_accepts_any_image_size(zoo, tmp_path):
    detector = save_adapted_model(zoo("yolov8"), tmp_path / "model")
    # Sizes that need padding but no resizing, which would round differently.
    images = [make_noise_image(150, 224), make_noise_image(224, 83)]
    assert_onnx_matches_detector(export(tmp_path / "model", "onnx", tmp_path), detector, images)


def test_export_reports_what_a_checkpoint_cannot_store(zoo, tmp_path, caplog):
    detector = InputAdaptation(tiled=True).apply(zoo("yolov8").load(), [])
    detector.score_threshold = 0.4
    assert len(next(detector.predict([make_noise_image()])).boxes)
    detector.save(tmp_path / "model")
    assert export(tmp_path / "model", "ultralytics", tmp_path) == tmp_path / "model.pt"
    assert "conf=0.40" in caplog.text and "runs on tiles" in caplog.text


def test_export_rejects_unusable_outputs(zoo, tmp_path):
    path = zoo("yolov8").model
    with pytest.raises(UserError, match=r"ends in \.pt"):
        export(path, "ultralytics", tmp_path / "exported")
    with pytest.raises(UserError, match="is an input"):
        export(path, "ultralytics", path, overwrite=True)
    with pytest.raises(UserError, match="Export it as ultralytics or onnx"):
        export(path, "torchvision", tmp_path / "exported")

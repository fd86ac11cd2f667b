"""A model's files determine its classes and preprocessing, and loading errors name the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.support import random_batch
from tests.helpers.zoo import make_noise_image
from vda.detection.detectors import load_detector
from vda.detection.detectors.outputs import ClassOutputs, make_output_names
from vda.detection.detectors.transformers.operators import CpuGridSample
from vda.detection.detectors.weights import read_checkpoint
from vda.errors import UserError


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def predict_test_image(detector):
    return next(detector.predict([make_noise_image()]))


@pytest.fixture
def detr_directory(zoo, tmp_path):
    return Path(shutil.copytree(zoo("detr").model, tmp_path / "detr"))


def test_outputs_with_same_name_form_one_class():
    outputs = ClassOutputs(make_output_names(["N/A", "car", "bus", "Car", "n/a"]))
    probabilities = torch.tensor([[[0.1, 0.2, 0.15, 0.5, 0.05]]])
    assert outputs.classes == ("car", "bus")
    logits = probabilities.log()
    assert outputs.select_softmax_logits(logits).exp()[0, 0].tolist() == pytest.approx(
        [0.15, 0.7, 0.15]
    )
    assert outputs.select_class_outputs(logits).exp()[0, 0].tolist() == pytest.approx([0.5, 0.15])
    deltas = torch.arange(5.0).view(1, 1, 5, 1).expand(-1, -1, -1, 4)
    assert outputs.select_deltas(deltas, logits)[0, 0].tolist() == [[3] * 4, [2] * 4]


def test_repeated_class_name_is_preserved_by_training_saving_and_export(detr_directory, tmp_path):
    update_json(detr_directory / "config.json", id2label={0: "car", 1: "bus", 2: "car"})
    detector = load_detector(detr_directory, "cpu", "float32")
    assert detector.classes == ("car", "bus")
    detector.set_classes(["tram", "car"])
    assert detector.outputs.names == ("tram", "car", "car", None)

    images, targets = random_batch()
    sum(detector.losses(detector.train().encode(images), targets).values()).backward()
    gradient = detector.model.class_labels_classifier.bias.grad
    assert gradient.isfinite().all() and gradient.ne(0).all()

    detector.save(tmp_path / "saved")
    detector.export(tmp_path / "exported", tmp_path / "exported")
    for name in "saved", "exported":
        restored = load_detector(tmp_path / name, "cpu", "float32")
        assert restored.outputs.names == detector.outputs.names
        np.testing.assert_allclose(
            predict_test_image(restored).scores, predict_test_image(detector).scores, atol=1e-5
        )


def test_version_1_model_keeps_numbered_class_names(detr_directory, tmp_path):
    update_json(detr_directory / "config.json", id2label={0: "car", 1: "car", 2: "bus"})
    load_detector(detr_directory, "cpu").save(tmp_path / "saved")
    update_json(tmp_path / "saved/model.json", classes=["car", "car (1)", "bus"])
    assert load_detector(tmp_path / "saved", "cpu").classes == ("car", "car (1)", "bus")


def test_missing_processor_falls_back_to_default_or_parent_directory(detr_directory, caplog):
    (detr_directory / "preprocessor_config.json").rename(
        detr_directory.parent / "preprocessor_config.json"
    )
    resize = load_detector(detr_directory, "cpu").preprocessing.resize
    assert (resize.min_size, resize.max_size) == (800, 1333)
    assert "has no preprocessor_config.json" in caplog.text
    checkpoint = detr_directory.rename(detr_directory.with_name("checkpoint-500"))
    assert load_detector(checkpoint, "cpu").preprocessing.resize.min_size == 96


def test_loading_errors_name_cause(detr_directory):
    update_json(detr_directory / "config.json", id2label={0: "car"}, label2id={"car": 0})
    with pytest.raises(UserError, match=r"bias has shape \[4\] in its weights, but \[2\]"):
        load_detector(detr_directory)
    weights = detr_directory / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    for load in (lambda: load_detector(detr_directory)), lambda: read_checkpoint(weights):
        with pytest.raises(UserError, match=r"model\.safetensors: is a Git LFS pointer"):
            load()


def test_class_names_are_read_from_checkpoint(zoo, tmp_path):
    zoo_model = zoo("torchvision-rcnn")
    checkpoint = {"model": torch.load(zoo_model.weights), "classes": ["Background", "a", "b", "a"]}
    torch.save(checkpoint, tmp_path / "named.pth")
    detector = load_detector(zoo_model.model, "cpu", weights=tmp_path / "named.pth")
    assert detector.outputs.names == (None, "a", "b", "a") and detector.classes == ("a", "b")
    detector.export(tmp_path / "exported", tmp_path / "exported")
    renamed = load_detector(tmp_path / "exported", "cpu", class_names=["x", "y", "y"])
    assert renamed.classes == ("x", "y") and set(predict_test_image(renamed).labels) == {0, 1}


def test_cpu_grid_sample_preserves_values_and_gradients():
    values = torch.tensor([[[[1.0, 3.0]]]], dtype=torch.float16, requires_grad=True)
    with CpuGridSample():  # without it, the different dtypes of values and grid are an error
        centre = torch.nn.functional.grid_sample(
            values, torch.zeros(1, 1, 1, 2), align_corners=False
        )
    centre.sum().backward()
    assert centre.item() == 2 and values.grad.flatten().tolist() == [0.5, 0.5]

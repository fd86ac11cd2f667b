"""Backbones, class changes and saving, on one framework. test_contract.py covers all of them."""

import json

import numpy as np
import pytest
import torch

from tests.helpers.support import assert_close_in_norm, random_batch, same_weights, tiny_detector
from vda.data.batches import IGNORE_LABEL, PADDING_LABEL, Targets
from vda.data.images import read_image
from vda.detection.config import TrainConfig
from vda.detection.detectors import load_detector
from vda.detection.detectors.torchvision.loading import create_detector
from vda.errors import UserError


@pytest.mark.parametrize(
    "backbone",
    [
        "test_efficientnet",
        "test_convnext",
        "test_nfnet",
        "test_vit",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_timm_backbone_trains_with_early_stages_frozen(backbone):
    settings = "MODEL.BACKBONE.NAME", backbone, "MODEL.FPN.OUT_CHANNELS", 16
    architecture = TrainConfig.load("configs/base/r50_fpn.yaml", settings).model
    detector = create_detector(architecture, ["a", "b"], download=False)
    detector.freeze_stages(2)
    images, targets = random_batch()
    features = detector.encode(images)
    sum(detector.losses(features, targets).values()).backward()
    assert [level.shape[3] for level in features.maps] == [32, 16, 8, 4, 2]  # strides 4 to 64
    parameters = list(detector.model.backbone.body.parameters())
    assert parameters[0].requires_grad == (backbone == "test_vit")  # a ViT starts at stride 16
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in parameters)


def test_ignore_regions_are_not_sampled():
    detector = tiny_detector("MODEL.RPN.BATCH_SIZE_PER_IMAGE", 10**5)
    images, _ = random_batch()
    left_half = torch.tensor([0.0, 0, 64, 96]).expand(2, 1, 4)
    features = detector.encode(images)

    def count_samples_in_region(label):
        targets = Targets(left_half, torch.full((2, 1), label), torch.ones(2, 1))
        samples = detector.label_and_sample(features, targets)
        assert not any(sample.positive.any() for sample in samples)
        counts = []
        for sample in samples:  # anchors, then proposals
            is_inside = (sample.boxes[..., :2] >= 0) & (sample.boxes[..., 2:] <= left_half[..., 2:])
            counts.append(int((is_inside.all(2) & sample.valid_mask).sum()))
        return counts

    assert min(count_samples_in_region(PADDING_LABEL)) > 0
    assert count_samples_in_region(IGNORE_LABEL) == [0, 0]


def test_set_classes_preserves_weights_by_class_name():
    detector = tiny_detector().eval()
    images, targets = random_batch()
    features = detector.encode(images)
    before = detector.score_boxes(features, targets.boxes)
    detector.set_classes(["dog", "PERSON", "car"])
    logits, deltas = detector.score_boxes(features, targets.boxes)
    torch.testing.assert_close((logits[:, :, [0, 3, 2]], deltas[:, :, [2, 1]]), before)


def test_predictions_are_in_original_pixels_and_independent_of_batch(trained_run, toy_data):
    detector = load_detector(trained_run, "cpu", "float32")
    image = read_image(toy_data / "clear/val/images/000001.jpg")
    upscaled_image = image.repeat(2, 0).repeat(2, 1)
    [unbatched] = detector.predict([image])
    _, batched, upscaled, _ = detector.predict([image[:50], image, upscaled_image, image[:1, :1]])
    assert unbatched.scores[0] > 0.5 and (np.diff(unbatched.scores) <= 0).all()
    np.testing.assert_allclose(batched.boxes[:3], unbatched.boxes[:3], atol=0.01)
    np.testing.assert_allclose(upscaled.boxes[:3], 2 * unbatched.boxes[:3], atol=0.02)


def test_bfloat16_outputs_and_gradients_are_close_to_float32(trained_run):
    detector = load_detector(trained_run, "cpu")
    images, targets = random_batch()
    samples = detector.label_and_sample(detector.encode(images), targets)
    results = []
    for use_bfloat16 in False, True:
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            outputs = detector.compute_stage_outputs(detector.encode(images), samples)
        loss = sum(output.square().mean() for output in outputs)
        gradients = torch.autograd.grad(loss, list(detector.parameters()))
        results.append((*outputs, torch.cat([gradient.flatten() for gradient in gradients])))
    for expected, actual in zip(*results, strict=True):
        assert actual.dtype == torch.float32 and not torch.equal(actual, expected)
        assert_close_in_norm(actual, expected, 0.1)


def test_save_replaces_weights_but_rejects_different_model(tmp_path):
    first, second = tiny_detector(), tiny_detector()
    first.save(tmp_path / "model")
    second.save(tmp_path / "model")
    with pytest.raises(UserError, match="already holds something other"):
        tiny_detector(classes=["dog"]).save(tmp_path / "model")
    assert same_weights(load_detector(tmp_path / "model", "cpu").state_dict(), second.state_dict())
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "model",
        "model.json",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("model.safetensors", lambda content: content[:1000], "model.safetensors: cannot read"),
        ("model.json", lambda content: content[:50], "model.json: cannot read"),
        ("model.json", lambda content: json.dumps({"format_version": 99}).encode(), "format 99"),
        ("model.json", lambda content: content.replace(b'"car",', b""), "does not fit"),
    ],
)
def test_corrupt_saved_model_error_names_cause(tmp_path, file_name, corrupt, message):
    tiny_detector().save(tmp_path / "model")
    path = tmp_path / "model" / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        load_detector(tmp_path / "model")


def test_unknown_model_names_are_rejected(tmp_path):
    with pytest.raises(UserError, match="choose one of fasterrcnn"):
        load_detector("torchvision:yolo")
    with pytest.raises(UserError, match="not a model"):
        load_detector(tmp_path)
    with pytest.raises(UserError, match="timm has no model 'resnet19'"):
        tiny_detector("MODEL.BACKBONE.NAME", "resnet19")

"""Settings and checkpoints that occur in real models, but not in tests/helpers/zoo.py."""

import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.detection.detectors.helpers import make_transformers_labels, set_training_mode
from tests.helpers.support import random_batch, same_weights
from tests.helpers.zoo import create_detectron2_model, create_transformers_model
from vda.detection.detectors import load_detector, open_detector
from vda.errors import UserError

FPN_CONFIG = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"


def test_untied_classifiers_are_preserved_by_saving(tmp_path):
    """A new Deformable DETR ties the layers' classifiers, but box refinement unties them."""
    overrides = {"with_box_refine": True}
    zoo_model = create_transformers_model("deformable_detr", "DeformableDetr", overrides, tmp_path)
    weights = {
        key: value.clone() for key, value in zoo_model.build_reference().state_dict().items()
    }
    for key in "class_embed.0.weight", "class_embed.0.bias":
        weights[key] += 1
    save_file(weights, tmp_path / "model.safetensors")
    zoo_model.load().save(tmp_path / "saved")
    assert same_weights(
        load_detector(tmp_path / "saved", "cpu").get_framework_state_dict(), weights
    )


def test_two_stage_deformable_detr_keeps_proposals_after_first_class_is_removed(tmp_path):
    overrides = {"with_box_refine": True, "two_stage": True, "two_stage_num_proposals": 40}
    detector = create_transformers_model(
        "deformable_detr", "DeformableDetr", overrides, tmp_path
    ).load()
    images, _ = random_batch()
    before = detector.encode(images)
    detector.set_classes(["car", "tram"])
    after = detector.encode(images)
    torch.testing.assert_close(after.boxes, before.boxes)
    torch.testing.assert_close(after.logits[..., 0], before.logits[..., 2], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"auxiliary_loss": False},
        {"matcher_alpha": 0.9, "matcher_gamma": 0.5},
        {"use_focal_loss": False},
    ],
    ids=str,
)
def test_rt_detr_loss_follows_config(overrides, tmp_path):
    overrides = overrides | {"num_denoising": 0, "matcher_class_cost": 20.0}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        zoo_model = create_transformers_model("rt_detr", "RTDetr", overrides, tmp_path)
        images, targets = random_batch()
    detector = zoo_model.load().train()
    features = detector.encode(images)
    reference = set_training_mode(zoo_model.build_reference())
    labels = make_transformers_labels(targets, features)
    expected = reference(detector.normalize_images(images), labels=labels).loss
    actual = sum(detector.losses(features, targets).values())
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-4)


def write_derived_config(zoo_model, directory, text):
    """Write a config that overrides `zoo_model`'s with the YAML `text`, and return its path."""
    (directory / "custom.yaml").write_text(f"_BASE_: {zoo_model.model}\n{text}")
    return directory / "custom.yaml"


def test_negative_detections_per_image_disables_limit(zoo, tmp_path):
    images, _ = random_batch()
    counts = []
    for limit in -1, 10**6:
        config = write_derived_config(
            zoo("detectron2-fpn"), tmp_path, f"TEST: {{DETECTIONS_PER_IMAGE: {limit}}}"
        )
        detector = load_detector(config, "cpu")
        counts.append((detector.detect(detector.encode(images)).labels >= 0).sum())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "MODEL: {ROI_HEADS: {IOU_THRESHOLDS: [0.1, 0.5], IOU_LABELS: [-1, 0, 1]}}",
            r"ROI_HEADS.IOU_LABELS is \[-1, 0, 1\]",
        ),
        ("MODEL: {RPN: {IOU_LABELS: [0, 0, 1]}}", r"RPN.IOU_LABELS is \[0, 0, 1\]"),
        ("MODEL: {RPN: {BBOX_REG_LOSS_TYPE: GIoU}}", "BBOX_REG_LOSS_TYPE is GIoU"),
        ("VERSION: 1", "VERSION is 1"),
    ],
)
def test_unsupported_detectron2_setting_is_rejected(zoo, tmp_path, text, message):
    with pytest.raises(UserError, match=f"custom.yaml: .*{message}"):
        load_detector(write_derived_config(zoo("detectron2-fpn"), tmp_path, text))


def write_imagenet_checkpoint(zoo_model, directory, *extra_keys):
    """Save only `zoo_model`'s ResNet, without deformable offsets and with `extra_keys` added."""
    weights = zoo_model.build_reference().backbone.bottom_up.state_dict()
    arrays = {key: value.numpy() for key, value in weights.items() if "offset" not in key}
    checkpoint = {
        "model": arrays | dict.fromkeys(extra_keys, np.ones(8)),
        "matching_heuristics": True,
    }
    (directory / "R-50.pkl").write_bytes(pickle.dumps(checkpoint))
    return directory / "R-50.pkl"


@pytest.mark.parametrize(
    "extra_key", ["stem.conv1.bias", "res2.0.shortcut.bias", "res3.1.conv2.bias", "stem.fc.weight"]
)
def test_imagenet_checkpoint_may_have_keys_that_detectron2_ignores(zoo, tmp_path, extra_key):
    zoo_model = zoo("detectron2-fpn")
    detector = open_detector(
        zoo_model.model, write_imagenet_checkpoint(zoo_model, tmp_path, extra_key), ()
    )
    assert same_weights(
        detector.get_bottom_up().state_dict(),
        zoo_model.build_reference().backbone.bottom_up.state_dict(),
    )


def test_deeper_imagenet_backbone_is_rejected(zoo, tmp_path):
    zoo_model = zoo("detectron2-fpn")
    with pytest.raises(UserError, match=r"unexpected key res4\.6"):
        open_detector(
            zoo_model.model,
            write_imagenet_checkpoint(zoo_model, tmp_path, "res4.6.conv1.weight"),
            (),
        )


@pytest.mark.parametrize("modulated", [False, True])
def test_deformable_convolutions_train_on_cpu(zoo, tmp_path, modulated):
    zoo_model, config_path = zoo("detectron2-fpn"), tmp_path / "deformable.yaml"
    deformable = f"DEFORM_ON_PER_STAGE: [false, false, false, true], DEFORM_MODULATED: {modulated}"
    config_path.write_text(f"_BASE_: {zoo_model.model}\nMODEL: {{RESNETS: {{{deformable}}}}}")
    block = (
        open_detector(config_path, write_imagenet_checkpoint(zoo_model, tmp_path), ())
        .get_bottom_up()
        .res5[1]
    )
    reference_block, feature_map = (
        zoo_model.build_reference().backbone.bottom_up.res5[1],
        torch.rand(1, 128, 5, 6),
    )
    if modulated:
        block.conv2_offset.bias.data[18:] = 30  # saturates the modulation mask at 1
    assert torch.allclose(block(feature_map), reference_block(feature_map), atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        total = block(feature_map).sum()
    total.backward()
    assert block.conv2_offset.weight.grad.any()


def test_deformable_offsets_start_from_zero_with_imagenet_backbone(tmp_path):
    deformable = ["MODEL.RESNETS.DEFORM_ON_PER_STAGE", [False, False, False, True]]
    zoo_model = create_detectron2_model(FPN_CONFIG, ".pth", deformable, tmp_path)
    detector = open_detector(zoo_model.model, write_imagenet_checkpoint(zoo_model, tmp_path), ())
    assert not detector.get_bottom_up().res5[0].conv2_offset.weight.any()

"""The losses and gradients of each `Detector` match those of its framework."""

import pytest
import torch

from tests.detection.detectors.helpers import (
    make_transformers_labels,
    set_training_mode,
    sum_transformers_losses,
    unpad_images,
    unpad_targets,
)
from tests.helpers.support import assert_close_in_norm, random_batch, sample_first_candidates
from tests.helpers.zoo import CLASSES, MODEL_FACTORIES
from vda.data.batches import batch_images
from vda.detection.detectors.torchvision.detector import wrap_model


def assert_same_losses_and_gradients(detector, reference, actual_losses, expected_losses):
    """`actual_losses` is a dict, and `expected_losses` a list in the same order."""
    for (name, actual), expected in zip(actual_losses.items(), expected_losses, strict=True):
        assert expected > 0
        assert_close_in_norm(actual, expected, 1e-4, name)
    sum(actual_losses.values()).backward()
    sum(expected_losses).backward()
    names = [name for name, parameter in reference.named_parameters() if parameter.grad is not None]
    assert len(names) > 20
    actual_gradient, expected_gradient = (
        torch.cat([model.get_parameter(name).grad.flatten() for name in names])
        for model in (detector.model, reference)
    )
    assert_close_in_norm(actual_gradient, expected_gradient, 1e-2)


@pytest.mark.parametrize("name", ["retinanet", "retinanet-v2", "fcos"])
def test_one_stage_losses_match_torchvision(zoo, name):
    zoo_model = zoo(f"torchvision-{name}")
    settings = {"BUILTIN": zoo_model.model.partition(":")[2]}
    detector = wrap_model(zoo_model.build_reference(), settings, (*CLASSES, "fourth"))
    reference = set_training_mode(zoo_model.build_reference())
    reference.transform.resize = lambda image, target: (image, target)
    images, targets = random_batch()
    reference_targets = [
        {"boxes": boxes, "labels": labels} for boxes, labels in unpad_targets(targets)
    ]
    expected = reference(unpad_images(images), reference_targets)
    actual = detector.losses(detector.encode(images), targets)
    assert_same_losses_and_gradients(detector, reference, actual, list(expected.values()))


@pytest.mark.parametrize(
    "name", [name for name in MODEL_FACTORIES if name.startswith("detectron2")]
)
def test_losses_match_detectron2(zoo, name, monkeypatch):
    zoo_model = zoo(name)  # skips the test if detectron2 is not installed
    from detectron2.structures import Boxes, Instances
    from detectron2.utils.events import EventStorage

    detector = zoo_model.load().train()
    reference = set_training_mode(zoo_model.build_reference())
    sample_first_candidates(monkeypatch)
    if name.endswith("mask"):
        reference.roi_heads.mask_on = False
    images, targets = random_batch()
    inputs = [
        {
            "image": 255 * (image.flip(0) if detector.preprocessing.bgr else image),
            "instances": Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=labels),
        }
        for image, (boxes, labels) in zip(unpad_images(images), unpad_targets(targets), strict=True)
    ]
    with EventStorage() as storage:
        losses = reference(inputs)
    if name.endswith("retinanet"):
        # detectron2 divides by an EMA of the positive count, and vda by this batch's count.
        positive_count = storage.history("num_pos_anchors").latest() * len(inputs)
        losses = {
            key: loss * reference.loss_normalizer / positive_count for key, loss in losses.items()
        }
    keys = "loss_rpn_cls", "loss_rpn_loc", "loss_cls", "loss_box_reg"
    expected = [losses[key] for key in keys if key in losses]
    actual = detector.losses(detector.encode(images), targets)
    assert_same_losses_and_gradients(detector, reference, actual, expected)


@pytest.mark.parametrize(
    "name", ["detr", "yolos", "conditional_detr", "deformable_detr", "rt_detr"]
)
def test_losses_match_transformers(zoo, name):
    detector = zoo(name).load().train()
    reference = set_training_mode(zoo(name).build_reference())
    reference.config.num_denoising = 0  # vda trains without denoising queries
    images, targets = random_batch()
    features = detector.encode(images)
    inputs = {"pixel_values": detector.normalize_images(images)}
    if detector.family.uses_pixel_mask:
        masks = batch_images([torch.ones_like(image) for image in unpad_images(images)])
        inputs["pixel_mask"] = masks.pixels[:, 0].long()
    losses = reference(**inputs, labels=make_transformers_labels(targets, features)).loss_dict
    weights = (1, 1, 1) if "loss_vfl" in losses else (1, 5, 2)  # RT-DETR's are already weighted
    expected = sum_transformers_losses(losses, weights)
    actual = detector.losses(features, targets)
    assert_same_losses_and_gradients(detector, reference, actual, expected)

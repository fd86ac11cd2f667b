"""The losses, input sizes and ONNX export of RF-DETR, LW-DETR and DEIMv2."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.detection.detectors.helpers import (
    make_transformers_labels,
    set_training_mode,
    sum_transformers_losses,
)
from tests.detection.detectors.test_losses import assert_same_losses_and_gradients
from tests.helpers import reference_models
from tests.helpers.support import random_batch
from tests.helpers.transformers_settings import (
    DINOV3_SETTINGS,
    IMAGE_SIZES,
    LITE_ENCODER_SETTINGS,
    RF_DETR_BACKBONE_SETTINGS,
)
from tests.helpers.zoo import assert_same_boxes, create_transformers_model, make_noise_image
from vda.data.batches import batch_images
from vda.detection.detectors import load_detector
from vda.detection.detectors.transformers.input_sizes import SizeConstraint
from vda.detection.detectors.transformers.operators import MatrixBicubicResize
from vda.detection.export import export
from vda.detection.predictors import load_predictor
from vda.video.input_adaptation import InputAdaptation
from vda.video.input_search import SCALES

PROCESSOR_NAMES = {"rf_detr": "RfDetr", "lw_detr": "DeformableDetr", "deimv2": "RTDetr"}


@pytest.fixture(scope="module")
def patch_14_model(tmp_path_factory):
    """An RF-DETR like Base, whose sizes are multiples of 56 and not of a batch's 32."""
    backbone_settings = RF_DETR_BACKBONE_SETTINGS | {"patch_size": 14, "num_windows": 4}
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        torch.manual_seed(0)
        patch.setitem(IMAGE_SIZES, "rf_detr", {"height": 112, "width": 112})
        overrides = {"backbone_config": backbone_settings}
        return create_transformers_model(
            "rf_detr", "RfDetr", overrides, tmp_path_factory.mktemp("patch 14")
        )


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("rf_detr", {}),
        ("lw_detr", {"class_loss_coefficient": 2, "decoder_layers": 3}),
        ("lw_detr", {"auxiliary_loss": False}),
        ("deimv2", {"backbone_config": DINOV3_SETTINGS}),
        ("deimv2", {"use_dense_one_to_one": False, "mal_alpha": 0.5}),
        ("deimv2", LITE_ENCODER_SETTINGS),
    ],
)
def test_losses_match_transformers(model_type, overrides, tmp_path):
    zoo_model = create_transformers_model(
        model_type, PROCESSOR_NAMES[model_type], overrides, tmp_path
    )
    detector = zoo_model.load().train()
    reference = set_training_mode(zoo_model.build_reference())
    reference.config.num_denoising = 0  # vda trains without denoising queries
    images, targets = random_batch(sizes=((128, 128), (128, 128)))
    features = detector.encode(images)
    labels = make_transformers_labels(targets, features)
    losses = reference(detector.normalize_images(images), labels=labels).loss_dict
    weights = 1, 1, 1  # DEIMv2's are already weighted
    if model_type != "deimv2":
        weights = reference.config.class_loss_coefficient, 5, 2
    expected = sum_transformers_losses(losses, weights)
    actual = detector.losses(features, targets)
    assert_same_losses_and_gradients(detector, reference, actual, expected)


@pytest.mark.parametrize("name", ["rf_detr", "lw_detr"])
def test_training_mode_detects_with_the_first_query_group(zoo, name):
    detector, (images, _) = zoo(name).load(), random_batch()
    expected = detector.detect(detector.encode(images))
    actual = detector.train().detect(detector.encode(images))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "size", "rounded_up", "nearest"),
    [
        (SizeConstraint(64, 0), (650, 100), (704, 128), (640, 128)),
        (SizeConstraint(56, 0, square=True), (800, 200), (840, 840), (392, 392)),
        (SizeConstraint(32, 300 * 16**2), (96, 96), (288, 288), (288, 288)),
        (SizeConstraint(32, 300 * 16**2), (640, 10), (640, 128), (640, 128)),
    ],
)
def test_sizes_are_rounded_to_valid_ones(constraint, size, rounded_up, nearest):
    assert constraint.round_up(*size) == rounded_up
    assert constraint.round_to_nearest(*size) == nearest


@pytest.mark.parametrize("name", ["patch 14", "lw_detr", "deimv2-dinov3"])
def test_every_input_scale_and_tiling_runs(zoo, patch_14_model, name):
    detector = (patch_14_model if name == "patch 14" else zoo(name)).load()
    for scale, tiled in [*((scale, False) for scale in SCALES), (0.5, True), (1.4, True)]:
        adapted = InputAdaptation(scale=scale, tiled=tiled).apply(detector, [])
        [prediction] = adapted.predict([make_noise_image()])
        assert len(prediction.boxes) and np.isfinite(prediction.boxes).all()


def test_scaled_model_is_saved_and_exported_with_a_valid_size(patch_14_model, tmp_path):
    detector, image = (
        InputAdaptation(scale=1.4).apply(patch_14_model.load(), []),
        make_noise_image(),
    )
    assert detector.preprocessing.resize.compute_output_size(201, 150) == (168, 168)
    detector.save(tmp_path / "saved")
    restored = load_detector(tmp_path / "saved", "cpu", "float32")
    restored.export(tmp_path / "exported", tmp_path / "exported")
    expected = reference_models.transformers(tmp_path / "exported", image)
    for model in detector, restored:
        assert_same_boxes(next(model.predict([image])), expected)


def test_batch_padding_does_not_change_a_valid_image(patch_14_model):
    detector, image = patch_14_model.load(), torch.rand(3, 112, 112)
    actual, expected = (
        detector.detect(detector.encode(batch_images([image], multiple))) for multiple in (32, 1)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["rf_detr", "lw_detr", "deimv2-dinov3"])
def test_vision_transformer_is_frozen_at_its_patch_stride(zoo, name):
    detector = zoo(name).load()
    network = detector.model.model
    vit = (network.conv_encoder if name.startswith("deimv2") else network.backbone).backbone
    detector.freeze_stages(3)
    assert all(weight.requires_grad for weight in vit.parameters())
    detector.freeze_stages(4)
    assert not any(weight.requires_grad for weight in vit.parameters())


def test_matrix_resize_equals_antialiased_bicubic_interpolation():
    values = torch.randn(1, 2, 37, 37)
    options = {"size": (20, 40), "mode": "bicubic", "antialias": True}
    with MatrixBicubicResize(), torch.profiler.profile() as profile:
        actual = F.interpolate(values, **options)
    assert not any("upsample" in event.name for event in profile.events())
    torch.testing.assert_close(actual, F.interpolate(values, **options), atol=1e-4, rtol=0)


def test_rf_detr_exports_to_onnx(patch_14_model, tmp_path):
    predictor = load_predictor(export(patch_14_model.model, "onnx", tmp_path / "m.onnx"), "cpu")
    image = make_noise_image()
    assert_same_boxes(next(predictor.predict([image])), patch_14_model.predict(image))

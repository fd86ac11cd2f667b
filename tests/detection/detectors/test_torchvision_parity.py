"""vda's optimized forward and backward passes match unmodified torchvision."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.detection.detectors.helpers import unpad_images, unpad_targets
from tests.helpers.support import assert_close_in_norm, random_batch, sample_first_candidates
from tests.helpers.zoo import assert_same_boxes, get_output_ids, randomize_norms
from vda.data.resize import Resize
from vda.detection.config import TrainConfig
from vda.detection.detectors import load_detector
from vda.detection.detectors.torchvision import hubconf
from vda.detection.detectors.torchvision.detector import wrap_model
from vda.detection.detectors.torchvision.loading import create_detector
from vda.engine.acceleration import layers
from vda.engine.acceleration.winograd import winograd_conv2d

# vda's loss names, and torchvision's.
LOSS_NAMES = {
    "objectness": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "class": "loss_classifier",
    "box": "loss_box_reg",
}


def compute_reference_losses(reference, images, targets):
    reference.transform.resize = lambda image, target: (image, target)
    reference_targets = [
        {"boxes": boxes, "labels": labels + 1} for boxes, labels in unpad_targets(targets)
    ]
    return reference(unpad_images(images), reference_targets)


def build_speed_config_models():
    """Return the speed benchmark's detector, and the equivalent torchvision model."""
    architecture = TrainConfig.load("configs/speed/r50_fpn_mean_teacher.yaml").model
    detector = create_detector(architecture, ["car", "person"], download=False)
    detector.freeze_stages(architecture.backbone.freeze_at)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    return detector, FasterRCNN(backbone, num_classes=3)


def build_builtin_models(name):
    """Return the torchvision architecture `name` as a `Detector`, and unwrapped."""
    settings = {"BUILTIN": name, "NORM_EPS": 1e-5}
    wrapped, reference = hubconf.build_model(settings, 3), hubconf.build_model(settings, 3)
    for module in reference.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    for model in wrapped, reference:
        model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
    return wrap_model(wrapped, settings, (None, "car", "person")), reference


def get_gradients(model):
    parameters = model.named_parameters()
    return {name: parameter.grad for name, parameter in parameters if parameter.requires_grad}


def assert_matches_reference(detector, reference, device="cpu"):
    randomize_norms(reference)
    detector.model.load_state_dict(reference.state_dict())
    detector.to(device)
    reference.to(device)
    images, targets = (batch.to(torch.device(device)) for batch in random_batch())
    actual = detector.losses(detector.encode(images), targets)
    expected = compute_reference_losses(reference, images, targets)
    for name, reference_name in LOSS_NAMES.items():
        assert expected[reference_name] > 0
        assert_close_in_norm(actual[name], expected[reference_name], 1e-4, name)

    sum(actual.values()).backward()
    sum(expected.values()).backward()
    actual_gradients, expected_gradients = get_gradients(detector.model), get_gradients(reference)
    assert actual_gradients.keys() == expected_gradients.keys()
    for name, gradient in expected_gradients.items():
        assert_close_in_norm(actual_gradients[name], gradient, 1e-2, name)


def test_speed_config_losses_and_gradients_match_torchvision(monkeypatch):
    monkeypatch.setattr(layers, "WINOGRAD_MIN_PIXELS", 1)  # as on full-size images
    detector, reference = build_speed_config_models()
    sample_first_candidates(monkeypatch)
    norms = [module for module in detector.modules() if isinstance(module, layers.FrozenNorm)]
    assert len(norms) == 53 and all(norm.folded for norm in norms)
    assert_matches_reference(detector, reference)


@pytest.mark.parametrize(
    "name", ["fasterrcnn_resnet50_fpn_v2", "fasterrcnn_mobilenet_v3_large_fpn"]
)
def test_builtin_rcnn_losses_and_gradients_match_torchvision(name, monkeypatch):
    detector, reference = build_builtin_models(name)
    sample_first_candidates(monkeypatch)
    assert_matches_reference(detector, reference)


@pytest.mark.cuda
def test_cuda_losses_and_gradients_match_torchvision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    detector, reference = build_speed_config_models()
    sample_first_candidates(monkeypatch)
    assert_matches_reference(detector, reference, "cuda")


@pytest.mark.parametrize(
    "name", ["fasterrcnn_mobilenet_v3_large_320_fpn", "fasterrcnn_resnet50_fpn"]
)
def test_saved_coco_model_detections_match_torchvision(name, monkeypatch, tmp_path):
    checkpoint_model = torchvision.models.get_model(name, weights_backbone=None)
    randomize_norms(checkpoint_model)
    # With calibrated batch norm statistics, the scores depend on the input.
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 96, 128)], checkpoint_model.backbone)
    weights = torchvision.models.get_model_weights(name).DEFAULT
    categories = weights.meta["categories"]
    classifier = checkpoint_model.roi_heads.box_predictor.cls_score
    classifier.bias.data[[1, 3, 13]] = 3
    classifier.bias.data[
        [index for index, category in enumerate(categories) if category == "N/A"]
    ] = -5
    monkeypatch.setattr(
        type(weights), "get_state_dict", lambda *_, **__: checkpoint_model.state_dict()
    )
    reference = torchvision.models.get_model(
        name, weights="DEFAULT", min_size=96, max_size=160
    ).eval()

    detector = load_detector(f"torchvision:{name}", "cpu")
    resize = Resize(min_size=96, max_size=160)
    detector.preprocessing = detector.preprocessing.model_copy(update={"resize": resize})
    detector.save(tmp_path / "model")
    image = torch.randint(256, (150, 201, 3), dtype=torch.uint8)
    [prediction] = load_detector(tmp_path / "model", "cpu", "float32").predict([image.numpy()])
    with torch.no_grad():
        [expected] = reference([image.permute(2, 0, 1) / 255])

    assert len(detector.classes) == 80
    actual = prediction.boxes, get_output_ids(detector, prediction.labels), prediction.scores
    assert_same_boxes(
        actual, (expected["boxes"], expected["labels"], expected["scores"]), min_match_fraction=0.9
    )


@given(
    count=st.integers(1, 3),
    height=st.integers(1, 14),
    width=st.integers(1, 14),
    pass_size=st.sampled_from([1, 60, 10**6]),
    has_bias=st.booleans(),
)
def test_winograd_matches_direct_convolution(count, height, width, pass_size, has_bias):
    tensors = [torch.randn(count, 5, height, width), torch.randn(7, 5, 3, 3), torch.randn(7)]
    tensors = [tensor.requires_grad_() for tensor in tensors[: 2 + has_bias]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vda.engine.acceleration.winograd.CHUNK_SIZE", pass_size)
        actual = winograd_conv2d(*[*tensors, None][:3]).relu_()
        expected = F.conv2d(*tensors, padding=1).relu_()
        output_gradient = torch.randn_like(expected)
        results = [
            (y, *torch.autograd.grad(y, tensors, output_gradient)) for y in (actual, expected)
        ]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert_close_in_norm(actual_tensor, expected_tensor, 1e-4)


def test_norm_is_not_folded_into_convolution_that_feeds_shortcut():
    class PreActivation(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

        def forward(self, x):
            x = self.conv(x)
            return x + self.norm(x)

    model, x = PreActivation().eval(), torch.randn(1, 3, 4, 4, requires_grad=True)
    randomize_norms(model)
    expected = model(x)
    layers.freeze_norms(model)
    layers.accelerate_model(model, lambda: [model(x)])
    torch.testing.assert_close(model(x), expected)

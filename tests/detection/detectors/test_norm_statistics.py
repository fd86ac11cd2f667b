"""Adapted norm statistics, against torch's batch norm in training mode."""

import pytest
import torch

from tests.helpers.zoo import make_noise_image
from vda.data.batches import batch_images
from vda.detection.detectors.norm_statistics import adapt_norm_statistics
from vda.engine.acceleration.layers import FrozenNorm


def test_full_momentum_equals_batch_norm_in_training_mode(zoo):
    model = zoo("torchvision-retinanet-v2")
    detector, reference = model.load(), model.build_reference().backbone.body
    images = [make_noise_image(96, 160), make_noise_image(96, 160) // 3]
    resized = [detector.preprocessing.resize(image, detector.device) for image in images]
    pixels = detector.normalize_images(batch_images(resized))
    with torch.no_grad():
        expected = reference.train()(pixels)["0"]
        assert adapt_norm_statistics(detector, images, max_stride=8, momentum=1) == 25
        actual = detector.get_bottom_up()(pixels)["0"]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("is_folded", [False, True])
def test_partial_momentum_interpolates_and_skips_constant_channels(is_folded):
    batch_norm, inputs = torch.nn.BatchNorm2d(2), 3 + 2 * torch.randn(4, 2, 8, 8)
    batch_norm.weight.data[1] = 0
    norm = FrozenNorm(batch_norm)
    arguments = norm(inputs) if is_folded else inputs
    norm.folded = is_folded
    assert norm(norm.update_statistics(arguments, 0.25)).isfinite().all()
    torch.testing.assert_close(norm.running_mean[0], 0.25 * inputs[:, 0].mean())
    torch.testing.assert_close(norm.running_var[0], 0.75 + 0.25 * inputs[:, 0].var(False))

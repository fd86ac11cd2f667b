"""Random feature batches for comparing a method with a reference implementation of its losses."""

from unittest.mock import Mock

import torch

from vda.detection.detectors.base import Detector, Features

IMAGE_SIZES = torch.tensor([[48.0, 32], [32, 16]])  # the second image is padded
FAKE_DETECTOR = Mock(spec=Detector, feature_channels=[6, 6], box_feature_size=5)


def make_fake_batch():
    """Return a batch of two images, with two pyramid levels and three objects per image."""
    strides = [8, 16]
    maps = [torch.randn(2, 6, 32 // stride, 48 // stride, requires_grad=True) for stride in strides]
    object_features = torch.randn(2, 3, 5, requires_grad=True)
    return Mock(features=Features(maps, strides, IMAGE_SIZES), object_features=object_features)


def get_valid_cells(batch, level, image_index):
    """Return the (cells, C) feature vectors of one image at `level`, without padding."""
    width, height = (IMAGE_SIZES[image_index] / batch.features.strides[level]).long()
    return batch.features.maps[level][image_index, :, :height, :width].flatten(1).T


def assert_adversarial_gradients(method, batches, adversarial_losses, cooperative_losses):
    """Assert that the method's parameters minimize all losses, and features maximize the first."""
    actual_losses = method(*batches, None)
    torch.testing.assert_close(actual_losses, adversarial_losses | cooperative_losses)
    features = [
        tensor for batch in batches for tensor in (*batch.features.maps, batch.object_features)
    ]
    for tensors, sign in (list(method.parameters()), 1), (features, -1):
        expected_total = sign * sum(adversarial_losses.values()) + sum(cooperative_losses.values())
        actual, expected = (
            torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True)
            for loss in (sum(actual_losses.values()), expected_total)
        )
        torch.testing.assert_close(actual, expected)

"""A network runs in ONNX Runtime after a warm-up, and never with stale weights."""

import pytest
import torch
from torch import nn

from tests.helpers.zoo import assert_same_boxes, make_noise_image
from vda.engine.acceleration import onnx_runtime


class CountingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)
        self.call_count = 0

    def forward(self, images):
        self.call_count += 1
        return [self.convolution(images)]


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(onnx_runtime, "WARMUP_IMAGE_COUNT", 4)
    return CountingNetwork().eval()


@torch.no_grad()
def runs_eagerly(network, side=8):
    """Check the result on a random batch, and return whether torch ran `network` for it."""
    images, call_count = torch.rand(2, 3, side, side), network.call_count
    [actual] = onnx_runtime.run_with_onnx_runtime(network, network.forward, images)
    is_eager = network.call_count > call_count
    torch.testing.assert_close(actual, network(images)[0])
    return is_eager


def test_session_is_specific_to_shape_and_weights(network):
    assert [runs_eagerly(network) for _ in range(3)] == [True, True, False]
    assert runs_eagerly(network, side=9)
    assert not runs_eagerly(network)
    network.convolution.weight.data[0] *= -1
    assert [runs_eagerly(network) for _ in range(3)] == [True, True, False]


def test_environment_variable_disables_sessions(network, monkeypatch):
    monkeypatch.setenv(onnx_runtime.ENVIRONMENT_VARIABLE, "0")
    assert all(runs_eagerly(network) for _ in range(3))


def test_failed_export_falls_back_to_torch_and_is_not_repeated(network, monkeypatch):
    attempts = []
    monkeypatch.setattr(torch.onnx, "export", lambda *arguments, **_: attempts.append(arguments))
    assert all(runs_eagerly(network) for _ in range(4)) and len(attempts) == 1


def test_yolo_detections_are_unchanged(zoo, monkeypatch):
    detector, image = zoo("yolo26").load(), make_noise_image()
    [expected] = detector.predict([image])
    monkeypatch.setattr(onnx_runtime, "WARMUP_IMAGE_COUNT", 0)
    list(detector.predict([image, image]))
    monkeypatch.setattr(detector.model, "forward", None)
    _, actual = detector.predict([image[::-1], image])
    assert_same_boxes(actual, expected)

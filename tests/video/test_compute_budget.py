"""FLOP-based cost estimates."""

import torch

from tests.helpers.cameras import LOW_CONTRAST_SCENE
from tests.helpers.support import tiny_detector
from vda.detection.detectors.base import Detector
from vda.video.compute_budget import estimate_inference_cost


def test_cost_estimate_supports_views_of_trainable_weights(monkeypatch):
    def pass_weight_view(detector, images):  # as Deformable DETR does with its queries
        with torch.no_grad():
            yield torch.nn.Identity()(next(detector.parameters())[None])

    monkeypatch.setattr(Detector, "predict", pass_weight_view)
    detector = tiny_detector().requires_grad_()
    assert estimate_inference_cost(detector, LOW_CONTRAST_SCENE) > 0
    assert next(detector.parameters()).requires_grad

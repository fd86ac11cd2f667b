"""Gradient reversal, the discriminator and the domain losses."""

import math

import pytest
import torch

from vda.core.adversarial import Discriminator, compute_domain_loss, reverse_gradient


def test_reverse_gradient_preserves_values_and_negates_gradients():
    features = torch.randn(5, requires_grad=True)
    outputs = reverse_gradient(features, 0.3)
    outputs.square().sum().backward()
    assert torch.equal(outputs, features)
    torch.testing.assert_close(features.grad, -0.3 * 2 * features.detach())


@pytest.mark.parametrize("is_target", [False, True])
def test_domain_losses_match_their_formulas(is_target):
    logit = 0.7
    target_probability = 1 / (1 + math.exp(-logit))
    true_domain_probability = target_probability if is_target else 1 - target_probability
    expected = {
        "cross_entropy": -math.log(true_domain_probability),
        "least_squares": (target_probability - is_target) ** 2,
        "focal": -((1 - true_domain_probability) ** 3) * math.log(true_domain_probability),
    }
    for kind, value in expected.items():
        loss = compute_domain_loss(torch.tensor(logit), is_target, kind, gamma=3)
        assert loss.item() == pytest.approx(value, rel=1e-5)


def test_discriminator_is_invariant_to_feature_scale():
    discriminator, features = Discriminator(8, 16, depth=2), torch.randn(5, 8)
    assert discriminator(features).std() > 0
    torch.testing.assert_close(
        discriminator(1000 * features), discriminator(features), atol=1e-4, rtol=0
    )

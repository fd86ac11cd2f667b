"""MMD and CORAL, compared with direct implementations of their formulas."""

import math

import numpy as np
import pytest
import torch

from vda.core.discrepancy import compute_coral_loss, compute_mmd


def test_mmd_matches_explicit_pairwise_sums():
    source, target = torch.randn(5, 3).double(), torch.randn(7, 3).double() + 1
    pooled = np.vstack([source, target])
    bandwidth = np.mean(
        [((row1 - row2) ** 2).sum() for row1 in pooled for row2 in pooled if (row1 != row2).any()]
    )

    def compute_mean_kernel(sample1, sample2):
        distances = [float(((row1 - row2) ** 2).sum()) for row1 in sample1 for row2 in sample2]
        return np.mean(
            [
                math.exp(-distance / (bandwidth * 2**exponent))
                for distance in distances
                for exponent in range(-2, 3)
            ]
        )

    expected = compute_mean_kernel(source, source) + compute_mean_kernel(target, target)
    assert compute_mmd(source, target).item() == pytest.approx(
        expected - 2 * compute_mean_kernel(source, target)
    )


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_mmd_is_invariant_to_feature_scale(scale):
    source, target = torch.randn(20, 4), torch.randn(30, 4) + 1
    torch.testing.assert_close(
        compute_mmd(source * scale, target * scale), compute_mmd(source, target)
    )


def test_mmd_of_constant_features_is_zero_with_a_finite_gradient():
    source = torch.ones(4, 3, requires_grad=True)
    distance = compute_mmd(source, torch.ones(4, 3))
    distance.backward()
    assert distance == 0 and source.grad.isfinite().all()


def test_coral_matches_numpy_covariances():
    source, target = torch.randn(9, 4).double(), 2 * torch.randn(6, 4).double()
    expected = np.linalg.norm(np.cov(source.numpy().T) - np.cov(target.numpy().T)) ** 2 / (4 * 4**2)
    assert compute_coral_loss(source, target).item() == pytest.approx(expected)

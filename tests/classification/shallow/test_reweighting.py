"""Importance weights against a known density ratio and against a general QP solver."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.stats import norm

from tests.classification.shallow.reference import SOURCE, SOURCE_COUNT, SOURCE_LABELS, TARGET
from vda.classification import KLIEP, KMM, DomainClassifier, Landmarks, RuLSIF

GAMMA = 0.1
SOURCE_KERNEL = np.exp(-GAMMA * cdist(SOURCE, SOURCE, "sqeuclidean"))
CROSS_KERNEL = np.exp(-GAMMA * cdist(SOURCE, TARGET, "sqeuclidean"))


def compute_kmm_objective(weights):
    return weights @ SOURCE_KERNEL @ weights / 2 - SOURCE_COUNT * weights @ CROSS_KERNEL.mean(1)


def solve_kmm_program(max_weight, group_membership):
    """Return the optimal weights whose mean is 1 in every column of `group_membership`."""
    return minimize(
        compute_kmm_objective,
        np.ones(SOURCE_COUNT),
        method="SLSQP",
        bounds=[(0, max_weight)] * SOURCE_COUNT,
        constraints={"type": "eq", "fun": lambda weights: (weights - 1) @ group_membership},
        options={"ftol": 1e-10},
    ).x


@pytest.mark.parametrize(
    "estimator",
    [DomainClassifier(C=100), KLIEP(), RuLSIF(alpha=0, regularization=1e-3), KMM(max_weight=3)],
)
def test_weights_approximate_density_ratio_of_two_gaussians(estimator):
    quantiles, shift = (np.arange(800)[:, None] + 0.5) / 800, 0.4
    source, target = norm.ppf(quantiles), norm.ppf(quantiles, shift)
    weights = estimator.fit(source, np.arange(800) % 2, target).weights_
    is_central = abs(source[:, 0]) < 1.5
    expected = np.exp(shift * source[is_central, 0] - shift**2 / 2)
    assert weights[is_central] == pytest.approx(expected, rel=0.15)


def test_kmm_solves_quadratic_program():
    expected = solve_kmm_program(3, np.ones((SOURCE_COUNT, 1)))
    actual = KMM(GAMMA, max_weight=3).fit(SOURCE, SOURCE_LABELS, TARGET).weights_
    assert actual == pytest.approx(expected, abs=0.1)
    assert actual.mean() == pytest.approx(1)
    optimum = compute_kmm_objective(expected)
    initial_gap = compute_kmm_objective(np.ones(SOURCE_COUNT)) - optimum
    assert compute_kmm_objective(actual) - optimum < 1e-3 * initial_gap


def test_landmarks_threshold_class_balanced_quadratic_program():
    expected = solve_kmm_program(SOURCE_COUNT, np.eye(3)[SOURCE_LABELS]) > 0.5
    actual = Landmarks(GAMMA, n_scales=1).fit(SOURCE, SOURCE_LABELS, TARGET).weights_ > 0
    assert (actual == expected).all()

"""Optimal transport against linear assignment and direct Sinkhorn iterations."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from tests.classification.shallow.reference import SOURCE, SOURCE_LABELS, TARGET, TARGET_COUNT
from vda.classification import ClassTransport, EntropicTransport, ExactTransport

# With domains of equal size, the exact plan is a permutation.
FEATURES, LABELS = SOURCE[:TARGET_COUNT], SOURCE_LABELS[:TARGET_COUNT]
COST = cdist(FEATURES, TARGET, "sqeuclidean")
REGULARIZATION = 0.2


def run_sinkhorn(extra_cost=0):
    """Return the entropic transport plan, scaled so that its rows sum to 1."""
    plan = np.exp(-(COST / np.median(COST) + extra_cost) / REGULARIZATION)
    for _ in range(200):
        plan /= plan.sum(0)
        plan /= plan.sum(1, keepdims=True)
    return plan


def test_exact_transport_matches_linear_assignment():
    estimator = ExactTransport(normalize=False).fit(FEATURES, LABELS, TARGET)
    _, assignment = linear_sum_assignment(COST)
    assert estimator.transported_ == pytest.approx(TARGET[assignment], abs=1e-5)


def test_entropic_transport_matches_sinkhorn():
    estimator = EntropicTransport(REGULARIZATION, normalize=False).fit(FEATURES, LABELS, TARGET)
    assert estimator.transported_ == pytest.approx(run_sinkhorn() @ TARGET, abs=0.01)


def test_class_transport_matches_majorization_minimization():
    sparsity, plan = 0.3, run_sinkhorn()
    for _ in range(2):
        class_masses = (LABELS[:, None] == LABELS) @ plan
        plan = run_sinkhorn(sparsity * 0.5 * (class_masses + 0.01) ** -0.5)
    estimator = ClassTransport(REGULARIZATION, sparsity, n_rounds=3, normalize=False)
    estimator.fit(FEATURES, LABELS, TARGET)
    assert estimator.transported_ == pytest.approx(plan @ TARGET, abs=0.01)

"""DSCM's loss against its definition, and its gradient against finite differences."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist

from tests.classification.shallow.reference import (
    SOURCE,
    SOURCE_COUNT,
    SOURCE_LABELS,
    TARGET,
    compute_pca_basis,
)
from vda.classification.shallow.class_means import compute_log_loss
from vda.classification.shallow.steps import NearestMeans


def test_dscm_loss_and_gradient_match_reference():
    # Two domains with three class means per domain.
    class_means = NearestMeans(TARGET[:6], np.arange(6) % 3, np.array([1, 1, 1, 2, 2, 2]) / 3)

    def compute_reference_loss(parameters):
        matrix = parameters.reshape(6, 2)
        distances = cdist(SOURCE @ matrix, class_means.means @ matrix, "sqeuclidean")
        densities = (class_means.weights * np.exp(-distances / 2)).reshape(-1, 2, 3).sum(1)
        return -np.log(densities[range(SOURCE_COUNT), SOURCE_LABELS] / densities.sum(1)).mean()

    projection = compute_pca_basis(SOURCE, 2)
    loss, gradient = compute_log_loss(projection, SOURCE, SOURCE_LABELS, class_means)
    assert loss == pytest.approx(compute_reference_loss(projection.ravel()))
    expected_gradient = approx_fprime(projection.ravel(), compute_reference_loss)
    assert gradient.ravel() == pytest.approx(expected_gradient, abs=1e-5)

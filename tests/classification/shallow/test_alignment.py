"""Subspace alignment and CORAL against their closed forms."""

import numpy as np
import pytest

from tests.classification.shallow.reference import (
    SOURCE,
    SOURCE_LABELS,
    TARGET,
    assert_same_distances,
    compute_pca_basis,
    fit_and_embed,
)
from vda.classification import CORAL, SubspaceAlignment


def test_subspace_alignment_matches_closed_form():
    source_basis, target_basis = compute_pca_basis(SOURCE, 3), compute_pca_basis(TARGET, 3)
    expected_source = (SOURCE - SOURCE.mean(0)) @ source_basis @ source_basis.T @ target_basis
    expected_target = (TARGET - TARGET.mean(0)) @ target_basis
    actual = fit_and_embed(SubspaceAlignment(n_components=3))
    assert_same_distances(actual, np.vstack([expected_source, expected_target]))


def test_coral_matches_source_covariance_to_target():
    estimator = CORAL(regularization=1e-9).fit(SOURCE, SOURCE_LABELS, TARGET)
    aligned = estimator.transform(SOURCE, "source")
    assert np.cov(aligned.T) == pytest.approx(np.cov(TARGET.T), abs=1e-6)

"""TCA, JDA and TJM against their (N, N) eigenproblems, and JDA against its published accuracy."""

import runpy

import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

from tests.classification.shallow.reference import (
    ROW_COUNT,
    SOURCE_COUNT,
    SOURCE_LABELS,
    TARGET_COUNT,
    UNIT_ROWS,
    assert_same_distances,
    compute_mmd_matrix,
    fit_and_embed,
)
from tests.helpers.support import ROOT
from vda.classification import JDA, TCA, TJM
from vda.core.subspaces import normalize_rows

IDENTITY = np.eye(ROW_COUNT)
LINEAR_KERNEL = UNIT_ROWS @ UNIT_ROWS.T


def solve_dense_eigenproblem(kernel, mmd_matrix, penalty):
    """Return the three smallest eigenvectors of (K M K + penalty, K H K), with unit norm."""
    centring = IDENTITY - 1 / ROW_COUNT
    _, vectors = scipy.linalg.eigh(
        kernel @ centring @ kernel, kernel @ mmd_matrix @ kernel + penalty
    )
    return vectors[:, -3:] / np.linalg.norm(vectors[:, -3:], axis=0)


@pytest.mark.parametrize("kernel_name", ["linear", "rbf"])
def test_tca_matches_dense_solution(kernel_name):
    rbf_kernel = np.exp(-0.7 * cdist(UNIT_ROWS, UNIT_ROWS, "sqeuclidean"))
    kernel = LINEAR_KERNEL if kernel_name == "linear" else rbf_kernel
    vectors = solve_dense_eigenproblem(kernel, compute_mmd_matrix(), IDENTITY)
    actual = fit_and_embed(TCA(3, regularization=1, kernel=kernel_name, gamma=0.7))
    assert_same_distances(actual, normalize_rows(kernel @ vectors))


def test_jda_matches_dense_solution():
    pseudo_labels = None
    for _ in range(3):
        vectors = solve_dense_eigenproblem(
            LINEAR_KERNEL, compute_mmd_matrix(pseudo_labels), IDENTITY
        )
        expected = normalize_rows(LINEAR_KERNEL @ vectors)
        source, target = np.split(expected, [SOURCE_COUNT])
        pseudo_labels = SOURCE_LABELS[cdist(target, source).argmin(1)]
    assert_same_distances(fit_and_embed(JDA(3, n_rounds=3)), expected)


def test_tjm_matches_dense_solution():
    penalty = IDENTITY
    for _ in range(3):
        vectors = solve_dense_eigenproblem(LINEAR_KERNEL, compute_mmd_matrix(), penalty)
        source_penalties = 0.5 / np.linalg.norm(vectors[:SOURCE_COUNT], axis=1)
        penalty = np.diag(np.r_[source_penalties, np.ones(TARGET_COUNT)])
    actual = fit_and_embed(TJM(3, n_rounds=3))
    assert_same_distances(actual, normalize_rows(LINEAR_KERNEL @ vectors), tolerance=1e-5)


def test_jda_and_baseline_reproduce_published_office_caltech_accuracy(shared_data):
    benchmark = runpy.run_path(ROOT / "tools/benchmarks/office_caltech.py")
    directory = shared_data / "office-caltech/surf"
    source, target = (benchmark["load_domain"](directory, domain) for domain in ("dslr", "webcam"))
    for name, published in ("none, 1-NN", 63.39), ("JDA(n_components=100)", 89.49):
        estimator = benchmark["build_estimators"]()[name]
        assert round(benchmark["compute_accuracy"](estimator, source, target), 2) == published

"""The solvers of TCA's eigenproblem."""

import numpy as np
import pytest

from vda.classification.shallow.kernel_terms import TransferEigenproblem, compute_mmd_factor


def test_lanczos_solver_matches_dense_solver():
    noise = np.random.default_rng(0).normal(size=(2, 90, 40)) * np.linspace(0.1, 1, 40)
    source, target, labels = noise[0], noise[1] + 0.3, np.arange(90) % 3
    problem = TransferEigenproblem(source, target)
    mmd_factor = compute_mmd_factor(source, target, (labels, labels))
    expected = problem.solve(mmd_factor, 0.3 * np.eye(len(problem.eigenvalues)), 4)
    actual = problem.solve_ridge(mmd_factor, 0.3, 4)
    cosines = (expected * actual).sum(0)
    assert abs(cosines) == pytest.approx(1)

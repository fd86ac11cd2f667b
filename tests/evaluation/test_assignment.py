"""Sparse maximum-weight matching."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from vda.evaluation.assignment import compute_max_matching_weight


def test_sparse_matching_weight_equals_scipy_dense_assignment():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.integers(1, 15, 2)
        weights = rng.integers(1, 9, shape) * (rng.random(shape) < rng.random())
        expected = weights[linear_sum_assignment(weights, maximize=True)].sum()
        assert compute_max_matching_weight(*weights.nonzero(), weights[weights > 0]) == expected

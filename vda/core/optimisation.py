"""Solvers for the SVM dual and for kernel mean matching. This module does not import torch."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize

from vda.core.subspaces import FeatureMatrix

# All values are empirical.
LBFGS_OPTIONS = {"maxiter": 1000, "ftol": 1e-10}
MAX_FISTA_ITERATIONS = 300
MIN_FISTA_ITERATIONS = 21
# FISTA stops once this many iterations change the objective by less than this fraction of it.
CONVERGENCE_WINDOW = 10
CONVERGENCE_TOLERANCE = 1e-5
POWER_ITERATIONS = 12
LIPSCHITZ_SAFETY_FACTOR = 1.1  # power iteration underestimates the largest eigenvalue
MIN_LIPSCHITZ_CONSTANT = 1e-12  # avoids a division by zero for a constant kernel

MatrixVectorProduct = Callable[[FeatureMatrix], FeatureMatrix]


def solve_svm_dual(
    multiply_by_kernel: MatrixVectorProduct, margins: FeatureMatrix, costs: FeatureMatrix | float
) -> FeatureMatrix:
    """Return the (N,) multipliers a that minimize a' Q a / 2 - a' margins, for 0 <= a <= costs.

    Args:
        multiply_by_kernel: Maps a to Q a, where Q is the (N, N) label-signed kernel matrix.
        margins: (N,) margin that each sample should reach.
        costs: The hinge-loss weight, as a scalar or (N,).
    """

    def compute_value_and_gradient(multipliers: FeatureMatrix) -> tuple[float, FeatureMatrix]:
        product = multiply_by_kernel(multipliers)
        return float(multipliers @ (product / 2 - margins)), product - margins

    result = minimize(
        compute_value_and_gradient,
        np.zeros(len(margins)),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, costs),
        options=LBFGS_OPTIONS,
    )
    return result.x


def fit_linear_svm(
    signed_features: FeatureMatrix, margins: FeatureMatrix, costs: FeatureMatrix | float
) -> FeatureMatrix:
    """Return the (D,) weights w that minimize |w|^2 / 2 + sum of cost * max(0, margin - w' x).

    Args:
        signed_features: (N, D) rows x, each multiplied by its label of +1 or -1.
        margins: (N,) margin that each sample should reach.
        costs: The hinge-loss weight, as a scalar or (N,).
    """

    def multiply_by_kernel(multipliers: FeatureMatrix) -> FeatureMatrix:
        return signed_features @ (multipliers @ signed_features)

    return solve_svm_dual(multiply_by_kernel, margins, costs) @ signed_features


def solve_kernel_mean_matching(
    kernel: NDArray[np.floating],
    target_kernel_means: FeatureMatrix,
    max_weight: float,
    groups: NDArray[np.intp],
) -> FeatureMatrix:
    """Return the (N,) source sample weights that minimize the MMD to the target.

    The solver is FISTA, an accelerated projected gradient method (Beck and Teboulle 2009).

    Args:
        kernel: (N, N) kernel matrix of the source samples.
        target_kernel_means: (N,) mean kernel value of each source sample with the target samples.
        max_weight: The upper bound of a weight. The lower bound is 0.
        groups: (N,) group of each sample. The weights of each group have a mean of 1.
    """
    sample_count = len(kernel)
    indices_by_group = [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def multiply_by_kernel(vector: FeatureMatrix) -> FeatureMatrix:
        return (kernel @ vector.astype(kernel.dtype)).astype(float)

    step_size = 1 / _estimate_lipschitz_constant(multiply_by_kernel, sample_count)
    initial_gradient = (
        multiply_by_kernel(np.ones(sample_count)) - sample_count * target_kernel_means
    )
    initial_gradient -= initial_gradient.mean()
    # The variables are offsets from weights of 1, so that a float32 kernel is precise enough.
    offsets = lookahead = np.zeros(sample_count)
    objective_values = []  # relative to weights of 1
    for iteration in range(MAX_FISTA_ITERATIONS):
        gradient = initial_gradient + multiply_by_kernel(lookahead)
        objective_values.append(lookahead @ (gradient + initial_gradient) / 2)
        if iteration >= MIN_FISTA_ITERATIONS:
            improvement = objective_values[-1 - CONVERGENCE_WINDOW] - objective_values[-1]
            if abs(improvement) <= CONVERGENCE_TOLERANCE * abs(objective_values[-1]):
                break
        weights = 1 + lookahead - step_size * gradient
        for indices in indices_by_group:
            weights[indices] = _project_to_unit_mean(weights[indices], max_weight)
        previous_offsets, offsets = offsets, weights - 1
        momentum = iteration / (iteration + 3)  # Nesterov's schedule
        lookahead = offsets + momentum * (offsets - previous_offsets)
    return 1 + offsets


def _estimate_lipschitz_constant(multiply_by_kernel: MatrixVectorProduct, size: int) -> float:
    """Estimate the largest eigenvalue of the centred (size, size) kernel, by power iteration.

    Steps preserve the sum of the weights, so only this eigenvalue limits the step size, and it is
    far smaller than that of the uncentred kernel.
    """
    vector = np.cos(np.arange(size) ** 2.0)  # a deterministic pseudo-random start
    for _ in range(POWER_ITERATIONS):
        vector -= vector.mean()
        vector = multiply_by_kernel(vector / (np.linalg.norm(vector) or 1))
    eigenvalue = float(np.linalg.norm(vector - vector.mean()))
    return LIPSCHITZ_SAFETY_FACTOR * eigenvalue + MIN_LIPSCHITZ_CONSTANT


def _project_to_unit_mean(values: FeatureMatrix, upper_bound: float) -> FeatureMatrix:
    """Return the vector nearest to `values` that has mean 1 and entries in [0, upper_bound].

    It is `clip(values - shift, 0, upper_bound)`, whose sum is a decreasing, piecewise linear
    function of `shift`. The shift is interpolated between that function's breakpoints.
    """
    breakpoints = np.sort(np.r_[values - upper_bound, values])
    sorted_values = np.sort(values)
    suffix_sums = np.append(sorted_values[::-1].cumsum()[::-1], 0)

    def sum_positive_parts(shifts: FeatureMatrix) -> FeatureMatrix:
        """Return the sum of max(values - shift, 0) for each shift."""
        first_indices = np.searchsorted(sorted_values, shifts)
        return suffix_sums[first_indices] - shifts * (len(values) - first_indices)

    clipped_sums = sum_positive_parts(breakpoints) - sum_positive_parts(breakpoints + upper_bound)
    shift = np.interp(-len(values), -clipped_sums, breakpoints)  # np.interp needs increasing x
    return (values - shift).clip(0, upper_bound)

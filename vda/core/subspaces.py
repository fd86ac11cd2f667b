"""Covariances, principal subspaces and affine maps, in NumPy. This module does not import torch.

A feature matrix has shape (N, D), with one sample in each row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

FeatureMatrix = NDArray[np.floating[Any]]

DEFAULT_CHUNK_ROWS = 8192  # bounds temporary arrays, so that no step copies a whole domain
CACHE_CHUNK_ROWS = 512  # small enough for several passes over a chunk to stay in the CPU cache
RANK_TOLERANCE = 1e-12  # eigenvalues below this fraction of the largest count as zero
# Empirical: for more than 1/8 of the eigenpairs, a full decomposition is faster than a partial one.
PARTIAL_DECOMPOSITION_RATIO = 8
MIN_PRINCIPAL_SINE = 1e-9  # below this, two principal vectors count as equal


class Affine(NamedTuple):
    """The map from x to `(x - mean) @ matrix`, for a (D,) `mean` and a (D, K) `matrix`.

    The class and field names are stored in classifier.json.
    """

    mean: FeatureMatrix
    matrix: FeatureMatrix

    def __call__(self, features: FeatureMatrix) -> FeatureMatrix:
        """Map (N, D) `features` to (N, K)."""
        mapped = features @ self.matrix
        mapped -= self.mean @ self.matrix
        return mapped


def iterate_chunk_slices(row_count: int, chunk_size: int = DEFAULT_CHUNK_ROWS) -> Iterator[slice]:
    """Yield consecutive slices of at most `chunk_size` rows that cover `row_count` rows."""
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


def compute_scatter_matrix(
    features: FeatureMatrix, centre: FeatureMatrix | float = 0.0
) -> FeatureMatrix:
    """Return the (D, D) sum of (x - centre)(x - centre)' over the rows x of `features`."""
    dimension = features.shape[1]
    scatter = np.zeros((dimension, dimension))
    for chunk in iterate_chunk_slices(len(features)):
        centred = features[chunk] - centre
        scatter += centred.T @ centred
    return scatter


def compute_covariance(features: FeatureMatrix) -> FeatureMatrix:
    """Return the unbiased (D, D) covariance matrix of (N, D) `features`."""
    return compute_scatter_matrix(features, features.mean(0)) / max(1, len(features) - 1)


def compute_top_eigenpairs(
    matrix: FeatureMatrix, count: int | None = None
) -> tuple[FeatureMatrix, FeatureMatrix]:
    """Return the largest eigenvalues of a symmetric (D, D) `matrix`, and their eigenvectors.

    Returns:
        (K,) positive eigenvalues in descending order, and (D, K) eigenvectors. K is the numerical
        rank of `matrix`, but at least 1 and at most `count`.
    """
    size = len(matrix)
    if count and PARTIAL_DECOMPOSITION_RATIO * count < size:
        index_range = size - count, size - 1
        eigenvalues, eigenvectors = scipy.linalg.eigh(matrix, subset_by_index=index_range)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    rank = max(1, int((eigenvalues > RANK_TOLERANCE * eigenvalues[-1]).sum()))
    output_count = min(rank, count or rank)
    eigenvalues = eigenvalues[::-1][:output_count]
    eigenvectors = eigenvectors[:, ::-1][:, :output_count]
    min_eigenvalue = np.finfo(float).tiny ** 0.5  # callers divide by the eigenvalues
    return eigenvalues.clip(min_eigenvalue), np.ascontiguousarray(eigenvectors)


def compute_principal_axes(
    features: FeatureMatrix, count: int | None = None
) -> tuple[FeatureMatrix, FeatureMatrix]:
    """Run PCA on (N, D) `features`, for at most `count` components.

    Returns:
        (K,) variances in descending order, and the (D, K) orthonormal axes.
    """
    sample_count, dimension = features.shape
    if sample_count >= dimension:
        return compute_top_eigenpairs(compute_covariance(features), count)
    # The (N, N) Gram matrix is smaller than the covariance matrix, and has the same spectrum.
    centred = features - features.mean(0)
    eigenvalues, eigenvectors = compute_top_eigenpairs(centred @ centred.T, count)
    return eigenvalues / max(1, sample_count - 1), centred.T @ eigenvectors / np.sqrt(eigenvalues)


def compute_matrix_power(matrix: FeatureMatrix, exponent: float) -> FeatureMatrix:
    """Return a symmetric `matrix` to the power `exponent`. Zero eigenvalues stay zero."""
    eigenvalues, eigenvectors = compute_top_eigenpairs(matrix)
    return (eigenvectors * eigenvalues**exponent) @ eigenvectors.T


def solve_generalized_eigenproblem(
    cost: FeatureMatrix, scatter: FeatureMatrix, count: int
) -> FeatureMatrix:
    """Return the `count` unit vectors a with the smallest ratio (a' cost a) / (a' scatter a).

    Args:
        cost: A positive definite (D, D) matrix.
        scatter: A symmetric (D, D) matrix. It is often singular, so the solver maximizes the
            reciprocal ratio.
        count: The number of vectors.

    Returns:
        (D, min(count, D)) vectors as columns, in ascending order of the ratio.
    """
    size = len(cost)
    index_range = max(0, size - count), size - 1
    _, eigenvectors = scipy.linalg.eigh(scatter, cost, subset_by_index=index_range)
    return eigenvectors[:, ::-1] / np.linalg.norm(eigenvectors, axis=0)[::-1]


def normalize_rows(features: FeatureMatrix) -> FeatureMatrix:
    """Return (N, D) `features` with each nonzero row scaled to an L2 norm of 1."""
    norms = np.sqrt(np.einsum("ij,ij->i", features, features))
    return features / np.where(norms, norms, 1)[:, None]


def compute_rms_norm(features: FeatureMatrix) -> float:
    """Return the root mean square of the row norms of (N, D) `features`, or 1 if all are zero."""
    return float(np.sqrt(np.einsum("ij,ij->", features, features) / len(features))) or 1.0


class Geodesic:
    """The shortest path between two subspaces on the Grassmann manifold.

    Args:
        start_basis: (D, K1) orthonormal columns that span the first subspace.
        end_basis: (D, K2) orthonormal columns that span the second subspace.

    Attributes:
        start: (D, K) principal vectors of the first subspace, where K = min(K1, K2).
        end: (D, K) corresponding principal vectors of the second subspace.
        angles: (K,) principal angles, in radians.
        tangents: (D, K) unit directions from `start` towards `end`; zero where the two are equal.
    """

    def __init__(self, start_basis: FeatureMatrix, end_basis: FeatureMatrix) -> None:
        left, cosines, right = np.linalg.svd(start_basis.T @ end_basis, full_matrices=False)
        self.start = start_basis @ left
        self.end = end_basis @ right.T
        residuals = self.end - self.start * cosines
        sines = np.linalg.norm(residuals, axis=0)
        self.angles = np.arctan2(sines, cosines)
        self.tangents = residuals / np.where(sines > MIN_PRINCIPAL_SINE, sines, np.inf)

    def interpolate(self, fraction: float) -> FeatureMatrix:
        """Return the (D, K) basis at `fraction` of the path: 0 is `start` and 1 is `end`."""
        angles = fraction * self.angles
        return self.start * np.cos(angles) + self.tangents * np.sin(angles)

    def compute_kernel_root(self) -> FeatureMatrix:
        """Return a (D, 2K) matrix R for which R R' is the geodesic flow kernel.

        That kernel is the integral of the projection matrices along the path.
        """
        # The means of cos(2 t angle) and of sin(2 t angle) over t from 0 to 1.
        mean_cosines = np.sinc(2 * self.angles / np.pi)
        mean_sines = np.sin(self.angles) * np.sinc(self.angles / np.pi)
        coefficients = np.block(
            [
                [np.diag(1 + mean_cosines), np.diag(mean_sines)],
                [np.diag(mean_sines), np.diag(1 - mean_cosines)],
            ]
        )
        return np.hstack([self.start, self.tangents]) @ compute_matrix_power(coefficients / 2, 0.5)

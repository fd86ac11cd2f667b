"""Kernel maps, MMD terms and graph terms of TCA, JDA, TJM, ARTL and DAMA.

They are computed in feature space, so none needs a dense (N, N) matrix.
"""

import math
from typing import Literal

import numpy as np
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.neighbors import kneighbors_graph

from vda.classification.shallow.base import DomainData
from vda.classification.shallow.steps import Chain, IndexArray, Scaled, Step, UnitLength
from vda.core.kernel_features import KernelFeatures, compute_median_squared_distance
from vda.core.subsampling import subsample_uniformly
from vda.core.subspaces import (
    FeatureMatrix,
    compute_rms_norm,
    compute_scatter_matrix,
    compute_top_eigenpairs,
    solve_generalized_eigenproblem,
)

Kernel = Literal["linear", "rbf"]
# Below this many features per component, the dense solver is faster than Lanczos; empirical.
MIN_LANCZOS_FEATURES_PER_COMPONENT = 5


def build_kernel_map(
    data: DomainData, kernel: Kernel, gamma: float | None, n_centres: int, normalize: bool
) -> Step:
    """Build an explicit feature map whose inner products are the kernel.

    Args:
        data: The training data.
        kernel: "linear", or "rbf" for a Nystroem approximation of the Gaussian kernel.
        gamma: The RBF coefficient. None means 1 / the median squared distance between centres.
        n_centres: Number of rows that approximate the RBF kernel, half from each domain.
        normalize: Whether to L2-normalize each row first. If false, all rows are divided by the
            source's RMS row norm.

    Returns:
        A step from (N, D) rows to (N, D') rows of about unit norm.
    """
    scaling: Step = UnitLength() if normalize else Scaled(0.0, compute_rms_norm(data.source))
    if kernel == "linear":
        return scaling
    centres_per_domain = math.ceil(n_centres / 2)
    source_centres = subsample_uniformly(data.source, centres_per_domain)
    target_centres = subsample_uniformly(data.target, centres_per_domain)
    centres = scaling(np.vstack([source_centres, target_centres]))
    gamma = gamma or 1 / compute_median_squared_distance(centres)
    return Chain([scaling, KernelFeatures.from_centres(centres, gamma)])


class TransferEigenproblem:
    """TCA's generalized eigenproblem, solved without forming the (N, N) kernel matrix K.

    The solution A holds the smallest eigenvectors of (K M K + lambda I, K H K), where M is the MMD
    matrix and H the centring matrix. With the SVD X = U S V' of the stacked `source` (Ns, D) and
    `target` (Nt, D), K = X X' and A = U B, so the embedding K A is X V S B. Every term is then at
    most (D, D).

    Attributes:
        eigenvalues: (R,) diagonal of S^2, where R is the rank of X.
        basis: (D, R) matrix V S.
    """

    def __init__(self, source: FeatureMatrix, target: FeatureMatrix) -> None:
        scatter = compute_scatter_matrix(source) + compute_scatter_matrix(target)
        self.eigenvalues, eigenvectors = compute_top_eigenpairs(scatter)
        self.basis = eigenvectors * np.sqrt(self.eigenvalues)
        row_count = len(source) + len(target)
        self._scaled_mean = (source.sum(0) + target.sum(0)) / np.sqrt(row_count) @ self.basis

    def solve(
        self, mmd_factor: FeatureMatrix, penalty: FeatureMatrix, component_count: int
    ) -> FeatureMatrix:
        """Return B (R, `component_count`) for `mmd_factor` (G, D) and the `penalty` (R, R)."""
        projected_factor = mmd_factor @ self.basis
        cost = projected_factor.T @ projected_factor + penalty
        scatter = np.diag(self.eigenvalues**2) - np.outer(self._scaled_mean, self._scaled_mean)
        return solve_generalized_eigenproblem(cost, scatter, component_count)

    def solve_ridge(
        self, mmd_factor: FeatureMatrix, regularization: float, component_count: int
    ) -> FeatureMatrix:
        """Like `solve`, with `regularization` times the identity as the penalty.

        Both sides are then diagonal plus low rank, so the Lanczos method needs no square matrix.
        """
        rank = len(self.eigenvalues)
        if rank < MIN_LANCZOS_FEATURES_PER_COMPONENT * component_count:
            return self.solve(mmd_factor, regularization * np.eye(rank), component_count)
        _, singular_values, axes = np.linalg.svd(mmd_factor @ self.basis, full_matrices=False)
        shrinkage = axes.T * ((1 + singular_values**2 / regularization) ** -0.5 - 1)

        def whiten_columns(columns: FeatureMatrix) -> FeatureMatrix:
            """Multiply by the inverse square root of the cost matrix, up to scale."""
            return columns + shrinkage @ (axes @ columns)

        def apply_whitened_scatter(vector: FeatureMatrix) -> FeatureMatrix:
            vector = whiten_columns(vector)
            mean_term = self._scaled_mean * (self._scaled_mean @ vector)
            return whiten_columns(self.eigenvalues**2 * vector - mean_term)

        operator = LinearOperator((rank, rank), apply_whitened_scatter, dtype=float)
        _, eigenvectors = eigsh(operator, component_count, which="LA", v0=np.ones(rank))
        directions = whiten_columns(eigenvectors[:, ::-1])
        return directions / np.linalg.norm(directions, axis=0)


def compute_mmd_factor(
    source: FeatureMatrix,
    target: FeatureMatrix,
    labels: tuple[IndexArray, IndexArray] | None = None,
) -> FeatureMatrix:
    """Factorize the MMD term of Long et al. 2013.

    Args:
        source: (Ns, D) features.
        target: (Nt, D) features.
        labels: The class indices of the source and target rows. With them, the MMD matrix is the
            marginal matrix times the number of classes, plus one matrix per class in both domains.

    Returns:
        F (G, D), with F'F = X' M X for the MMD matrix M divided by its Frobenius norm. Its rows are
        scaled differences of the domains' means: the marginal one, then one per common class.
    """
    averaging_matrices = []
    for domain_index, features in enumerate((source, target)):
        weights = np.ones((1, len(features)))
        if labels:
            common_classes = np.intersect1d(*labels)
            weights = np.vstack([weights, labels[domain_index] == common_classes[:, None]])
        weights /= weights.sum(1, keepdims=True)
        if labels:
            weights[0] *= np.sqrt(len(np.unique(labels[0])))
        averaging_matrices.append(weights)
    source_weights, target_weights = averaging_matrices
    mean_differences = source_weights @ source - target_weights @ target
    mmd_norm = np.linalg.norm(source_weights @ source_weights.T + target_weights @ target_weights.T)
    return mean_differences / np.sqrt(mmd_norm)


def compute_laplacian_penalty(features: FeatureMatrix, n_neighbors: int) -> FeatureMatrix:
    """Return the (D, D) manifold regularizer X' L X of `features` (N, D).

    L is the normalized Laplacian of the symmetrized `n_neighbors`-nearest-neighbour graph.
    """
    row_count, feature_count = features.shape
    if row_count < 2:
        return np.zeros((feature_count, feature_count))
    graph = kneighbors_graph(features, min(n_neighbors, row_count - 1))
    return features.T @ (laplacian(graph.maximum(graph.T), normed=True) @ features)

"""A least-squares classifier with MMD and manifold regularization."""

import numpy as np

from vda.classification.shallow.base import DomainData
from vda.classification.shallow.kernel_terms import (
    Kernel,
    build_kernel_map,
    compute_laplacian_penalty,
    compute_mmd_factor,
)
from vda.classification.shallow.linear import LinearAdapter, encode_signs
from vda.core.subspaces import FeatureMatrix, compute_scatter_matrix


class ARTL(LinearAdapter):
    """Adaptation regularization based transfer learning (Long et al. 2014), with squared loss.

    The initial pseudo-labels come from logistic regression, as in the authors' code. The MMD term
    reinforces the pseudo-labels that it starts from, so more rounds cannot make up for worse ones.

    Departure: the graph's edges are unweighted.

    Parameters
    ----------
    regularization : float, default=0.1
        Strength of the L2 penalty on the weights.
    matching : float, default=10.0
        Weight of the marginal and per-class MMD between the domains' scores, as in JDA.
    smoothness : float, default=1.0
        Weight of the graph Laplacian penalty on the scores.
    n_neighbors : int, default=10
        Number of neighbours per row in the graph.
    n_rounds : int, default=10
        Number of pseudo-labelling rounds.
    kernel : {"linear", "rbf"}, default="linear"
        The kernel function.
    gamma : float, default=None
        Coefficient of the RBF kernel. None means 1 / the median squared distance between rows.
    n_centres : int, default=1024
        Number of rows in the Nystroem approximation of the RBF kernel.
    normalize : bool, default=True
        Whether to L2-normalize the rows before the kernel.
    """

    max_rows = 20_000

    def __init__(
        self,
        regularization: float = 0.1,
        matching: float = 10.0,
        smoothness: float = 1.0,
        n_neighbors: int = 10,
        n_rounds: int = 10,
        kernel: Kernel = "linear",
        gamma: float | None = None,
        n_centres: int = 1024,
        normalize: bool = True,
    ) -> None:
        self.regularization = regularization
        self.matching = matching
        self.smoothness = smoothness
        self.n_neighbors = n_neighbors
        self.n_rounds = n_rounds
        self.kernel = kernel
        self.gamma = gamma
        self.n_centres = n_centres
        self.normalize = normalize

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        self.preprocessing_ = build_kernel_map(
            data, self.kernel, self.gamma, self.n_centres, self.normalize
        )
        source, target = self.preprocessing_(data.source), self.preprocessing_(data.target)
        source_signs = encode_signs(data.labels, data.class_count)
        labelled_target, target_signs = self._prepare_labelled_target(data)

        # The terms of the normal equations that do not depend on the pseudo-labels.
        right_hand_side = source.T @ (source_signs > 0) + labelled_target.T @ (target_signs > 0)
        constant_terms = (
            compute_scatter_matrix(source)
            + compute_scatter_matrix(labelled_target)
            + self.regularization * np.eye(source.shape[1])
        )
        laplacian_penalty = compute_laplacian_penalty(np.vstack([source, target]), self.n_neighbors)
        constant_terms += self.smoothness * laplacian_penalty

        pseudo_labels = self._predict_pseudo_labels(source, target, data)
        for _ in range(self.n_rounds):
            mmd_factor = compute_mmd_factor(source, target, (data.labels, pseudo_labels))
            mmd_term = self.matching * mmd_factor.T @ mmd_factor
            weights = np.linalg.solve(constant_terms + mmd_term, right_hand_side)
            predictions = (target @ weights).argmax(1)
            pseudo_labels = np.where(data.is_labelled, data.target_labels, predictions)
        return weights

"""Heterogeneous adaptation: the domains have different features, linked by target labels."""

from typing import Any

import numpy as np
from scipy.linalg import block_diag

from vda.classification.shallow.base import DomainData, FeatureAdapter
from vda.classification.shallow.kernel_terms import compute_laplacian_penalty
from vda.classification.shallow.linear import LinearAdapter, encode_signs, fit_one_vs_rest_svm
from vda.classification.shallow.steps import Centred, Step
from vda.core.subspaces import (
    Affine,
    FeatureMatrix,
    compute_principal_axes,
    compute_scatter_matrix,
    solve_generalized_eigenproblem,
)


class DAMA(FeatureAdapter):
    """Domain adaptation by manifold alignment (Wang and Mahadevan 2011). Needs target labels.

    Learns one linear map per domain that minimizes within-class distances, maximizes between-class
    distances, and is smooth on each domain's nearest-neighbour graph.

    Departures: each domain is first reduced by PCA, and both have the same total weight. K classes
    give K - 1 components, because further ones carry no label information.

    Parameters
    ----------
    n_axes : int, default=30
        Number of principal axes that are retained in each domain.
    smoothness : float, default=1.0
        Weight of the graph Laplacian penalty.
    n_neighbors : int, default=10
        Number of neighbours per row in the graph.
    regularization : float, default=0.01
        Strength of the L2 penalty on the maps.
    classifier : estimator, default=None
        Base classifier. None means logistic regression.
    """

    needs_target_labels = True
    needs_same_features = False
    max_rows = 20_000

    def __init__(
        self,
        n_axes: int = 30,
        smoothness: float = 1.0,
        n_neighbors: int = 10,
        regularization: float = 0.01,
        classifier: Any = None,
    ) -> None:
        self.n_axes = n_axes
        self.smoothness = smoothness
        self.n_neighbors = n_neighbors
        self.regularization = regularization
        self.classifier = classifier

    def _fit_transforms(self, data: DomainData) -> None:
        source_pca, target_pca = self._fit_pca(data.source), self._fit_pca(data.target)
        source, target = source_pca(data.source), target_pca(data.target)
        features = block_diag(source, target[data.is_labelled])
        labels = np.r_[data.labels, data.target_labels[data.is_labelled]]
        row_counts = len(source), data.is_labelled.sum()
        weights = np.repeat(0.5 / np.array(row_counts), row_counts)

        class_masks = (labels == label for label in np.unique(labels))
        within_class = sum(
            _compute_pairwise_scatter(features[mask], weights[mask]) for mask in class_masks
        )
        between_class = _compute_pairwise_scatter(features, weights) - within_class
        laplacian_penalty = block_diag(
            compute_laplacian_penalty(source, self.n_neighbors) / len(source),
            compute_laplacian_penalty(target, self.n_neighbors) / len(target),
        )
        dimension = features.shape[1]
        ridge = self.regularization * np.eye(dimension) / dimension
        cost = data.class_count * within_class + self.smoothness * laplacian_penalty + ridge
        component_count = max(1, data.class_count - 1)
        directions = solve_generalized_eigenproblem(cost, between_class, component_count)

        source_directions, target_directions = np.split(directions, [source.shape[1]])
        self.source_map_ = Affine(source_pca.mean, source_pca.matrix @ source_directions)
        self.target_map_ = Affine(target_pca.mean, target_pca.matrix @ target_directions)

    def _fit_pca(self, features: FeatureMatrix) -> Affine:
        """Return the projection on `n_axes` principal axes, scaled to a total variance of 1."""
        variances, axes = compute_principal_axes(features, self.n_axes)
        return Affine(features.mean(0), axes / np.sqrt(variances.sum()))

    def _transform_source(self, features: FeatureMatrix) -> FeatureMatrix:
        return self.source_map_(features)

    def _get_target_transform(self) -> Step:
        return self.target_map_


def _compute_pairwise_scatter(features: FeatureMatrix, weights: FeatureMatrix) -> FeatureMatrix:
    """Return X' L X for the complete graph whose edge (i, j) has weight weights[i] * weights[j]."""
    centred = features - np.average(features, axis=0, weights=weights)
    return weights.sum() * compute_scatter_matrix(centred * np.sqrt(weights)[:, None])


class HFA(LinearAdapter):
    """Heterogeneous feature augmentation (Duan, Xu and Tsang 2012). Needs target labels.

    Trains SVMs on [Px, x, 0] for source rows and [Qx, 0, x] for target rows, and learns the
    projections P and Q.

    Departures: P and Q are common to all classes, because with per-class projections only the bias
    links the domains. H = [P Q]'[P Q] uses the closed-form update of Argyriou et al. 2008.

    Parameters
    ----------
    C : float, default=1.0
        Inverse regularization strength of the SVMs.
    budget : float, default=10.0
        Upper bound on |P|^2 + |Q|^2.
    n_rounds : int, default=5
        Number of alternations between the projections and the SVMs.
    """

    needs_target_labels = True
    needs_same_features = False

    def __init__(self, C: float = 1.0, budget: float = 10.0, n_rounds: int = 5) -> None:
        self.C = C
        self.budget = budget
        self.n_rounds = n_rounds

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        self.preprocessing_ = Centred.from_features(data.target)
        source = Centred.from_features(data.source)(data.source)
        target, target_signs = self._prepare_labelled_target(data)
        features = block_diag(source, target)
        signs = np.vstack([encode_signs(data.labels, data.class_count), target_signs])
        weights = common_weights = fit_one_vs_rest_svm(features, signs, self.C)
        for _ in range(self.n_rounds):
            axes, singular_values, _ = np.linalg.svd(common_weights, full_matrices=False)
            squared_norms = self.budget * singular_values / (singular_values.sum() or 1)
            self.projection_ = axes * np.sqrt(squared_norms)  # [P Q]'
            augmented = np.hstack([features @ self.projection_, features])
            augmented_weights = fit_one_vs_rest_svm(augmented, signs, self.C)
            common_dimension = len(singular_values)
            common_weights = self.projection_ @ augmented_weights[:common_dimension]
            weights = common_weights + augmented_weights[common_dimension:]
        return weights[source.shape[1] :]  # The block for the target features.

"""Alignment of second-order statistics: subspace alignment and CORAL."""

from typing import Any

import numpy as np

from vda.classification.shallow.base import LinearAligner
from vda.classification.shallow.classifiers import NearestNeighbour
from vda.core.subspaces import (
    Affine,
    FeatureMatrix,
    compute_covariance,
    compute_matrix_power,
    compute_principal_axes,
)


class SubspaceAlignment(LinearAligner):
    """Subspace alignment (Fernando et al. 2013).

    With the PCA bases Ps and Pt, the source is mapped to Xs Ps Ps' Pt and the target to Xt Pt.

    Departure: `n_components` is a parameter, not selected by the paper's stability bound.

    Parameters
    ----------
    n_components : int, default=30
        Dimension of both PCA subspaces.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def __init__(self, n_components: int = 30, classifier: Any = None) -> None:
        self.n_components = n_components
        self.classifier = classifier

    def align(self, source: FeatureMatrix, target: FeatureMatrix) -> tuple[Affine, Affine]:
        """Return the maps of `source` (Ns, D) and `target` (Nt, D) to the target's subspace."""
        _, source_basis = compute_principal_axes(source, self.n_components)
        _, target_basis = compute_principal_axes(target, self.n_components)
        aligned_basis = source_basis @ (source_basis.T @ target_basis)
        return Affine(source.mean(0), aligned_basis), Affine(target.mean(0), target_basis)

    def _build_default_classifier(self) -> Any:
        return NearestNeighbour()


class CORAL(LinearAligner):
    """Correlation alignment (Sun, Feng and Saenko 2016).

    Whitens the source, then recolours it with the target's covariance.

    Departures: each domain is centred, and the identity that is added to a covariance is scaled
    by its mean variance. Neither has an effect on standardized features.

    Parameters
    ----------
    regularization : float, default=1.0
        Added to the diagonal of each covariance, as a multiple of its mean variance.
    classifier : estimator, default=None
        Base classifier. None means logistic regression.
    """

    def __init__(self, regularization: float = 1.0, classifier: Any = None) -> None:
        self.regularization = regularization
        self.classifier = classifier

    def align(self, source: FeatureMatrix, target: FeatureMatrix) -> tuple[Affine, Affine]:
        """Return maps that centre `source` (Ns, D) and `target` (Nt, D) and match covariances."""
        whitening = compute_matrix_power(self._compute_regularized_covariance(source), -0.5)
        colouring = compute_matrix_power(self._compute_regularized_covariance(target), 0.5)
        identity = np.eye(source.shape[1])
        return Affine(source.mean(0), whitening @ colouring), Affine(target.mean(0), identity)

    def _compute_regularized_covariance(self, features: FeatureMatrix) -> FeatureMatrix:
        covariance = compute_covariance(features)
        mean_variance = covariance.diagonal().mean() or 1
        return covariance + self.regularization * mean_variance * np.eye(len(covariance))

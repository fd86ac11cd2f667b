"""Nearest-class-mean classification with per-domain means and a learned metric."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from vda.classification.shallow.base import Adapter, DomainData
from vda.classification.shallow.classifiers import StepClassifier
from vda.classification.shallow.steps import IndexArray, NearestMeans, Step
from vda.core.subspaces import Affine, FeatureMatrix, compute_principal_axes, compute_rms_norm

INITIAL_RMS_NORM = 4  # Of the projected rows, which sets the softmax temperature; empirical.
MAX_LBFGS_ITERATIONS = 30  # Empirical.
TARGET_DOMAIN_ID = -1  # Source domains are numbered from 0.


class DSCM(Adapter):
    """Domain-specific class means (Csurka, Chidlovskii and Perronnin 2014).

    Keeps one mean per class and domain. It uses `sources`, and `y_target` if there is one.

    Departure: the projection is learned by L-BFGS with a penalty on its distance from the PCA
    initialization, instead of by SGD with early stopping.

    Parameters
    ----------
    n_components : int, default=50
        Output dimension of the learned projection.
    target_weight : float, default=2.0
        Weight of a target class mean, relative to a source class mean.
    regularization : float, default=0.1
        Strength of the L2 penalty on the projection's distance from PCA.
    """

    supports_sample_weight = False

    def __init__(
        self, n_components: int = 50, target_weight: float = 2.0, regularization: float = 0.1
    ) -> None:
        self.n_components = n_components
        self.target_weight = target_weight
        self.regularization = regularization

    def _fit(self, data: DomainData) -> None:
        all_features = np.vstack([data.source, data.target])
        mean = all_features.mean(0)
        _, pca_basis = compute_principal_axes(all_features, self.n_components)
        features = np.vstack([data.source, data.target[data.is_labelled]]) - mean
        scale = INITIAL_RMS_NORM / compute_rms_norm(features @ pca_basis)
        features *= scale
        labels = np.r_[data.labels, data.target_labels[data.is_labelled]]
        domain_ids = np.r_[data.source_ids, np.full(data.is_labelled.sum(), TARGET_DOMAIN_ID)]
        class_means = self._compute_class_means(features, labels, domain_ids)

        def compute_objective(parameters: FeatureMatrix) -> tuple[float, FeatureMatrix]:
            offset = parameters.reshape(pca_basis.shape)
            loss, gradient = compute_log_loss(pca_basis + offset, features, labels, class_means)
            penalty = self.regularization * float(parameters @ parameters) / 2
            return loss + penalty, (gradient + self.regularization * offset).ravel()

        result = minimize(
            compute_objective,
            np.zeros(pca_basis.size),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": MAX_LBFGS_ITERATIONS},
        )
        projection = pca_basis + result.x.reshape(pca_basis.shape)
        self.projection_ = Affine(mean, scale * projection)
        self.classifier_ = StepClassifier(_project_means(class_means, projection), data.class_count)

    def _compute_class_means(
        self, features: FeatureMatrix, labels: IndexArray, domain_ids: IndexArray
    ) -> NearestMeans:
        """Return one mean per (class, domain) pair, with weights that sum to 1 in each class."""
        pairs, pair_ids = np.unique(np.c_[labels, domain_ids], axis=0, return_inverse=True)
        pair_labels, pair_domains = pairs.T
        means = [features[pair_ids.ravel() == index].mean(0) for index in range(len(pairs))]
        weights = np.where(pair_domains == TARGET_DOMAIN_ID, self.target_weight, 1.0)
        weights /= np.bincount(pair_labels, weights)[pair_labels]
        return NearestMeans(np.array(means), pair_labels, weights)

    def _get_target_transform(self) -> Step:
        return self.projection_


def compute_log_loss(
    projection: FeatureMatrix,
    features: FeatureMatrix,
    labels: IndexArray,
    class_means: NearestMeans,
) -> tuple[float, FeatureMatrix]:
    """Compute DSCM's loss and its gradient.

    Args:
        projection: (D, C) linear map, applied to both the features and the means.
        features: (N, D) training rows.
        labels: (N,) class indices.
        class_means: The classifier, with (M, D) means before projection.

    Returns:
        The mean of -log p(label), and its (D, C) gradient with respect to `projection`.
    """
    points = features @ projection
    projected = _project_means(class_means, projection)
    logits = projected.compute_logits(points)
    true_class_logits = np.where(class_means.labels == labels[:, None], logits, -np.inf)
    loss = float(np.mean(logsumexp(logits, 1) - logsumexp(true_class_logits, 1)))

    # Minus the gradient with respect to the logits. Each row sums to 0, which cancels a term.
    residuals = (softmax(true_class_logits, 1) - softmax(logits, 1)) / len(features)
    means_gradient = residuals.sum(0)[:, None] * projected.means - residuals.T @ points
    gradient = class_means.means.T @ means_gradient - features.T @ (residuals @ projected.means)
    return loss, gradient


def _project_means(class_means: NearestMeans, projection: FeatureMatrix) -> NearestMeans:
    return class_means._replace(means=class_means.means @ projection)

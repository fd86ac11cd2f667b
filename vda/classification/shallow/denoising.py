"""Marginalized denoising: closed-form linear reconstruction under random feature dropout."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vda.classification.shallow.base import DomainData, FeatureAdapter
from vda.classification.shallow.classifiers import convert_to_step
from vda.classification.shallow.linear import LinearAdapter
from vda.classification.shallow.steps import Beside, Centred, Chain, Step, Tanh
from vda.core.subspaces import Affine, FeatureMatrix, compute_scatter_matrix, iterate_chunk_slices


def solve_denoiser(
    second_moments: FeatureMatrix, keep_probabilities: FeatureMatrix, regularization: float
) -> FeatureMatrix:
    """Solve for a marginalized denoising autoencoder.

    Args:
        second_moments: (D, D) matrix X'X / N.
        keep_probabilities: (D,) probability that dropout keeps each feature.
        regularization: Strength of the L2 penalty on W.

    Returns:
        The (D, D) matrix W that minimizes the expectation of |X - dropout(X) W|^2.
    """
    corrupted_moments = second_moments * np.outer(keep_probabilities, keep_probabilities)
    np.fill_diagonal(corrupted_moments, second_moments.diagonal() * keep_probabilities)
    cross_moments = keep_probabilities[:, None] * second_moments
    penalty = regularization * np.eye(len(keep_probabilities))
    return np.linalg.solve(corrupted_moments + penalty, cross_moments)


class MSDA(FeatureAdapter):
    """Marginalized stacked denoising autoencoders (Chen et al. 2012), fitted on both domains.

    Departures: each layer's input is centred, which replaces the bias, and scaled to a mean
    variance of 1. Only the last layer's output is used, as in Csurka's survey.

    Parameters
    ----------
    noise : float, default=0.9
        Dropout probability of each feature, in [0, 1).
    n_layers : int, default=1
        Number of stacked autoencoders.
    regularization : float, default=0.01
        Strength of the L2 penalty on each layer's weights.
    classifier : estimator, default=None
        Base classifier. None means logistic regression.
    """

    def __init__(
        self,
        noise: float = 0.9,
        n_layers: int = 1,
        regularization: float = 0.01,
        classifier: Any = None,
    ) -> None:
        self.noise = noise
        self.n_layers = n_layers
        self.regularization = regularization
        self.classifier = classifier

    def _fit_transforms(self, data: DomainData) -> None:
        self.layers_: list[Affine] = []
        row_count = len(data.source) + len(data.target)
        for _ in range(self.n_layers):
            mean = np.sum([chunk.sum(0) for chunk in self._iterate_hidden(data)], 0) / row_count
            scatters = (compute_scatter_matrix(chunk, mean) for chunk in self._iterate_hidden(data))
            covariance = sum(scatters, np.zeros(1)) / row_count
            mean_variance = covariance.diagonal().mean() or 1
            keep_probability = 1 - self.noise
            weights = solve_denoiser(
                covariance / mean_variance,
                np.full(len(mean), keep_probability),
                self.regularization,
            )
            # As with dropout at test time, uncorrupted inputs are scaled by the keep probability.
            # Otherwise they would saturate tanh.
            self.layers_.append(Affine(mean, weights * keep_probability / np.sqrt(mean_variance)))

    def _iterate_hidden(self, data: DomainData) -> Iterator[FeatureMatrix]:
        """Yield the output of the layers fitted so far on both domains, in chunks of rows."""
        for features in data.source, data.target:
            for chunk in iterate_chunk_slices(len(features)):
                yield self._transform_target(features[chunk])

    def _get_target_transform(self) -> Step:
        return Chain([step for layer in self.layers_ for step in (layer, Tanh())])


class PredictionAdaptation(LinearAdapter):
    """Transductive prediction adaptation (Clinchant, Csurka and Chidlovskii 2016).

    The source classifier's probabilities are concatenated with the target features and denoised
    jointly. A class's score then depends on the features that correlate with it in the target.

    Parameters
    ----------
    noise : float, default=0.9
        Dropout probability of each feature, in [0, 1).
    regularization : float, default=0.01
        Strength of the L2 penalty on the denoiser's weights.
    classifier : estimator, default=None
        Source classifier, which must have `predict_proba`. None means logistic regression.
    """

    supports_sample_weight = True

    def __init__(
        self, noise: float = 0.9, regularization: float = 0.01, classifier: Any = None
    ) -> None:
        self.noise = noise
        self.regularization = regularization
        self.classifier = classifier

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        if not hasattr(self._get_base_classifier(), "predict_proba"):
            raise ValueError("PredictionAdaptation needs a classifier that has predict_proba")
        self.preprocessing_ = Chain()  # The source classifier trains on the raw features.
        self._fit_classifier(data.source, data)
        self.preprocessing_ = Beside(
            [convert_to_step(self.classifier_), Centred.from_features(data.target)]
        )
        features = self.preprocessing_(data.target)
        row_count, feature_count = features.shape
        # The last column is the bias, which is never dropped.
        keep_probabilities = np.append(np.full(feature_count - 1, 1 - self.noise), 1)
        weights = solve_denoiser(
            compute_scatter_matrix(features) / row_count,
            keep_probabilities,
            self.regularization / feature_count,
        )
        # Unlike in MSDA, the weights apply to unscaled rows. On rows scaled by the keep
        # probability, the most frequent class would be predicted everywhere.
        return weights[:, : data.class_count]

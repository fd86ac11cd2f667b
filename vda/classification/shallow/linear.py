"""Base class and SVM solver of the methods that learn one linear score per class."""

from abc import abstractmethod

import numpy as np
from numpy.typing import ArrayLike
from sklearn.svm import LinearSVC

from vda.classification.shallow.base import Adapter, DomainData
from vda.classification.shallow.steps import IndexArray, Softmax, Step
from vda.core.subspaces import FeatureMatrix

MARGIN_LOGIT_SCALE = 4.0  # Converts margins to the logits of an uncalibrated confidence; empirical.


class LinearClassifier:
    """A fitted linear classifier with `weights` (D, K) and no separate bias."""

    def __init__(self, weights: FeatureMatrix) -> None:
        self.weights = weights

    def decision_function(self, features: FeatureMatrix) -> FeatureMatrix:
        """Return the (N, K) scores of `features` (N, D)."""
        return features @ self.weights

    def predict(self, features: FeatureMatrix) -> IndexArray:
        """Return the (N,) class indices of `features` (N, D)."""
        return self.decision_function(features).argmax(1)

    def to_step(self) -> Step:
        """Return a serializable step from features to a softmax of the scores."""
        return Softmax(MARGIN_LOGIT_SCALE * self.weights)


class LinearAdapter(Adapter):
    """An estimator that preprocesses the target rows and applies a `LinearClassifier`."""

    supports_sample_weight = False
    preprocessing_: Step  # From target rows to the input of `classifier_`.

    def decision_function(self, X: ArrayLike) -> FeatureMatrix:
        """Return the (N, K) scores of the target rows `X` (N, Dt).

        As in scikit-learn, with two classes the result is (N,): the score of the second class.
        """
        scores = self._call_classifier("decision_function", X)
        return (scores[:, 1] - scores[:, 0]) / 2 if scores.shape[1] == 2 else scores

    @abstractmethod
    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        """Set `preprocessing_`, and return the (D, K) weights of the classifier."""

    def _fit(self, data: DomainData) -> None:
        self.classifier_ = LinearClassifier(self._fit_weights(data))

    def _get_target_transform(self) -> Step:
        return self.preprocessing_

    def _has_probabilities(self) -> bool:
        return False

    def _prepare_labelled_target(self, data: DomainData) -> tuple[FeatureMatrix, FeatureMatrix]:
        """Return the preprocessed labelled target rows and their one-vs-rest signs."""
        features = self.preprocessing_(data.target[data.is_labelled])
        return features, encode_signs(data.target_labels[data.is_labelled], data.class_count)


def encode_signs(labels: IndexArray, class_count: int) -> FeatureMatrix:
    """Return (N, `class_count`) one-vs-rest targets for `labels` (N,): +1 or -1."""
    return np.where(labels[:, None] == np.arange(class_count), 1.0, -1.0)


def fit_one_vs_rest_svm(
    features: FeatureMatrix, signs: FeatureMatrix, costs: FeatureMatrix | float
) -> FeatureMatrix:
    """Fit one hinge-loss linear SVM per class.

    Args:
        features: (N, D) rows. No intercept is fitted, so a bias needs a constant column.
        signs: (N, K) targets, from `encode_signs`.
        costs: The SVM's C, as a scalar or per row (N,).

    Returns:
        The (D, K) weights.
    """
    if len(features) == 1:  # Duplicate it at half the cost, so that one copy can be negated below.
        features, signs, costs = features[[0, 0]], signs[[0, 0]], costs / 2
    costs = np.broadcast_to(costs, len(features))
    class_weights = []
    for class_signs in signs.T:
        inputs, targets = features, class_signs
        if np.ptp(class_signs) == 0:
            # liblinear needs both signs. Negating a row and its sign leaves the loss unchanged.
            factors = np.where(np.arange(len(features)) == 0, -1.0, 1.0)
            inputs, targets = features * factors[:, None], class_signs * factors
        svm = LinearSVC(
            loss="hinge", fit_intercept=False, max_iter=20_000, tol=1e-3, random_state=0
        )
        class_weights.append(svm.fit(inputs, targets, sample_weight=costs).coef_[0])
    return np.array(class_weights).T

"""The default base classifiers. Their `to_step` methods export them for saving."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from vda.classification.shallow.steps import IndexArray, Nearest, Softmax, Step
from vda.core.subspaces import CACHE_CHUNK_ROWS, FeatureMatrix, iterate_chunk_slices


class Logistic(LogisticRegression):
    """Logistic regression whose regularization is invariant to the scale of the features.

    Parameters
    ----------
    cost : float, default=10.0
        Inverse regularization strength, C. It is applied through the sample weights, because
        scikit-learn versions disagree on the parameter's name.
    """

    def __init__(self, cost: float = 10.0) -> None:
        super().__init__(max_iter=1000)
        self.cost = cost

    def fit(
        self, X: FeatureMatrix, y: IndexArray, sample_weight: FeatureMatrix | None = None
    ) -> Self:
        """Fit to the features `X` (N, D) and labels `y` (N,), with `sample_weight` (N,)."""
        mean = X.mean(0)
        chunks = list(iterate_chunk_slices(len(X), CACHE_CHUNK_ROWS))
        squared_norm_sum = sum(np.square(X[chunk] - mean).sum() for chunk in chunks)
        rms_norm = np.sqrt(squared_norm_sum / len(X)) or 1
        scaled = np.empty(X.shape, np.float32)  # The solver is limited by memory bandwidth.
        for chunk in chunks:
            scaled[chunk] = (X[chunk] - mean) / rms_norm
        weights = np.ones(len(X)) if sample_weight is None else sample_weight
        super().fit(scaled, y, self.cost * weights)
        # Fold the centring and scaling into the coefficients.
        self.coef_: FeatureMatrix = self.coef_.astype(float) / rms_norm
        self.intercept_: FeatureMatrix = self.intercept_ - self.coef_ @ mean
        return self

    def to_step(self) -> Step:
        """Return `predict_proba` as a serializable step."""
        # A binary model has no coefficients for its first class, so pad with zeros.
        padding = len(self.classes_) - len(self.coef_)
        weights = np.pad(self.coef_.T, [(0, 0), (padding, 0)])
        return Softmax(weights, np.pad(self.intercept_, (padding, 0)))


class NearestNeighbour(KNeighborsClassifier):
    """A 1-nearest-neighbour classifier whose confidence decreases with distance."""

    def __init__(self) -> None:
        super().__init__(n_neighbors=1, algorithm="brute")

    def fit(self, X: FeatureMatrix, y: IndexArray) -> Self:
        """Store the features `X` (N, D) and labels `y` (N,)."""
        _, class_indices = np.unique(y, return_inverse=True)
        self.nearest_ = Nearest(X, class_indices)
        return super().fit(X, y)

    def predict_proba(self, X: FeatureMatrix) -> FeatureMatrix:
        """Return the (N, K) uncalibrated confidences for `X` (N, D)."""
        return self.nearest_(X)

    def to_step(self) -> Step:
        """Return `predict_proba` as a serializable step."""
        return self.nearest_


class StepClassifier:
    """Wraps a `step` that returns (N, `class_count`) probabilities as a fitted classifier."""

    def __init__(self, step: Step, class_count: int) -> None:
        self.predict_proba = step
        self.classes_ = np.arange(class_count)

    def predict(self, features: FeatureMatrix) -> IndexArray:
        """Return the (N,) class indices of `features` (N, D)."""
        return self.predict_proba(features).argmax(1)

    def to_step(self) -> Step:
        """Return the wrapped step."""
        return self.predict_proba


def convert_to_step(classifier: Any) -> Step:
    """Return a step from features to the class probabilities of the fitted `classifier`.

    The step of a third-party classifier is callable, but not serializable.
    """
    if hasattr(classifier, "to_step"):
        return classifier.to_step()
    return partial(_predict_probabilities, classifier)


def _predict_probabilities(classifier: Any, features: FeatureMatrix) -> FeatureMatrix:
    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(features)
    return (classifier.predict(features)[:, None] == classifier.classes_).astype(float)

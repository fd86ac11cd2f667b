"""Base classes of the shallow estimators: input handling, and a classifier on adapted features."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from vda.classification.shallow.classifiers import Logistic, NearestNeighbour, convert_to_step
from vda.classification.shallow.steps import Chain, IndexArray, Step
from vda.classification.shallow.validation import (
    check_column,
    check_parameters,
    compute_canonical_order,
    find_reordered_columns,
    make_label_mask,
)
from vda.core.subsampling import subsample_by_stride
from vda.core.subspaces import Affine, FeatureMatrix, iterate_chunk_slices

MAX_FEATURES = 10_000  # Most methods allocate a (D, D) matrix.
MAX_PSEUDO_LABELLER_ROWS = 4000  # Source rows that train the pseudo-labeller; empirical.
UNLABELLED = -1  # A class index, not a label: the user's labels may include -1.


@dataclass(frozen=True)
class DomainData:
    """The validated inputs of `Adapter.fit`, with the rows of both domains in canonical order.

    Attributes:
        source: (Ns, Ds) source features.
        labels: (Ns,) indices into the estimator's `classes_`.
        target: (Nt, Dt) target features.
        target_labels: (Nt,) indices into `classes_`, or UNLABELLED.
        sample_weight: (Ns,) weights of the source rows, or None.
        source_ids: (Ns,) indices into `sources_`: the domain of each source row.
        class_count: The length of `classes_`.
    """

    source: FeatureMatrix
    labels: IndexArray
    target: FeatureMatrix
    target_labels: IndexArray
    sample_weight: FeatureMatrix | None
    source_ids: IndexArray
    class_count: int

    @property
    def is_labelled(self) -> NDArray[np.bool_]:
        """(Nt,) mask of the target rows that have a label."""
        return self.target_labels != UNLABELLED

    @property
    def source_masks(self) -> list[NDArray[np.bool_]]:
        """One (Ns,) row mask per source domain."""
        return [self.source_ids == source_id for source_id in np.unique(self.source_ids)]

    def stack_labelled_rows(self) -> tuple[FeatureMatrix, IndexArray]:
        """Return the source rows followed by the labelled target rows, and their class indices."""
        rows = np.vstack([self.source, self.target[self.is_labelled]])
        return rows, np.r_[self.labels, self.target_labels[self.is_labelled]]


class Adapter(ClassifierMixin, BaseEstimator, ABC):
    """Base class: `fit(X, y, X_target=...)`, then `predict` on rows of the target domain.

    A subclass implements `_fit`, and `_get_target_transform` if it transforms the features.
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(("X_target", "y_target", "sources"), True)
    needs_target_labels: ClassVar[bool] = False
    supports_sample_weight: ClassVar[bool] = True
    needs_same_features: ClassVar[bool] = True  # False for heterogeneous domain adaptation.
    max_rows: ClassVar[int | None] = None  # Per domain, where time or memory grows steeply.

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        X_target: ArrayLike | None = None,
        y_target: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        sources: ArrayLike | None = None,
    ) -> Self:
        """Fit a classifier for the target domain, and return the estimator.

        Args:
            X: (Ns, Ds) source features.
            y: (Ns,) source labels.
            X_target: (Nt, Dt) target features. Required.
            y_target: (Nt,) target labels, with None or NaN for an unlabelled row.
            sample_weight: (Ns,) non-negative weights of the source rows.
            sources: (Ns,) name of each source row's domain, for multi-source methods.
        """
        check_parameters(type(self).__name__, self.get_params(deep=False))
        self._fit(self._prepare_data(X, y, X_target, y_target, sample_weight, sources))
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the (N,) predicted labels of the target rows `X` (N, Dt)."""
        class_indices = self._call_classifier("predict", X)
        return self.classes_[class_indices]

    @available_if(lambda self: self._has_probabilities())
    def predict_proba(self, X: ArrayLike) -> FeatureMatrix:
        """Return the (N, K) probabilities of `classes_` for the target rows `X` (N, Dt)."""
        # `classifier_` may have been fitted on a subset of the classes.
        subset_probabilities = self._call_classifier("predict_proba", X)
        probabilities = np.zeros((len(subset_probabilities), len(self.classes_)))
        probabilities[:, self.classifier_.classes_] = subset_probabilities
        return probabilities

    def to_step(self) -> Step:
        """Return the fitted model as a `Step` from (N, Dt) target rows to (N, K) confidences."""
        return Chain([self._get_target_transform(), convert_to_step(self.classifier_)])

    @abstractmethod
    def _fit(self, data: DomainData) -> None:
        """Set `classifier_`, which predicts class indices from `_transform_target`'s output."""

    def _get_target_transform(self) -> Step:
        """Return the step from target rows to the input of `classifier_`."""
        return Chain()

    def _transform_target(self, features: FeatureMatrix) -> FeatureMatrix:
        return self._get_target_transform()(features)

    def _has_probabilities(self) -> bool:
        return hasattr(self._get_base_classifier(), "predict_proba")

    def _call_classifier(self, method_name: str, X: ArrayLike) -> NDArray[Any]:
        """Call a method of `classifier_` on the transformed rows, in chunks to bound memory."""
        features = self._validate_target_rows(X)
        method = getattr(self.classifier_, method_name)
        chunks = (features[chunk] for chunk in iterate_chunk_slices(len(features)))
        return np.concatenate([method(self._transform_target(chunk)) for chunk in chunks])

    def _validate_target_rows(self, X: ArrayLike) -> FeatureMatrix:
        check_is_fitted(self, "classifier_")
        return validate_data(self, X, reset=False, dtype=np.float64)

    def _build_default_classifier(self) -> Any:
        return Logistic()

    def _get_base_classifier(self) -> Any:
        classifier = getattr(self, "classifier", None)
        return self._build_default_classifier() if classifier is None else classifier

    def _train_base_classifier(
        self, features: FeatureMatrix, labels: IndexArray, weights: FeatureMatrix | None = None
    ) -> Any:
        """Return a clone of the base classifier, fitted with `weights` as its sample weights."""
        if len(np.unique(labels)) == 1:  # Most classifiers reject a single class.
            return NearestNeighbour().fit(features[:1], labels[:1])
        classifier = clone(self._get_base_classifier())
        if weights is None:
            return classifier.fit(features, labels)
        final_estimator, prefix = _find_final_estimator(classifier)
        if not has_fit_parameter(final_estimator, "sample_weight"):
            raise ValueError(
                f"{type(self).__name__} needs sample weights, which "
                f"{type(final_estimator).__name__} does not support. "
                "Choose a classifier whose fit method takes sample_weight."
            )
        # Metadata routing would reject a prefixed parameter name.
        with config_context(enable_metadata_routing=False):
            return classifier.fit(features, labels, **{f"{prefix}sample_weight": weights})

    def _predict_pseudo_labels(
        self, source: FeatureMatrix, target: FeatureMatrix, data: DomainData
    ) -> IndexArray:
        """Return a class index per target row: its label if it has one, else a prediction.

        The source is subsampled, keeping every class, so that time stays linear in the number of
        rows even with a nearest-neighbour classifier.
        """
        subsample = subsample_by_stride(np.arange(len(source)), MAX_PSEUDO_LABELLER_ROWS)
        _, first_row_per_class = np.unique(data.labels, return_index=True)
        indices = np.union1d(subsample, first_row_per_class)
        classifier = self._train_base_classifier(source[indices], data.labels[indices])
        return np.where(data.is_labelled, data.target_labels, classifier.predict(target))

    def _fit_classifier(
        self, adapted_source: FeatureMatrix, data: DomainData, weights: FeatureMatrix | None = None
    ) -> None:
        """Fit `classifier_` to `adapted_source` with `weights`, and to the labelled target rows."""
        if data.sample_weight is not None:
            weights = data.sample_weight if weights is None else weights * data.sample_weight
        features, labels = adapted_source, data.labels
        if labelled_count := int(data.is_labelled.sum()):
            features = np.vstack([features, self._transform_target(data.target[data.is_labelled])])
            labels = np.r_[labels, data.target_labels[data.is_labelled]]
            if weights is not None:
                weights = np.r_[weights, np.full(labelled_count, weights.mean())]
        self.classifier_ = self._train_base_classifier(features, labels, weights)

    def _prepare_data(
        self, X: Any, y: Any, X_target: Any, y_target: Any, sample_weight: Any, sources: Any
    ) -> DomainData:
        """Validate and sort the arguments of `fit`, and set `classes_` and `sources_`."""
        source, target = self._validate_features(X, X_target)
        self._source_feature_count = source.shape[1]
        self.classes_, labels = self._encode_source_labels(y, len(source))
        target_labels = self._encode_target_labels(y_target, len(target))
        weights = self._validate_sample_weight(sample_weight, len(source))
        if sources is None:
            sources = np.zeros_like(labels)
        self.sources_, source_ids = np.unique(
            check_column(sources, len(source), "sources", "X"), return_inverse=True
        )

        source_order = compute_canonical_order(source, labels, source_ids, weights)
        target_order = compute_canonical_order(target, target_labels)
        self._source_order = source_order
        return DomainData(
            source=source[source_order],
            labels=labels[source_order],
            target=target[target_order],
            target_labels=target_labels[target_order],
            sample_weight=None if weights is None else weights[source_order],
            source_ids=source_ids[source_order],
            class_count=len(self.classes_),
        )

    def _restore_source_order(self, values: FeatureMatrix) -> FeatureMatrix:
        """Reorder per-source-row `values` from canonical order to the caller's order."""
        return values[np.argsort(self._source_order)]

    def _validate_features(self, X: Any, X_target: Any) -> tuple[FeatureMatrix, FeatureMatrix]:
        name = type(self).__name__
        if X_target is None:
            raise ValueError(f"{name}.fit needs X_target, the rows of the target domain")
        source = check_array(X, dtype=np.float64, input_name="X", estimator=name)
        target = check_array(X_target, dtype=np.float64, input_name="X_target", estimator=name)
        if self.needs_same_features:
            if source.shape[1] != target.shape[1]:
                raise ValueError(
                    f"{name}: X has {source.shape[1]} features, but X_target has {target.shape[1]}"
                )
            column_names = (list(getattr(table, "columns", ())) for table in (X, X_target))
            if reordered := find_reordered_columns(*column_names):
                raise ValueError(
                    f"{name}: X and X_target have the column {reordered[0]!r} at different indices"
                )
        feature_count = max(source.shape[1], target.shape[1])
        if feature_count > MAX_FEATURES:
            raise ValueError(
                f"{name} supports at most {MAX_FEATURES:,} features, got {feature_count:,}"
            )
        row_count = max(len(source), len(target))
        if self.max_rows and row_count > self.max_rows:
            raise ValueError(
                f"{name} supports at most {self.max_rows:,} rows per domain, got {row_count:,}. "
                "Subsample the rows, or use SA, CORAL, TCA, JDA, KLIEP or mSDA."
            )
        # Records the target's feature count and column names, which `predict` checks.
        validate_data(self, X_target, skip_check_array=True)
        return source, target

    def _encode_source_labels(self, y: Any, row_count: int) -> tuple[NDArray[Any], IndexArray]:
        """Return the sorted classes of `y`, and each row's index into them."""
        labels = None if y is None else check_column(y, row_count, "y", "X")
        if labels is None or not make_label_mask(np.asarray(y, object).ravel()).all():
            raise ValueError(f"{type(self).__name__}: y needs a label for every row of X")
        if labels.dtype == object:
            labels = np.array(labels.tolist())
        check_classification_targets(labels)
        return np.unique(labels, return_inverse=True)

    def _encode_target_labels(self, y_target: Any, row_count: int) -> IndexArray:
        """Return each target row's index into `classes_`, or UNLABELLED."""
        name = type(self).__name__
        labels = np.full(row_count, None) if y_target is None else np.asarray(y_target, object)
        labels = check_column(labels, row_count, "y_target", "X_target")
        is_labelled = make_label_mask(labels)
        class_to_index = {label: index for index, label in enumerate(self.classes_.tolist())}
        if unknown := [label for label in labels[is_labelled] if label not in class_to_index]:
            raise ValueError(
                f"{name}: y_target has the label {unknown[0]!r}, which is not in y. "
                "Mark an unlabelled row with None or NaN."
            )
        if self.needs_target_labels and not is_labelled.any():
            raise ValueError(f"{name} needs at least one target label in y_target")
        class_indices = np.full(row_count, UNLABELLED)
        class_indices[is_labelled] = [class_to_index[label] for label in labels[is_labelled]]
        return class_indices

    def _validate_sample_weight(self, sample_weight: Any, row_count: int) -> FeatureMatrix | None:
        if sample_weight is None:
            return None
        name = type(self).__name__
        weights = check_column(sample_weight, row_count, "sample_weight", "X")
        if not self.supports_sample_weight:
            raise ValueError(f"{name} does not support sample_weight: it sets per-row costs itself")
        weights = check_array(
            weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
        )
        if weights.min() < 0 or not weights.any():
            raise ValueError(f"{name}: sample_weight must be non-negative and not all zero")
        return weights


class FeatureAdapter(Adapter):
    """An estimator that maps both domains to a common feature space and classifies there."""

    def transform(
        self, X: ArrayLike, domain: Literal["source", "target"] = "target"
    ) -> FeatureMatrix:
        """Map the rows `X` (N, D) of `domain` to the common feature space, as (N, D')."""
        if domain == "target":
            return self._transform_target(self._validate_target_rows(X))
        if domain != "source":
            raise ValueError(f"domain must be 'source' or 'target', got {domain!r}")
        check_is_fitted(self, "classifier_")
        features = check_array(X, dtype=np.float64, input_name="X")
        if features.shape[1] != self._source_feature_count:
            raise ValueError(
                f"X has {features.shape[1]} features, "
                f"but the source has {self._source_feature_count}"
            )
        return self._transform_source(features)

    def fit_transform(self, X: ArrayLike, y: ArrayLike, **fit_params: Any) -> FeatureMatrix:
        """Call `fit`, and return the adapted source `X`, on which later `Pipeline` steps train."""
        return self.fit(X, y, **fit_params).transform(X, "source")

    @abstractmethod
    def _fit_transforms(self, data: DomainData) -> None:
        """Set the attributes that `_transform_source` and `_get_target_transform` use."""

    def _transform_source(self, features: FeatureMatrix) -> FeatureMatrix:
        return self._transform_target(features)

    def _fit(self, data: DomainData) -> None:
        self._fit_transforms(data)
        self._fit_classifier(self._transform_source(data.source), data)


class LinearAligner(FeatureAdapter):
    """A `FeatureAdapter` whose maps are affine and unsupervised, so fold into a linear layer."""

    @abstractmethod
    def align(self, source: FeatureMatrix, target: FeatureMatrix) -> tuple[Affine, Affine]:
        """Return the maps of `source` (Ns, D) and `target` (Nt, D) to the common space."""

    def _fit_transforms(self, data: DomainData) -> None:
        self.source_map_, self.target_map_ = self.align(data.source, data.target)

    def _transform_source(self, features: FeatureMatrix) -> FeatureMatrix:
        return self.source_map_(features)

    def _get_target_transform(self) -> Step:
        return self.target_map_


def _find_final_estimator(estimator: Any) -> tuple[Any, str]:
    """Return the estimator inside nested pipelines and searches, and its fit-parameter prefix."""
    prefix = ""
    while isinstance(estimator, Pipeline | GridSearchCV | RandomizedSearchCV):
        if isinstance(estimator, Pipeline):
            step_name, estimator = estimator.steps[-1]
            prefix += f"{step_name}__"
        else:
            estimator = estimator.estimator
    return estimator, prefix

"""Fit a shallow method, selected by name, on standardized features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vda.classification.shallow.base import UNLABELLED, Adapter, FeatureAdapter
from vda.classification.shallow.names import METHODS
from vda.classification.shallow.saved import FeatureExtraction, ShallowClassifier
from vda.classification.shallow.steps import Chain, IndexArray, Scaled
from vda.classification.shallow.validation import compute_canonical_order
from vda.core.subsampling import subsample_uniformly
from vda.core.subspaces import FeatureMatrix
from vda.data.samples import Samples

UNSERIALIZABLE_PARAMETERS = {"classifier", "estimator"}  # Their values are Python objects.


class AdaptationTask(NamedTuple):
    """The features and class indices of one adaptation problem."""

    source: FeatureMatrix  # (Ns, Ds)
    labels: IndexArray  # (Ns,)
    sources: IndexArray  # (Ns,) index of each row's source domain
    target: FeatureMatrix  # (Nt, Dt)
    target_labels: IndexArray  # (Nt,) class index, or UNLABELLED

    def subsample(self, row_count: int) -> "AdaptationTask":
        """Return about `row_count` rows per domain, with every class, independent of row order."""
        if max(len(self.source), len(self.target)) <= row_count:
            return self
        # Sort first: in a file whose classes alternate, every nth row could be of one class.
        source_order = compute_canonical_order(self.source, self.labels, self.sources)
        _, first_per_class = np.unique(self.labels[source_order], return_index=True)
        source_indices = np.union1d(
            subsample_uniformly(source_order, row_count), source_order[first_per_class]
        )
        target_order = compute_canonical_order(self.target, self.target_labels)
        is_labelled = self.target_labels[target_order] != UNLABELLED
        target_indices = np.r_[
            subsample_uniformly(target_order[~is_labelled], row_count),
            subsample_uniformly(target_order[is_labelled], row_count),
        ]
        return AdaptationTask(
            source=self.source[source_indices],
            labels=self.labels[source_indices],
            sources=self.sources[source_indices],
            target=self.target[target_indices],
            target_labels=self.target_labels[target_indices],
        )


class FittedClassifier(ShallowClassifier):
    """A `ShallowClassifier` that is fitted on construction.

    Unlike a loaded one, it keeps its estimator, so it can also embed the source.

    Args:
        classes: The class names, in the order of the class indices.
        method: A key of `METHODS`.
        task: The training data.
        parameters: Constructor parameters of the estimator.
        extraction: How target samples are converted to features.
        device: The device that runs the backbone, if there is one.
    """

    def __init__(
        self,
        classes: list[str],
        method: str,
        task: AdaptationTask,
        parameters: Mapping[str, Any] = {},
        extraction: FeatureExtraction = FeatureExtraction(),  # noqa: B008 (it is frozen)
        device: str = "auto",
    ) -> None:
        self.task = task
        self.estimator = _build_estimator(method, parameters)
        # Per-domain standardization is itself an adaptation, so the baseline uses joint statistics.
        # Source statistics alone would amplify a feature that varies only in the target.
        if method == "none" and task.source.shape[1] == task.target.shape[1]:
            joint_scaler = fit_standard_scaler(np.vstack([task.source, task.target]))
            self.source_scaler = self.target_scaler = joint_scaler
        else:
            self.source_scaler = fit_standard_scaler(task.source)
            self.target_scaler = fit_standard_scaler(task.target)
        self.estimator.fit(
            self.source_scaler(task.source),
            task.labels,
            X_target=self.target_scaler(task.target),
            y_target=np.where(task.target_labels == UNLABELLED, np.nan, task.target_labels),
            sources=task.sources,
        )
        step = Chain([self.target_scaler, self.estimator.to_step()])
        super().__init__(classes, extraction, task.target.shape[1], step, device)

    def embed_domains(
        self, source: Samples, target_features: FeatureMatrix, count: int
    ) -> tuple[FeatureMatrix, FeatureMatrix]:
        first_source = self.task.source[: len(source)]
        source_rows = self.source_scaler(subsample_uniformly(first_source, count))
        target_rows = self.target_scaler(subsample_uniformly(target_features, count))
        if isinstance(self.estimator, FeatureAdapter) and len(self.estimator.sources_) == 1:
            source_rows = self.estimator.transform(source_rows, "source")
            target_rows = self.estimator.transform(target_rows, "target")
        return source_rows, target_rows


def fit_standard_scaler(features: FeatureMatrix) -> Scaled:
    """Return the step that standardizes `features` (N, D). It maps constant columns to 0."""
    is_varying = np.ptp(features, axis=0) > 0
    return Scaled(features.mean(0), np.where(is_varying, features.std(0), np.inf))


def _build_estimator(method: str, parameters: Mapping[str, Any]) -> Adapter:
    if unserializable := UNSERIALIZABLE_PARAMETERS & {key.split("__")[0] for key in parameters}:
        raise ValueError(f"a model with a custom {unserializable.pop()} cannot be saved")
    estimator = METHODS[method]()
    valid_names = set(estimator.get_params())
    if unknown_names := set(parameters) - valid_names:
        expected = ", ".join(sorted(valid_names - UNSERIALIZABLE_PARAMETERS)) or "none"
        raise ValueError(
            f"{method} has no parameter {unknown_names.pop()!r}. Its parameters are: {expected}."
        )
    return estimator.set_params(**parameters)

"""Unsupervised selection of a shallow method, for `--method auto`."""

from collections.abc import Callable, Mapping

import numpy as np
from sklearn.neighbors import kneighbors_graph

from vda.classification.shallow.fitting import AdaptationTask, FittedClassifier, fit_standard_scaler
from vda.classification.shallow.steps import IndexArray
from vda.core.subspaces import FeatureMatrix, compute_principal_axes, normalize_rows

CANDIDATE_METHODS = "none", "coral", "msda", "jda", "dscm"
# These four values are empirical.
MAX_ROWS = 1500  # Per domain, in the subsample that the candidates are compared on.
PCA_COMPONENTS = 50  # Dimension of the space in which neighbours are searched.
NEIGHBOUR_COUNT = 5
MIN_GAIN = 1.0  # Percentage points of agreement by which a method must exceed "none".


def compute_neighbour_agreements(
    classes: list[str],
    task: AdaptationTask,
    get_model: Callable[[str], FittedClassifier] | None = None,
) -> dict[str, float]:
    """Score the candidate methods by how often neighbouring target rows get the same class.

    All candidates use the same neighbours, so none is scored in a space that it has learned.

    Args:
        classes: The class names.
        task: The training data.
        get_model: Returns a method's model, fitted on all of `task`. It lets the caller reuse the
            models when `task` is too small to be subsampled.

    Returns:
        Cohen's kappa in percent, by method name.
    """
    subsample = task.subsample(MAX_ROWS)
    neighbour_indices = _find_neighbours(subsample.target)
    scores = {}
    for method in CANDIDATE_METHODS:
        if get_model and subsample is task:
            model = get_model(method)
        else:
            model = FittedClassifier(classes, method, subsample)
        predictions = model.predict_proba(subsample.target).argmax(1)
        scores[method] = round(100 * compute_cohen_kappa(predictions, neighbour_indices), 2)
    return scores


def select_method(scores: Mapping[str, float]) -> str:
    """Return the method with the highest of `scores`, after adding MIN_GAIN to that of "none"."""
    return max(scores, key=lambda method: scores[method] + (MIN_GAIN if method == "none" else 0))


def compute_cohen_kappa(predictions: IndexArray, neighbour_indices: IndexArray) -> float:
    """Return Cohen's kappa between `predictions` (N,) and those at `neighbour_indices` (N, k).

    Kappa corrects for chance, so a constant prediction scores 0.
    """
    chance_agreement = np.square(np.bincount(predictions) / len(predictions)).sum()
    if chance_agreement == 1:
        return 0.0
    agreement = (predictions[neighbour_indices] == predictions[:, None]).mean()
    return float((agreement - chance_agreement) / (1 - chance_agreement))


def _find_neighbours(features: FeatureMatrix) -> IndexArray:
    """Return each row's (N, k) nearest neighbours, by cosine distance after PCA."""
    row_count = len(features)
    if row_count == 1:
        return np.zeros((1, 1), int)
    standardized = fit_standard_scaler(features)(features)
    _, axes = compute_principal_axes(standardized, PCA_COMPONENTS)
    points = normalize_rows(standardized @ axes)
    graph = kneighbors_graph(points, min(NEIGHBOUR_COUNT, row_count - 1))
    return graph.indices.reshape(row_count, -1)

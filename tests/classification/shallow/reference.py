"""Test data and dense reference implementations, for checking methods against their papers."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import pdist
from sklearn.neighbors import kneighbors_graph

from vda.core.subspaces import normalize_rows

SOURCE_COUNT, TARGET_COUNT = 30, 24
ROW_COUNT = SOURCE_COUNT + TARGET_COUNT
LABELLED_COUNT = 9  # The first target rows, whose labels the supervised methods receive.

SOURCE_LABELS = np.arange(SOURCE_COUNT) % 3
TARGET_LABELS = np.arange(TARGET_COUNT) % 3
PARTIAL_TARGET_LABELS = np.where(np.arange(TARGET_COUNT) < LABELLED_COUNT, TARGET_LABELS, np.nan)


def _generate_domains():
    """Return three Gaussian classes in six dimensions, with a linear shift between the domains."""
    rng, class_means = np.random.default_rng(0), 2 * np.eye(3, 6)
    source = class_means[SOURCE_LABELS] + rng.normal(0, 1, (SOURCE_COUNT, 6))
    target = class_means[TARGET_LABELS] + rng.normal(0.3, 1, (TARGET_COUNT, 6))
    return source * np.linspace(1.5, 0.5, 6), target @ (np.eye(6) + rng.normal(0, 0.2, (6, 6)))


SOURCE, TARGET = _generate_domains()
UNIT_ROWS = normalize_rows(np.vstack([SOURCE, TARGET]))


def make_problem():
    """Return (source, y, target, y_target): three classes, with the target scaled and shifted."""
    rng, class_means = np.random.default_rng(0), 3 * np.eye(3, 8)
    y, y_target = np.arange(90) % 3, np.arange(75) % 3
    source = class_means[y] + rng.normal(0, 0.6, (90, 8))
    target = 1.2 * (class_means[y_target] + rng.normal(0, 0.6, (75, 8))) + 0.3
    return source, y, target, y_target


def compute_pca_basis(features, component_count):
    return np.linalg.svd(features - features.mean(0))[2][:component_count].T


def fit_and_embed(estimator, target=TARGET, y_target=None):
    """Fit `estimator`, and return the transformed rows of SOURCE and then of `target`."""
    estimator.fit(SOURCE, SOURCE_LABELS, target, y_target)
    return np.vstack([estimator.transform(SOURCE, "source"), estimator.transform(target)])


def assert_same_distances(actual, expected, tolerance=1e-6):
    """Compare two embeddings by their pairwise distances, which ignore the signs of the axes."""
    assert pdist(actual) == pytest.approx(pdist(expected), abs=tolerance)


def compute_mmd_matrix(pseudo_labels=None):
    """Return the MMD matrix of Long et al. 2013, with per-class terms if given `pseudo_labels`."""
    vector = np.r_[
        np.full(SOURCE_COUNT, 1 / SOURCE_COUNT), np.full(TARGET_COUNT, -1 / TARGET_COUNT)
    ]
    matrix = np.outer(vector, vector) * 3
    for label in [] if pseudo_labels is None else np.unique(pseudo_labels):
        source_mask, target_mask = label == SOURCE_LABELS, label == pseudo_labels
        vector = np.r_[source_mask / source_mask.sum(), target_mask / -target_mask.sum()]
        matrix += np.outer(vector, vector)
    return matrix / np.linalg.norm(matrix)


def compute_graph_laplacian(features, neighbour_count):
    graph = kneighbors_graph(features, neighbour_count).toarray()
    graph = np.maximum(graph, graph.T)
    return np.eye(len(features)) - graph / np.sqrt(np.outer(graph.sum(0), graph.sum(0)))


def compute_l2_penalty(weights):
    return weights @ weights / 2


def solve_svm_primal(compute_penalty, compute_scores, signs, cost, weight_count, constraints=()):
    """Minimize compute_penalty(w) + cost * hinge loss, with one slack variable per score."""

    def compute_objective(variables):
        return compute_penalty(variables[:weight_count]) + cost * variables[weight_count:].sum()

    def compute_margin_surplus(variables):
        weights, slacks = variables[:weight_count], variables[weight_count:]
        return signs.ravel() * compute_scores(weights).ravel() - 1 + slacks

    result = minimize(
        compute_objective,
        np.r_[np.zeros(weight_count), np.ones(signs.size)],
        method="SLSQP",
        bounds=[(None, None)] * weight_count + [(0, None)] * signs.size,
        constraints=[{"type": "ineq", "fun": compute_margin_surplus}, *constraints],
        options={"ftol": 1e-10, "maxiter": 500},
    )
    return result.x[:weight_count]

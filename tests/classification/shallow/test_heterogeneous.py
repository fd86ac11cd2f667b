"""DAMA and HFA against dense solutions, on a target with fewer features than the source."""

import numpy as np
import pytest
import scipy.linalg

from tests.classification.shallow.reference import (
    LABELLED_COUNT,
    PARTIAL_TARGET_LABELS,
    SOURCE,
    SOURCE_COUNT,
    SOURCE_LABELS,
    TARGET,
    TARGET_LABELS,
    assert_same_distances,
    compute_graph_laplacian,
    compute_l2_penalty,
    fit_and_embed,
    solve_svm_primal,
)
from vda.classification import DAMA, HFA
from vda.classification.shallow.steps import Centred
from vda.core.subspaces import normalize_rows

NARROW_TARGET = TARGET[:, :4]


def test_dama_matches_dense_graph_solution():
    domains = [
        (domain - domain.mean(0)) / domain.var(0, ddof=1).sum() ** 0.5
        for domain in (SOURCE, NARROW_TARGET)
    ]
    features = scipy.linalg.block_diag(*domains)
    labels = np.r_[SOURCE_LABELS, PARTIAL_TARGET_LABELS]
    source_weights = np.full(SOURCE_COUNT, 0.5 / SOURCE_COUNT)
    weights = np.r_[source_weights, np.isfinite(PARTIAL_TARGET_LABELS) * 0.5 / LABELLED_COUNT]
    is_same_class = labels[:, None] == labels
    graphs = [np.outer(weights, weights) * mask for mask in (is_same_class, ~is_same_class)]
    within_class, between_class = (np.diag(graph.sum(0)) - graph for graph in graphs)
    neighbour_laplacian = scipy.linalg.block_diag(
        *(compute_graph_laplacian(domain, 4) / len(domain) for domain in domains)
    )
    cost = features.T @ (3 * within_class + neighbour_laplacian) @ features + 0.001 * np.eye(10)
    _, vectors = scipy.linalg.eigh(features.T @ between_class @ features, cost)

    estimator = DAMA(n_axes=30, smoothness=1, n_neighbors=4, regularization=0.01)
    actual = fit_and_embed(estimator, NARROW_TARGET, PARTIAL_TARGET_LABELS)
    assert_same_distances(actual, features @ normalize_rows(vectors[:, -2:].T).T)


def test_hfa_is_svm_on_augmented_features_within_budget():
    estimator = HFA(budget=4).fit(SOURCE, SOURCE_LABELS, NARROW_TARGET, PARTIAL_TARGET_LABELS)
    features = scipy.linalg.block_diag(
        *(Centred.from_features(domain)(domain) for domain in (SOURCE, NARROW_TARGET))
    )
    augmented = np.hstack([features @ estimator.projection_, features])
    signs = np.where(np.r_[SOURCE_LABELS, TARGET_LABELS[:LABELLED_COUNT]] == 0, 1, -1)
    labelled = augmented[: len(signs)]
    weights = solve_svm_primal(compute_l2_penalty, labelled.dot, signs, 1, augmented.shape[1])
    assert np.square(estimator.projection_).sum() == pytest.approx(4)
    actual = estimator.decision_function(NARROW_TARGET)[:, 0]
    assert actual == pytest.approx(augmented[SOURCE_COUNT:] @ weights, abs=0.02)

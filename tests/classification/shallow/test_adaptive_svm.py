"""The adaptive SVMs against a general solver of their primal problems."""

import numpy as np
import pytest

from tests.classification.shallow.reference import (
    LABELLED_COUNT,
    PARTIAL_TARGET_LABELS,
    SOURCE,
    SOURCE_LABELS,
    TARGET,
    TARGET_LABELS,
    compute_l2_penalty,
    make_problem,
    solve_svm_primal,
)
from vda.classification import ASVM, DASVM, MMDT, PMTSVM, SourceOnly
from vda.classification.shallow.steps import Centred
from vda.core.subspaces import normalize_rows

PREPROCESSING = Centred.from_features(SOURCE)
WEIGHT_COUNT = SOURCE.shape[1] + 1  # With the bias.


@pytest.fixture(scope="module")
def source_weights():
    """The source SVM of class 0."""
    signs = np.where(SOURCE_LABELS == 0, 1, -1)
    return solve_svm_primal(compute_l2_penalty, PREPROCESSING(SOURCE).dot, signs, 1, WEIGHT_COUNT)


def assert_solves_target_primal(estimator, compute_penalty, constraints=()):
    """Compare the scores of class 0 with those of the optimal SVM on the labelled target rows."""
    features = PREPROCESSING(TARGET[:LABELLED_COUNT])
    signs = np.where(TARGET_LABELS[:LABELLED_COUNT] == 0, 1, -1)
    weights = solve_svm_primal(
        compute_penalty, features.dot, signs, estimator.C_target, WEIGHT_COUNT, constraints
    )
    estimator.fit(SOURCE, SOURCE_LABELS, TARGET, PARTIAL_TARGET_LABELS)
    actual = estimator.decision_function(TARGET)[:, 0]
    assert actual == pytest.approx(PREPROCESSING(TARGET) @ weights, abs=0.02)


def test_a_svm_minimizes_primal(source_weights):
    assert_solves_target_primal(
        ASVM(C=1, C_target=2), lambda weights: compute_l2_penalty(weights - source_weights)
    )


def test_pmt_svm_minimizes_primal(source_weights):
    [direction] = normalize_rows(source_weights[None])
    orthogonal_projector = np.eye(WEIGHT_COUNT) - np.outer(direction, direction)
    acute_angle = {
        "type": "ineq",
        "fun": lambda variables: variables[:WEIGHT_COUNT] @ source_weights,
    }
    assert_solves_target_primal(
        PMTSVM(C=1, C_target=2, regularization=5),
        lambda weights: compute_l2_penalty(weights) + 5 * weights @ orthogonal_projector @ weights,
        [acute_angle],
    )


def test_mmdt_map_minimizes_primal():
    target = TARGET[:, :3]
    estimator = MMDT().fit(SOURCE, SOURCE_LABELS, target, PARTIAL_TARGET_LABELS)
    features = Centred.from_features(target)(target[:LABELLED_COUNT])
    signs = 2 * np.eye(3)[TARGET_LABELS[:LABELLED_COUNT]] - 1

    def compute_scores(map_entries):
        return features @ map_entries.reshape(4, WEIGHT_COUNT) @ estimator.hyperplanes_

    expected = solve_svm_primal(compute_l2_penalty, compute_scores, signs, 1, 4 * WEIGHT_COUNT)
    assert estimator.transform_.ravel() == pytest.approx(expected, abs=2e-3)


def test_dasvm_adapts_to_rotated_target():
    y = np.arange(200) % 2
    source = np.c_[2 * y - 1, np.zeros(200)] + np.random.default_rng(0).normal(0, 0.25, (200, 2))
    target = source @ np.array([[0.26, 0.97], [-0.97, 0.26]])  # A rotation by 75 degrees.
    assert SourceOnly().fit(source, y, target).score(target, y) < 0.9
    assert DASVM().fit(source, y, target).score(target, y) > 0.98


def test_a_svm_accepts_source_domain_of_one_row():
    source, y, target, y_target = make_problem()
    estimator = ASVM().fit(source, y, target, y_target, sources=np.arange(len(source)) == 0)
    assert estimator.score(target, y_target) > 0.9

"""TrAdaBoost against the algorithm in its paper."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests.classification.shallow.reference import (
    LABELLED_COUNT,
    PARTIAL_TARGET_LABELS,
    SOURCE,
    SOURCE_COUNT,
    SOURCE_LABELS,
    TARGET,
    TARGET_COUNT,
    TARGET_LABELS,
)
from vda.classification import TrAdaBoost


def test_tradaboost_matches_reference_votes():
    round_count = 4
    features = np.vstack([SOURCE, TARGET[:LABELLED_COUNT]])
    labels = np.r_[SOURCE_LABELS, TARGET_LABELS[:LABELLED_COUNT]]
    weights, votes = np.ones(len(features)), np.zeros((TARGET_COUNT, 3))
    classifier = LogisticRegression(tol=1e-9)
    source_beta = 1 / (1 + np.sqrt(2 * np.log(SOURCE_COUNT) / round_count))
    for round_index in range(round_count):
        classifier.fit(features, labels, weights / weights.mean())
        is_error = classifier.predict(features) != labels
        target_weights = weights[SOURCE_COUNT:]
        error = np.clip(target_weights @ is_error[SOURCE_COUNT:] / target_weights.sum(), 0.01, 0.49)
        beta = error / (1 - error)
        weights *= np.repeat([source_beta, 1 / beta], [SOURCE_COUNT, LABELLED_COUNT]) ** is_error
        if round_index >= round_count // 2:
            votes -= np.log(beta) * np.eye(3)[classifier.predict(TARGET)]
    estimator = TrAdaBoost(round_count, classifier)
    estimator.fit(SOURCE, SOURCE_LABELS, TARGET, PARTIAL_TARGET_LABELS)
    assert estimator.predict_proba(TARGET) == pytest.approx(votes / votes.sum(1, keepdims=True))

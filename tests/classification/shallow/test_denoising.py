"""Marginalized denoising against regression on explicitly corrupted copies."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests.classification.shallow.reference import (
    ROW_COUNT,
    SOURCE,
    SOURCE_COUNT,
    SOURCE_LABELS,
    TARGET,
    fit_and_embed,
)
from vda.classification import MSDA, PredictionAdaptation
from vda.classification.shallow.denoising import solve_denoiser
from vda.classification.shallow.steps import Centred


def fit_explicit_denoiser(features, keep_probabilities):
    copies = np.tile(features, (8000, 1))
    corrupted = copies * (np.random.default_rng(0).random(copies.shape) < keep_probabilities)
    return np.linalg.lstsq(corrupted, copies)[0]


def test_denoiser_is_limit_of_explicit_corruption():
    keep_probabilities = np.full(6, 0.6)
    actual = solve_denoiser(SOURCE.T @ SOURCE / SOURCE_COUNT, keep_probabilities, 0)
    assert actual == pytest.approx(fit_explicit_denoiser(SOURCE, keep_probabilities), abs=0.015)


def test_msda_stacks_denoisers():
    hidden = np.vstack([SOURCE, TARGET])
    for _ in range(2):
        hidden = (hidden - hidden.mean(0)) / hidden.var(0).mean() ** 0.5
        weights = solve_denoiser(hidden.T @ hidden / ROW_COUNT, np.full(6, 0.5), 0.01)
        hidden = np.tanh(0.5 * hidden @ weights)
    assert fit_and_embed(MSDA(noise=0.5, n_layers=2, regularization=0.01)) == pytest.approx(hidden)


def test_prediction_adaptation_denoises_predictions_jointly_with_features():
    classifier = LogisticRegression(tol=1e-9).fit(SOURCE, SOURCE_LABELS)
    features = np.hstack([classifier.predict_proba(TARGET), Centred.from_features(TARGET)(TARGET)])
    weights = fit_explicit_denoiser(features, np.r_[np.full(9, 0.5), 1])
    estimator = PredictionAdaptation(noise=0.5, regularization=1e-9, classifier=classifier)
    actual = estimator.fit(SOURCE, SOURCE_LABELS, TARGET).decision_function(TARGET)
    assert actual == pytest.approx((features @ weights)[:, :3], abs=0.02)

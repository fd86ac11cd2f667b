"""The unsupervised score of `--method auto`."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from tests.classification.datasets import LABELS, SAMPLE_COUNT, SOURCE, TARGET
from vda.classification.method_selection import compute_cohen_kappa, compute_neighbour_agreements
from vda.classification.shallow.base import UNLABELLED
from vda.classification.shallow.fitting import AdaptationTask


def test_subsampled_scores_cover_all_classes_in_any_row_order(monkeypatch):
    # In file order, every third row would be of one class. The last row is a class by itself.
    monkeypatch.setattr("vda.classification.method_selection.MAX_ROWS", SAMPLE_COUNT // 3)
    classes = [*"abcd"]
    task = AdaptationTask(
        source=SOURCE,
        labels=np.r_[LABELS[:-1], 3],
        sources=np.zeros_like(LABELS),
        target=TARGET,
        target_labels=np.r_[np.full(SAMPLE_COUNT - 1, UNLABELLED), 3],
    )
    scores = compute_neighbour_agreements(classes, task)
    assert scores["coral"] > 30
    reversed_task = AdaptationTask(*(array[::-1] for array in task))
    assert compute_neighbour_agreements(classes, reversed_task) == scores


def test_cohen_kappa_matches_scikit_learn():
    predictions = np.random.default_rng(0).integers(3, size=60)
    neighbours = np.roll(np.arange(60), 1)
    expected = cohen_kappa_score(predictions, predictions[neighbours])
    assert compute_cohen_kappa(predictions, neighbours[:, None]) == pytest.approx(expected)
    assert compute_cohen_kappa(np.zeros_like(predictions), neighbours[:, None]) == 0

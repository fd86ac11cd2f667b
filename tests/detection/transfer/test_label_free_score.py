"""The label-free score, on predictions whose AP50 and stability have closed forms."""

import numpy as np
import pytest

from vda.data.dataset import DatasetBuilder
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.target_views import TargetPredictions
from vda.detection.transfer.label_free_score import compute_label_free_scores


def make_run(original_width, augmented_width):
    """Return a run with one box of height 10 in each view of one image."""
    views = [
        [Prediction(np.array([[0.0, 0, width, 10]]), np.array([0]), np.array([0.9]))]
        for width in (original_width, augmented_width)
    ]
    return [TargetPredictions(*views)]


def test_score_is_geometric_mean_of_consensus_ap50_and_stability():
    builder = DatasetBuilder("target")
    builder.add_image("0.png", (200, 20))
    runs = {"stable": make_run(100, 100), "unstable": make_run(64, 100), "wrong": make_run(9, 9)}
    scores = compute_label_free_scores(runs, ["stable", "unstable"], builder.build(), ["car"])
    assert scores == {"stable": [100], "unstable": [pytest.approx(100 * 0.64**0.5)], "wrong": [0]}

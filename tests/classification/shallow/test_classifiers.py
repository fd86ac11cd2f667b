"""The default base classifiers."""

import numpy as np
import pytest

from vda.classification.shallow.classifiers import NearestNeighbour


def test_nearest_neighbour_confidence_decreases_with_distance():
    classifier = NearestNeighbour().fit(np.array([[0.0], [3], [9]]), np.array([0, 1, 1]))
    confidences = classifier.predict_proba(np.array([[0], [1], [1.5], [8.0]]))[:, 0]
    assert confidences == pytest.approx([1, 256 / 257, 0.5, 0], abs=1e-6)

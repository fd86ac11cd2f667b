"""ARTL against its kernel formulation."""

import numpy as np
import pytest

from tests.classification.shallow.reference import (
    ROW_COUNT,
    SOURCE,
    SOURCE_COUNT,
    SOURCE_LABELS,
    TARGET,
    TARGET_COUNT,
    UNIT_ROWS,
    compute_graph_laplacian,
    compute_mmd_matrix,
)
from vda.classification import ARTL
from vda.classification.shallow.classifiers import Logistic


def test_artl_matches_kernel_solution():
    kernel = UNIT_ROWS @ UNIT_ROWS.T
    label_indicator = np.diag(np.arange(ROW_COUNT) < SOURCE_COUNT).astype(float)
    one_hot = np.r_[np.eye(3)[SOURCE_LABELS], np.zeros((TARGET_COUNT, 3))]
    laplacian = compute_graph_laplacian(UNIT_ROWS, 4)
    source, target = np.split(UNIT_ROWS, [SOURCE_COUNT])
    pseudo_labels = Logistic().fit(source, SOURCE_LABELS).predict(target)
    for _ in range(2):
        terms = label_indicator + 10 * compute_mmd_matrix(pseudo_labels) + laplacian
        coefficients = np.linalg.solve(terms @ kernel + 0.1 * np.eye(ROW_COUNT), one_hot)
        expected = (kernel @ coefficients)[SOURCE_COUNT:]
        pseudo_labels = expected.argmax(1)
    estimator = ARTL(regularization=0.1, matching=10, smoothness=1, n_neighbors=4, n_rounds=2)
    estimator.fit(SOURCE, SOURCE_LABELS, TARGET)
    assert estimator.decision_function(TARGET) == pytest.approx(expected)

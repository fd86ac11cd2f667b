"""Verdicts on a bootstrap interval."""

import pytest

from vda.evaluation.comparison import classify_gain


@pytest.mark.parametrize(
    ("mean", "low", "high", "expected"),
    [
        (-0.4, -0.9, -0.03, "may hurt"),
        (-0.4, -0.9, -0.08, "hurts"),
        (0.4, 0.04, 0.9, "may help"),
        (-0.02, -0.04, -0.01, "no change"),
    ],
)
def test_verdict_uses_interval_rounded_for_display(mean, low, high, expected):
    assert classify_gain({"mean": mean, "low": low, "high": high}) == expected

"""Class voting, gap filling and smoothing in `track`."""

import numpy as np
import pytest

from tests.evaluation.mot_rows import make_row, track_rows
from vda.video.tracking import offline


@pytest.mark.parametrize("period", [1, 5])
@pytest.mark.parametrize("online", [False, True])
def test_object_with_changing_class_keeps_one_id(tmp_path, period, online):
    labels = [1 if index // period % 3 == 0 else 2 for index in range(30)]
    rows = [make_row(n, label, left=2 * n) for n, label in enumerate(labels, 1)]
    other_class_rows = [make_row(n, 3 - label, 0.2, 2 * n) for n, label in enumerate(labels, 1)]
    tracks = track_rows(tmp_path, rows + other_class_rows, online=online)
    assert (tracks.frames.tolist(), set(tracks.tracks)) == (list(range(1, 31)), {1})
    assert tracks.classes.tolist() == (labels if online else [2] * 30)


def test_gap_filling_does_not_duplicate_object_tracked_as_another_class(tmp_path):
    rows = [make_row(1, 2), *(make_row(n, 1 + n // 5 % 2) for n in range(1, 21))]
    assert track_rows(tmp_path, rows).frames.tolist() == [1, *range(1, 21)]


def test_overlapping_rider_and_bicycle_keep_separate_tracks(tmp_path):
    rider_rows = [make_row(n, 1) for n in (1, 2, 3, 7, 8, 9)]
    bicycle_rows = [make_row(n, 2, top=45) for n in range(4, 10)]
    tracks = track_rows(tmp_path, rider_rows + bicycle_rows)
    assert tracks.frames[tracks.classes == 1].tolist() == list(range(1, 10))
    assert tracks.frames[tracks.classes == 2].tolist() == list(range(4, 10))


def test_batched_smoothing_matches_single_batch(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [make_row(n, left=n + rng.normal()) for n in range(1, 400) if n % 7 > 2]
    expected = track_rows(tmp_path, rows).boxes
    monkeypatch.setattr(offline, "BATCH_ROWS", 50)
    monkeypatch.setattr(offline, "CONTEXT_ROWS", 100)
    assert track_rows(tmp_path, rows).boxes == pytest.approx(expected, abs=0.011)

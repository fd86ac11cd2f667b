"""HOTA, MOTA and IDF1 of track files."""

import contextlib
import io

import numpy as np
import pytest

from tests.evaluation.mot_rows import (
    make_label_rows,
    make_moving_rows,
    make_row,
    write_rows,
    write_sequence,
)
from vda.errors import UserError
from vda.evaluation.tracking import evaluate_tracks
from vda.video.tracking.files import track


def write_random_sequence(rng, sequence_directory, tracks_path):
    """Write crossing pedestrians and distractors, with misses, id switches and empty frames."""
    ground_truth, predictions = [], []
    for object_id, label in enumerate([1] * 8 + [2, 3, 6, 7, 8, 12, 13], 1):
        start, velocity, track_id = rng.uniform(0, 150, 2), rng.normal(0, 3, 2), object_id
        for frame in range(rng.integers(1, 10), rng.integers(20, 41)):
            box = np.r_[start + velocity * frame, 40, 80]
            if frame != 12:
                flag = int(label == 1 and rng.random() > 0.05)
                ground_truth.append((frame, object_id, *box.round(1), flag, label, 1))
            if rng.random() < 0.06:
                track_id += 100
            if frame != 15 and rng.random() > 0.2:
                noisy_box = (box + rng.normal(0, 4, 4)).round(1)
                predictions.append((frame, track_id, *noisy_box, 0.9, -1, -1, -1))
    write_rows(sequence_directory / "gt/gt.txt", ground_truth)
    write_rows(tracks_path, predictions)


@pytest.mark.parametrize("benchmark", ["MOT17", "MOT20"])
def test_tracking_metrics_match_trackeval(tmp_path, benchmark):
    trackeval = pytest.importorskip("trackeval")
    rng, names = np.random.default_rng(0), [f"{benchmark}-0{index}" for index in range(3)]
    labels, tracks = tmp_path / "labels", tmp_path / "trackers/vda/data"
    for name in names:
        write_random_sequence(rng, labels / name, tracks / f"{name}.txt")
    write_rows(tracks / f"{names[2]}.txt", [])
    dataset_config = {
        "GT_FOLDER": str(labels),
        "TRACKERS_FOLDER": str(tmp_path / "trackers"),
        "SKIP_SPLIT_FOL": True,
        "SEQ_INFO": dict.fromkeys(names, 40),
        "BENCHMARK": benchmark,
    }
    evaluator_config = {"PLOT_CURVES": False, "LOG_ON_ERROR": None, "OUTPUT_DETAILED": False}
    with contextlib.redirect_stdout(io.StringIO()):
        results, _ = trackeval.Evaluator(evaluator_config).evaluate(
            [trackeval.datasets.MotChallenge2DBox(dataset_config)],
            [trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity()],
        )
    metrics = evaluate_tracks(labels, tracks)
    assert metrics["switches"] > 0
    for name, actual in (metrics["sequences"] | {"COMBINED_SEQ": metrics}).items():
        families = results["MotChallenge2DBox"]["vda"][name]["pedestrian"]
        expected = families["HOTA"] | families["CLEAR"] | families["Identity"]
        assert actual["switches"] == expected["IDSW"]
        for key in "HOTA", "DetA", "AssA", "MOTA", "IDF1":
            assert actual[key] == pytest.approx(100 * np.mean(expected[key]), abs=0.0051)


def test_tracks_are_false_positives_in_sequence_without_their_class(tmp_path):
    labels, tracks = tmp_path / "labels", tmp_path / "tracks"
    for name, label in ("cars", 3), ("people", 1):
        write_rows(labels / name / "gt/gt.txt", make_label_rows([1, 2], track_id=1, label=label))
        write_rows(tracks / f"{name}.txt", make_moving_rows([1, 2], track_id=1, label=1))
    for classes in ["car"], ["car", "pedestrian"]:
        assert evaluate_tracks(labels, tracks, classes=classes)["classes"]["car"]["DetA"] == 50


def test_metrics_of_long_chain_of_overlapping_tracks(tmp_path):
    frames = range(1, 40_001)
    label_rows = [make_row(frame, score=1, track_id=(frame - 1) // 4) for frame in frames]
    predicted_rows = [make_row(frame, track_id=frame // 4) for frame in frames]
    metrics = evaluate_tracks(
        write_rows(tmp_path / "gt.txt", label_rows),
        write_rows(tmp_path / "tracks.txt", predicted_rows),
    )
    assert (metrics["IDF1"], metrics["switches"], metrics["DetA"]) == (75, 10_000, 100)


def test_invalid_input_raises_specific_errors(tmp_path):
    dataset, output = tmp_path / "dataset", tmp_path / "output"
    sequence = write_sequence(dataset / "a")
    write_sequence(dataset / "b")
    [tracks] = track(sequence, output / "a")
    duplicates = write_rows(tmp_path / "duplicates.txt", make_moving_rows([1, 2, 2], track_id=1))
    for message, labels, results in [
        ("duplicates.txt:3: this track already", sequence, duplicates),
        ("det.txt:1: expected a track's id", sequence, sequence / "det/det.txt"),
        ("Give the labels first", tracks, sequence / "gt/gt.txt"),
        ("has several", dataset, tracks),
        ("no tracks for 'b'", dataset, output),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_tracks(labels, results)
    assert evaluate_tracks(f"{dataset}?sequence=a", output)["HOTA"] == 100

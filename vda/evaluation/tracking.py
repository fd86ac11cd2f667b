"""Evaluate track files against MOTChallenge labels, with that benchmark's preprocessing."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import find_class_indices, format_names, map_class_names
from vda.data.documents import read_text_prefix
from vda.data.formats import TEST_SPLITS, mot, open_parts
from vda.data.formats.base import Part
from vda.data.frames import ALL_FRAMES
from vda.data.numeric_table import ROW_START
from vda.data.result_location import locate_results
from vda.data.segments import get_active_path, has_rows_file
from vda.errors import UserError
from vda.evaluation.average_precision import Metrics, format_table
from vda.evaluation.track_metrics import (
    OverlapGraph,
    TrackBoxes,
    TrackingCounts,
    compute_tracking_metrics,
    count_tracking_matches,
)

log = logging.getLogger(__name__)

TRACKS_FILE_NAME = "tracks.txt"
PEDESTRIAN_CLASS_ID, CROWD_CLASS_ID = 1, 13  # in MOTChallenge's class table
# If a smaller fraction of labelled frames has tracks, --frames was probably omitted. Empirical.
MIN_FRAME_COVERAGE = 0.75


class _MotSequence(NamedTuple):
    """The labels and tracks of one video. A label's score is its flag: 0 means "not evaluated"."""

    name: str
    ground_truth: mot.Rows
    predictions: mot.Rows
    tracks_path: Path
    class_names: Mapping[int, str]  # by class id in `ground_truth`
    distractor_ids: list[int]


class _EvaluatedClass(NamedTuple):
    """One class of the results, and the classes on each side that map to it."""

    name: str
    ground_truth_names: list[str]
    predicted_ids: list[int]


def has_track_ids(labels: str | Path, results: str | Path) -> bool:
    """Return whether `labels` is MOTChallenge ground truth and `results` has track ids."""
    path = locate_results(results).path
    _, label_format, parts, _ = open_parts(labels, TEST_SPLITS)
    if label_format is not mot.FORMAT:
        return False
    if path.is_dir():
        has_single_file = has_rows_file(path / TRACKS_FILE_NAME)
        return has_single_file or any(_find_tracks_file(part, path) for part in parts)
    if get_active_path(path).name == TRACKS_FILE_NAME:
        return True
    if not path.is_file() or not (first_row := ROW_START.search(read_text_prefix(path))):
        return False
    if first_row.start():  # a header may put the id in any column, or omit it
        return path.suffix.lower() != ".json" and bool((mot.read_rows(path).tracks >= 0).any())
    return "-" not in first_row[0]  # detections have the id -1


def evaluate_tracks(
    labels: str | Path,
    tracks: str | Path,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    frames: range = ALL_FRAMES,
) -> Metrics:
    """Compute HOTA, MOTA and IDF1.

    Args:
        labels: A MOTChallenge gt.txt, a sequence directory, or a directory of sequences.
        tracks: A file, or a directory with SEQUENCE/tracks.txt or SEQUENCE.txt for each sequence.
        class_map: New names for classes, applied to both sides.
        classes: The names of classes 1, 2, ... in `tracks`. It may be empty if both sides have
            one class.
        frames: The frame numbers to evaluate, from 1.

    Returns:
        The result of `compute_tracking_metrics` for all data combined. Its keys "sequences" and
        "classes" map each name to the same metrics.
    """
    sequences = _read_sequences(labels, tracks)
    # Classes are collected over all sequences, because a track is a false positive in a sequence
    # that lacks its class.
    labelled_names = _list_labelled_classes(sequences)
    counts: dict[str, dict[str, TrackingCounts]] = {}  # sequence name -> class name -> counts
    for sequence in sequences:
        evaluated_classes = _match_classes(
            labels, labelled_names, sequence.predictions, classes, class_map or {}
        )
        counts[sequence.name] = _count_sequence_matches(sequence, evaluated_classes, frames)

    all_counts = [count for by_class in counts.values() for count in by_class.values()]
    if not sum(count.ground_truth_boxes for count in all_counts):
        raise UserError(f"{labels}: has no labelled object in the selected frames")
    class_names = list(next(iter(counts.values())))
    return compute_tracking_metrics(all_counts) | {
        "sequences": {
            name: compute_tracking_metrics([*by_class.values()])
            for name, by_class in counts.items()
        },
        "classes": {
            name: compute_tracking_metrics([by_class[name] for by_class in counts.values()])
            for name in class_names
        },
    }


def format_tracking_table(metrics: Metrics) -> str:
    """Return `metrics`, a result of `evaluate_tracks`, as a text table.

    Sequences and classes get their own rows only if there are several.
    """
    groups = "sequences", "classes"
    keys = [key for key in metrics if key not in groups]
    rows = [row for group in groups if len(metrics[group]) > 1 for row in metrics[group].items()]
    total_name = "(all)" if rows else next(iter(metrics["classes"]))
    cells = [
        [name, *(format(row[key], "d" if key == "switches" else ".1f") for key in keys)]
        for name, row in [*rows, (total_name, metrics)]
    ]
    return format_table([["", *keys], *cells])


def _get_sequence_name(part: Part) -> str:
    assert part.description
    return part.description.parent.name


def _find_tracks_file(part: Part, directory: Path) -> Path | None:
    name = _get_sequence_name(part)
    candidates = directory / name / TRACKS_FILE_NAME, directory / f"{name}.txt"
    return next(filter(has_rows_file, candidates), None)


def _pair_labels_with_tracks(labels: str | Path, tracks: str | Path) -> list[tuple[Part, Path]]:
    """Return each labelled sequence of `labels`, with its file in `tracks`."""
    _, label_format, parts, _ = open_parts(labels, TEST_SPLITS)
    parts = [part for part in parts if part.labelled]
    if label_format is not mot.FORMAT or not parts:
        raise UserError(f"{labels}: tracking metrics need a MOTChallenge gt.txt, and found none")
    path = locate_results(tracks).path
    single_file = path / TRACKS_FILE_NAME if path.is_dir() else path
    if has_rows_file(single_file):
        if len(parts) > 1:
            raise UserError(f"{single_file} is of one video, but {labels} has several. Choose one.")
        return [(parts[0], single_file)]
    missing = [_get_sequence_name(part) for part in parts if not _find_tracks_file(part, path)]
    if missing:
        raise UserError(
            f"{path}: has no tracks for {format_names(missing)}. Choose with ?sequence=a,b"
        )
    return [(part, file) for part in parts if (file := _find_tracks_file(part, path))]


def _read_sequences(labels: str | Path, tracks: str | Path) -> list[_MotSequence]:
    sequences = []
    for part, path in _pair_labels_with_tracks(labels, tracks):
        ground_truth, predictions = mot.read_rows(part.labels), mot.read_rows(path)
        if ground_truth.has_scores:
            raise UserError(f"{part.labels}: contains tracker results. Give the labels first.")
        class_names, ignored_ids = mot.get_classes(part, ground_truth)
        for rows in ground_truth, predictions:
            rows.table.require(rows.tracks >= 0, "expected a track's id in the second field")
        distractor_ids = [class_id for class_id in ignored_ids if class_id != CROWD_CLASS_ID]
        name = _get_sequence_name(part)
        sequences.append(
            _MotSequence(name, ground_truth, predictions, path, class_names, distractor_ids)
        )
    return sequences


def _list_labelled_classes(sequences: Sequence[_MotSequence]) -> list[str]:
    """Return the names of the classes that have evaluated boxes, or else only "pedestrian"."""
    names = []
    for sequence in sequences:
        rows = sequence.ground_truth
        class_ids = np.unique(rows.classes[rows.scores != 0]).tolist()
        names += [sequence.class_names[class_id] for class_id in class_ids]
    return list(dict.fromkeys(names)) or [mot.CLASSES[PEDESTRIAN_CLASS_ID]]


def _match_classes(
    labels: str | Path,
    labelled_names: list[str],
    predictions: mot.Rows,
    classes: Sequence[str],
    class_map: Mapping[str, str],
) -> list[_EvaluatedClass]:
    """Return the classes that `labelled_names` and `classes` have in common after `class_map`."""
    mapped_names = map_class_names(labelled_names, class_map)
    if not classes:
        predicted_ids = np.unique(predictions.classes).tolist()
        if len(predicted_ids) > 1 or len(mapped_names) > 1:
            raise UserError(
                f"{predictions.table.path} has numeric class ids. Name them in order with "
                f"--classes, as for vda detect. The labels have {format_names(mapped_names)}."
            )
        return [_EvaluatedClass(mapped_names[0], labelled_names, predicted_ids)]
    predictions.require_classes(len(classes))
    # Both index `mapped_names`. Classes that map to the same name get the same index.
    labelled_indices = np.array(find_class_indices(mapped_names, mapped_names))
    predicted_indices = np.array(
        find_class_indices(map_class_names(classes, class_map), mapped_names)
    )
    if predicted_indices.max() < 0:
        raise UserError(
            f"{labels} has no boxes of {format_names(classes)}. "
            f"It has {format_names(mapped_names)}. "
            "If the names differ only in spelling, give a class map."
        )
    return [
        _EvaluatedClass(
            name=mapped_names[index],
            ground_truth_names=np.compress(labelled_indices == index, labelled_names).tolist(),
            predicted_ids=(np.flatnonzero(predicted_indices == index) + 1).tolist(),
        )
        for index in np.unique(predicted_indices[predicted_indices >= 0]).tolist()
    ]


def _count_sequence_matches(
    sequence: _MotSequence, classes: Sequence[_EvaluatedClass], frames: range
) -> dict[str, TrackingCounts]:
    """Return the counts of each of `classes` in the `frames` of `sequence`, by class name."""
    ground_truth, ground_truth_rows = _select_track_boxes(sequence.ground_truth, frames)
    predictions, prediction_rows = _select_track_boxes(sequence.predictions, frames)
    _warn_of_missing_frames(ground_truth, predictions, sequence.tracks_path)
    ground_truth_classes = sequence.ground_truth.classes[ground_truth_rows]
    predicted_classes = sequence.predictions.classes[prediction_rows]
    is_evaluated = sequence.ground_truth.scores[ground_truth_rows] != 0
    is_distractor = np.isin(ground_truth_classes, sequence.distractor_ids)
    counts = {}
    for name, ground_truth_names, predicted_ids in classes:
        tracks = predictions.select_rows(np.isin(predicted_classes, predicted_ids))
        if mot.CLASSES[PEDESTRIAN_CLASS_ID] in ground_truth_names and is_distractor.any():
            tracks = _drop_distractor_matches(ground_truth, tracks, is_distractor)
        class_ids = [
            class_id
            for class_id, class_name in sequence.class_names.items()
            if class_name in ground_truth_names
        ]
        objects = ground_truth.select_rows(is_evaluated & np.isin(ground_truth_classes, class_ids))
        counts[name] = count_tracking_matches(objects, tracks)
    return counts


def _select_track_boxes(rows: mot.Rows, frames: range) -> tuple[TrackBoxes, NDArray[np.intp]]:
    """Return the boxes of `rows` in `frames`, and the index in `rows` of each.

    Each combination of track id and class gets a new id, counted from 0.
    """
    order = np.lexsort((rows.frames, rows.classes, rows.tracks))
    is_new_id = np.diff(rows.tracks[order], prepend=-1) != 0
    is_new_id |= np.diff(rows.classes[order], prepend=-1) != 0
    ids, is_unique = np.empty(len(order), np.int64), np.empty(len(order), bool)
    ids[order] = np.cumsum(is_new_id) - 1
    is_unique[order] = is_new_id | (np.diff(rows.frames[order], prepend=0) != 0)
    rows.table.require(is_unique, "this track already has a box in this frame")
    is_in_range = (rows.frames >= frames.start) & (rows.frames < frames.stop)
    indices = np.flatnonzero(is_in_range & ((rows.frames - frames.start) % frames.step == 0))
    indices = indices[np.argsort(rows.frames[indices], kind="stable")]
    return TrackBoxes(rows.frames, ids, rows.boxes).select_rows(indices), indices


def _warn_of_missing_frames(ground_truth: TrackBoxes, predictions: TrackBoxes, path: Path) -> None:
    labelled_frames = np.unique(ground_truth.frames)
    covered_count = np.isin(labelled_frames, predictions.frames).sum()
    if covered_count < MIN_FRAME_COVERAGE * len(labelled_frames):
        log.warning(
            "%s has tracks in only %d of %d frames. If it was made with --frames, "
            "pass the same --frames here.",
            path,
            covered_count,
            len(labelled_frames),
        )


def _drop_distractor_matches(
    ground_truth: TrackBoxes, predictions: TrackBoxes, is_distractor: NDArray[np.bool_]
) -> TrackBoxes:
    """Match `predictions` to `ground_truth` of all classes; drop those that match a distractor."""
    graph = OverlapGraph(ground_truth, predictions)
    dropped_rows = graph.columns[graph.match_by_iou() & is_distractor[graph.rows]]
    return predictions.select_rows(np.delete(np.arange(len(predictions.ids)), dropped_rows))

"""Offline post-processing of tracks: class voting, gap interpolation and smoothing."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.timestamps import TIME_TOLERANCE, Timestamps
from vda.evaluation.overlaps import find_overlaps
from vda.video.tracking.kalman import decode_boxes, smooth_tracks
from vda.video.tracking.tracker import DUPLICATE_IOU

MAX_GAP_SECONDS = 1.5  # empirical; interpolation over a longer gap is unreliable
BATCH_ROWS = 100_000  # rows smoothed at once, which takes about 40 MB
# Overlap on either side of a batch: 40 s at 120 fps, or 20 time constants of the slowest filter.
CONTEXT_ROWS = 5_000


class Tracks(NamedTuple):
    """A table of N boxes, with fields in the argument order of `RowWriter.write`.

    `boxes` is (N, 4), as x1 y1 x2 y2, and the other fields are (N,). `labels` count from 0.
    """

    frames: NDArray[np.int64]
    boxes: NDArray[np.float64]
    scores: NDArray[np.float64]
    labels: NDArray[np.int64]
    ids: NDArray[np.int64]

    def select_rows(self, rows: NDArray[Any] | slice) -> "Tracks":
        """Return the rows that the indices, mask or slice `rows` select."""
        return Tracks._make(column[rows] for column in self)


def complete_tracks(tracks: Tracks, step: int, timestamps: Timestamps) -> Tracks:
    """Give each track one class, fill its gaps of up to MAX_GAP_SECONDS, and smooth its boxes.

    Args:
        tracks: The detections of each track, sorted by id and then by frame.
        step: The spacing of the rows that fill a gap, in frames.
        timestamps: Maps frame numbers to seconds.

    Returns:
        The completed tracks, sorted by frame and then by id.
    """
    if not len(tracks.ids):
        return tracks
    has_several_classes = np.ptp(tracks.labels) > 0
    if has_several_classes:
        tracks = tracks._replace(labels=_vote_labels(tracks))
    tracks, is_observed = _fill_gaps(tracks, step, timestamps)
    tracks = tracks._replace(boxes=_smooth_boxes(tracks, is_observed, timestamps))
    order = np.argsort(tracks.frames, kind="stable")
    tracks, is_observed = tracks.select_rows(order), is_observed[order]
    return (
        tracks.select_rows(~_find_duplicates(tracks, is_observed))
        if has_several_classes
        else tracks
    )


def _vote_labels(tracks: Tracks) -> NDArray[np.int64]:
    """Return for each row the most frequent label of its track; the total score breaks ties."""
    labels, label_indices = np.unique(tracks.labels, return_inverse=True)
    # One key per combination of track and label.
    keys, key_indices = np.unique(tracks.ids * len(labels) + label_indices, return_inverse=True)
    ids, candidates = np.divmod(keys, len(labels))
    vote_counts, score_sums = np.bincount(key_indices), np.bincount(key_indices, tracks.scores)
    order = np.lexsort((-score_sums, -vote_counts, ids))  # each track's winner comes first
    return labels[candidates[order]][np.searchsorted(ids, tracks.ids)]


def _fill_gaps(
    tracks: Tracks, step: int, timestamps: Timestamps
) -> tuple[Tracks, NDArray[np.bool_]]:
    """Insert rows into short gaps. Return the new tracks, and a mask of the original rows.

    An inserted row has a linearly interpolated score, and the preceding box as a placeholder.
    """
    durations = np.diff(timestamps.get_seconds(tracks.frames))
    is_short_gap = (np.diff(tracks.ids) == 0) & (durations <= MAX_GAP_SECONDS + TIME_TOLERANCE)
    repeat_counts = np.append(np.where(is_short_gap, np.diff(tracks.frames) // step, 1), 1)
    source_rows = np.repeat(np.arange(len(repeat_counts)), repeat_counts)
    offsets = np.arange(len(source_rows)) - (np.cumsum(repeat_counts) - repeat_counts)[source_rows]
    filled = tracks.select_rows(source_rows)
    filled.frames[:] += offsets * step
    score_changes = np.append(np.diff(tracks.scores), 0)
    filled.scores[:] += score_changes[source_rows] * offsets / repeat_counts[source_rows]
    return filled, offsets == 0


def _smooth_boxes(
    tracks: Tracks, is_observed: NDArray[np.bool_], timestamps: Timestamps
) -> NDArray[np.float64]:
    """Return the smoothed box of every row, (N, 4), computed in overlapping batches."""
    boxes, detection_rows = np.empty_like(tracks.boxes), np.flatnonzero(is_observed)
    for start in range(0, len(boxes), BATCH_ROWS):
        # `smooth_tracks` requires that a batch starts at a detection.
        index = np.searchsorted(detection_rows, max(start - CONTEXT_ROWS, 0), "right") - 1
        rows = slice(detection_rows[index], start + BATCH_ROWS + CONTEXT_ROWS)
        batch = tracks.select_rows(rows)
        seconds = timestamps.get_seconds(batch.frames)
        coordinates, _ = smooth_tracks(
            batch.ids, seconds, is_observed[rows], batch.boxes[is_observed[rows]]
        )
        boxes[start : start + BATCH_ROWS] = decode_boxes(
            coordinates[start - rows.start :][:BATCH_ROWS]
        )
    return boxes


def _find_duplicates(tracks: Tracks, is_observed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the interpolated rows that duplicate a track of another class.

    Two overlapping tracks are one object if they are detected alternately more often than
    simultaneously. `tracks` are sorted by frame.
    """
    first, second, _ = find_overlaps(
        tracks.boxes, tracks.frames, tracks.boxes, tracks.frames, DUPLICATE_IOU
    )
    keep_mask = (first < second) & (tracks.labels[first] != tracks.labels[second])
    first, second = first[keep_mask], second[keep_mask]
    keys = tracks.ids[first] * (tracks.ids.max() + 1) + tracks.ids[second]
    _, pair_indices = np.unique(keys, return_inverse=True)  # one index per pair of tracks
    is_alternating = is_observed[first] != is_observed[second]
    is_simultaneous = is_observed[first] & is_observed[second]
    alternating_counts = np.bincount(pair_indices, is_alternating)
    is_one_object = (alternating_counts > np.bincount(pair_indices, is_simultaneous))[pair_indices]
    interpolated_rows = np.where(is_observed[second], first, second)
    is_duplicate = np.zeros(len(is_observed), bool)
    is_duplicate[interpolated_rows[is_one_object & ~is_simultaneous]] = True
    return is_duplicate

"""HOTA (Luiten et al. 2021), MOTA (Bernardin and Stiefelhagen 2008), IDF1 (Ristani et al. 2016).

The tests check these against trackeval. That package is not a dependency, because it installs
opencv-python over the headless build, which then fails to import on servers.

A *pair* is a ground-truth box and a predicted box that overlap in one frame. A *link* is a
ground-truth id and a predicted id that have at least one pair.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.core.boxes import solve_linear_assignment
from vda.evaluation.assignment import compute_max_matching_weight, find_contested_edges
from vda.evaluation.overlaps import find_overlaps

# trackeval's parameters. It allows for rounding error in the CLEAR and HOTA thresholds only.
EPSILON = np.finfo(float).eps
IDENTITY_IOU_THRESHOLD = 0.5
CLEAR_IOU_THRESHOLD = 0.5 - EPSILON
HOTA_IOU_THRESHOLDS = np.arange(0.05, 0.99, 0.05) - EPSILON
CONTINUITY_BONUS = 1000  # continuing the previous frame's match outweighs any IoU


class TrackBoxes(NamedTuple):
    """The N ground-truth or predicted boxes of one sequence, sorted by frame."""

    frames: NDArray[np.int64]  # (N,)
    ids: NDArray[np.int64]  # (N,), numbered from 0 within the sequence
    boxes: NDArray[np.float64]  # (N, 4)

    def select_rows(self, rows: NDArray[Any]) -> "TrackBoxes":
        """Return the boxes that the indices or the mask `rows` select."""
        return TrackBoxes(*(column[rows] for column in self))


class OverlapGraph:
    """The P pairs of one sequence, as a sparse bipartite graph sorted by frame.

    Attributes:
        rows: Each pair's index in `ground_truth`, (P,).
        columns: Each pair's index in `predictions`, (P,).
        ious: Each pair's IoU, (P,).
        frames: Each pair's frame number, (P,).
    """

    def __init__(self, ground_truth: TrackBoxes, predictions: TrackBoxes) -> None:
        self.ground_truth, self.predictions = ground_truth, predictions
        self.rows, self.columns, self.ious = find_overlaps(
            ground_truth.boxes, ground_truth.frames, predictions.boxes, predictions.frames, 0
        )
        self.frames = ground_truth.frames[self.rows]

    def match_by_iou(self, previous_pairs: NDArray[np.intp] | None = None) -> NDArray[np.bool_]:
        """Apply `match_pairs` with `previous_pairs` to the IoUs that reach CLEAR_IOU_THRESHOLD."""
        return self.match_pairs(self.ious * (self.ious >= CLEAR_IOU_THRESHOLD), previous_pairs)

    def match_pairs(
        self, weights: NDArray[np.float64], previous_pairs: NDArray[np.intp] | None = None
    ) -> NDArray[np.bool_]:
        """Find each frame's maximum-weight matching.

        Args:
            weights: (P,). A pair with weight 0 is never matched.
            previous_pairs: For each pair, the index of the same link's pair in the previous
                frame, or -1. A pair gets CONTINUITY_BONUS if that one is matched.

        Returns:
            A mask (P,) of the matched pairs.
        """
        is_matched = np.append(weights > 0, False)  # the extra entry is for index -1
        candidates = np.flatnonzero(is_matched)
        is_contested = find_contested_edges(self.rows[candidates], self.columns[candidates])
        contested_frames = np.unique(self.frames[candidates[is_contested]])
        for pairs, row_slice, column_slice in self._slice_frames(contested_frames):
            pair_weights = weights[pairs]
            if previous_pairs is not None:
                is_continuation = is_matched[previous_pairs[pairs]] & (pair_weights > 0)
                pair_weights = pair_weights + CONTINUITY_BONUS * is_continuation
            # Solve the frame's whole matrix, so that ties are broken as in trackeval.
            rows = self.rows[pairs] - row_slice.start
            columns = self.columns[pairs] - column_slice.start
            matrix = np.zeros([side.stop - side.start for side in (row_slice, column_slice)])
            matrix[rows, columns] = pair_weights
            matrix[solve_linear_assignment(matrix)] = -1  # marks the assigned entries
            is_matched[pairs] = matrix[rows, columns] < 0
        return is_matched[:-1]

    def _slice_frames(self, frames: NDArray[np.int64]) -> Iterator[tuple[slice, ...]]:
        """Yield the slices of pairs, ground-truth boxes and predicted boxes of each of `frames`."""
        slices = (
            map(slice, np.searchsorted(keys, frames), np.searchsorted(keys, frames, "right"))
            for keys in (self.frames, self.ground_truth.frames, self.predictions.frames)
        )
        return zip(*slices, strict=True)


class TrackingCounts(NamedTuple):
    """The statistics that are summed over sequences and classes before metrics are computed."""

    ground_truth_boxes: int
    predicted_boxes: int
    hota_matches: NDArray[Any]  # true positives at each of HOTA_IOU_THRESHOLDS
    association_sums: NDArray[Any]  # the sum of those true positives' association scores
    clear_matches: int
    identity_switches: int
    identity_matches: int  # IDTP


def count_tracking_matches(ground_truth: TrackBoxes, predictions: TrackBoxes) -> TrackingCounts:
    """Match one class's `predictions` to `ground_truth` in one sequence, and return the counts.

    Time and memory are linear in the number of boxes.
    """
    graph = OverlapGraph(ground_truth, predictions)
    id_count = predictions.ids.max(initial=0) + 1
    pair_keys = ground_truth.ids[graph.rows] * id_count + predictions.ids[graph.columns]
    link_keys, link_indices = np.unique(pair_keys, return_inverse=True)
    object_ids, track_ids = np.divmod(link_keys, id_count)  # of each link

    object_lengths = np.bincount(ground_truth.ids)[object_ids]
    track_lengths = np.bincount(predictions.ids)[track_ids]
    hota_counts = _count_hota_matches(graph, link_indices, object_lengths + track_lengths)
    clear_counts = _count_clear_matches(graph, link_indices)

    # IDF1 matches ids one-to-one over the whole sequence, weighted by their overlapping frames.
    is_match = graph.ious >= IDENTITY_IOU_THRESHOLD
    frame_counts = np.bincount(link_indices[is_match], minlength=len(link_keys))
    has_match = frame_counts > 0
    identity_matches = compute_max_matching_weight(
        object_ids[has_match], track_ids[has_match], frame_counts[has_match]
    )
    return TrackingCounts(
        len(ground_truth.ids), len(predictions.ids), *hota_counts, *clear_counts, identity_matches
    )


def compute_tracking_metrics(counts: Sequence[TrackingCounts]) -> dict[str, float]:
    """Return HOTA, DetA, AssA, MOTA and IDF1 in percent, and "switches", of summed `counts`."""
    total = TrackingCounts(*map(sum, zip(*counts, strict=True)))  # type: ignore[arg-type]
    box_count = total.ground_truth_boxes + total.predicted_boxes
    detection_accuracy = total.hota_matches / np.maximum(box_count - total.hota_matches, 1)
    association_accuracy = total.association_sums / np.maximum(total.hota_matches, 1)
    false_positives = total.predicted_boxes - total.clear_matches
    mota_numerator = total.clear_matches - false_positives - total.identity_switches
    fractions = {
        "HOTA": np.sqrt(detection_accuracy * association_accuracy).mean(),
        "DetA": detection_accuracy.mean(),
        "AssA": association_accuracy.mean(),
        "MOTA": mota_numerator / max(total.ground_truth_boxes, 1),
        "IDF1": 2 * total.identity_matches / max(box_count, 1),
    }
    percentages = {name: round(100 * float(value), 2) for name, value in fractions.items()}
    return percentages | {"switches": total.identity_switches}


def _count_hota_matches(
    graph: OverlapGraph, link_indices: NDArray[np.intp], link_lengths: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return `hota_matches` and `association_sums`.

    `link_indices` (P,) gives each pair's link, and `link_lengths` the total box count of each
    link's two ids.
    """
    ious = graph.ious
    # A link's global alignment score is a soft Jaccard index of its two trajectories.
    iou_sums = sum(np.bincount(side, ious)[side] for side in (graph.rows, graph.columns)) - ious
    soft_match_counts = np.bincount(link_indices, ious / np.maximum(iou_sums, EPSILON))
    alignment_scores = soft_match_counts / np.maximum(link_lengths - soft_match_counts, 1)
    is_matched = graph.match_pairs(alignment_scores[link_indices] * ious)
    matched_links, matched_ious = link_indices[is_matched], ious[is_matched]
    match_counts = np.array(  # (thresholds, links)
        [
            np.bincount(matched_links[matched_ious >= threshold], minlength=len(link_lengths))
            for threshold in HOTA_IOU_THRESHOLDS
        ]
    )
    return match_counts.sum(1), (match_counts**2 / (link_lengths - match_counts)).sum(1)


def _count_clear_matches(graph: OverlapGraph, link_indices: NDArray[np.intp]) -> tuple[int, int]:
    """Return `clear_matches` and `identity_switches`. `link_indices` gives each pair's link."""
    # Time steps skip frames in which either side is empty, since those do not interrupt a match.
    shared_frames = np.intersect1d(graph.ground_truth.frames, graph.predictions.frames)
    time_steps = np.searchsorted(shared_frames, graph.frames)
    order = np.argsort(link_indices, kind="stable")
    is_continuation = (np.diff(link_indices[order]) == 0) & (np.diff(time_steps[order]) == 1)
    previous_pairs = np.full(len(link_indices), -1)
    previous_pairs[order[1:][is_continuation]] = order[:-1][is_continuation]

    is_matched = graph.match_by_iou(previous_pairs)
    object_ids = graph.ground_truth.ids[graph.rows[is_matched]]
    order = np.argsort(object_ids, kind="stable")
    is_switch = (np.diff(object_ids[order]) == 0) & (np.diff(link_indices[is_matched][order]) != 0)
    return len(object_ids), int(is_switch.sum())

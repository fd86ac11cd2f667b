"""Per-frame detection statistics of a video or stream, in bounded memory."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from vda.evaluation.label_free import CONFIDENT_SCORE

MAX_POINTS = 400  # about one per pixel of a plot's width; even, so that points merge in pairs
POINT_LENGTH = 5  # see `Timeline.points`


class ScoredPrediction(Protocol):
    """The part of a detector's prediction that a timeline reads."""

    @property
    def scores(self) -> NDArray[Any]:
        """The score of each detection, (N,)."""


class Chart(NamedTuple):
    """A line chart in a unit square. Unlike a matplotlib figure, it takes no time to render."""

    title: str
    path: str  # SVG path data
    marks: list[float]  # the x of each vertical line
    first_frame: int
    last_frame: int
    maximum: int  # the value at the top; the bottom is 0


@dataclass
class Timeline:
    """A time series that halves its resolution whenever it reaches MAX_POINTS points.

    Both fields are stored in a stream's progress.json.

    Attributes:
        points: For each group of consecutive frames: the frame count, the sum of frame numbers,
            the count of confident detections, the sum of their scores, and the maximum drift.
        span: The number of frames in a complete group.
    """

    points: list[list[float]] = field(default_factory=list)
    span: int = 1

    def add(self, number: int, prediction: ScoredPrediction, drift: float) -> None:
        """Record the `prediction` and the `drift` statistic of frame `number`."""
        confident_scores = prediction.scores[prediction.scores >= CONFIDENT_SCORE]
        point = [1, number, len(confident_scores), float(confident_scores.sum()), drift]
        if self.points and self.points[-1][0] < self.span:  # the last group is incomplete
            point = _merge_points(self.points.pop(), point)
        self.points.append(point)
        if len(self.points) == MAX_POINTS and point[0] == self.span:
            self.points = list(map(_merge_points, self.points[::2], self.points[1::2]))
            self.span *= 2

    def compute_charts(self, marked_frames: list[int]) -> list[Chart]:
        """Return charts of detection count, mean score and drift, which mark `marked_frames`."""
        columns = np.reshape(self.points, (-1, POINT_LENGTH)).T
        frame_counts, frame_number_sums, detection_counts, score_sums, drift = columns
        mean_scores = score_sums / np.where(detection_counts, detection_counts, np.nan)
        curves = {
            "detections per frame": detection_counts / frame_counts,
            "mean detection score": mean_scores,
            "drift (alarm if it stays at 1)": drift,
        }
        frames = frame_number_sums / frame_counts
        all_frames = [*frames, *marked_frames] or [1]
        first_frame, last_frame = math.floor(min(all_frames)), math.ceil(max(all_frames))
        frame_span = max(1, last_frame - first_frame)
        marks = [round((frame - first_frame) / frame_span, 4) for frame in marked_frames]
        charts = []
        for title, values in curves.items():
            maximum = math.ceil(np.nanmax([*values, 1]))
            path = _format_path((frames - first_frame) / frame_span, 1 - values / maximum)
            charts.append(Chart(title, path, marks, first_frame, last_frame, maximum))
        return charts


def _format_path(x: NDArray[Any], y: NDArray[Any]) -> str:
    """Return the SVG path through the points `x`, `y`, with a gap wherever `y` is NaN."""
    is_gap = np.isnan(y)
    follows_gap = np.append(True, is_gap)[:-1]
    points = zip(follows_gap[~is_gap], x[~is_gap].tolist(), y[~is_gap].tolist(), strict=True)
    return "".join(f"{'M' if is_start else 'L'}{x:.3f} {y:.3f}h0" for is_start, x, y in points)


def _merge_points(first: list[float], second: list[float]) -> list[float]:
    """Add the counts and sums of two points, and take the maximum of their drift."""
    sums = [a + b for a, b in zip(first[:-1], second[:-1], strict=True)]
    return [*sums, max(first[-1], second[-1])]

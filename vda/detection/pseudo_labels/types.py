"""Data types that hold pseudo-labels."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.images import ImageArray

# Empirical. Above the median, because any object is partly occluded in some frames.
TRACK_SCORE_QUANTILE = 0.7


class PseudoLabeledFrame(NamedTuple):
    """A frame and its pseudo-labels.

    Attributes:
        number: The frame number, from 1.
        image: The (H, W, 3) image.
        boxes: (N, 4) boxes as x1 y1 x2 y2, in the pixels of `image`.
        labels: (N,) class indices, or `IGNORE_LABEL` for an ignore region.
        track_ranks: (N,) normalized rank in (0, 1] of each box's track. Long, confident tracks
            rank highest.
        foreground_mask: (H, W) mask that is 255 on moving pixels. None unless the camera is fixed.
        camera: Distinguishes the cameras of one training set. Objects are pasted only within one.
    """

    number: int
    image: ImageArray
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    track_ranks: NDArray[np.float64]
    foreground_mask: NDArray[np.uint8] | None = None
    camera: str = ""

    def select(self, rows: NDArray[Any]) -> "PseudoLabeledFrame":
        """Return this frame with the boxes in `rows`, an (N,) mask or an array of indices."""
        return self._replace(
            boxes=self.boxes[rows], labels=self.labels[rows], track_ranks=self.track_ranks[rows]
        )

    def extend(self, boxes: NDArray[Any], labels: NDArray[np.int64]) -> "PseudoLabeledFrame":
        """Return this frame with further (M, 4) `boxes` and (M,) `labels`, of the highest rank."""
        return self._replace(
            boxes=np.concatenate([self.boxes, boxes]),
            labels=np.concatenate([self.labels, labels]),
            track_ranks=np.concatenate([self.track_ranks, np.ones(len(boxes))]),
        )


def select_frames(
    frames: Iterable[PseudoLabeledFrame], numbers: Container[int]
) -> list[PseudoLabeledFrame]:
    """Return those of `frames` whose number is in `numbers`."""
    return [frame for frame in frames if frame.number in numbers]


@dataclass
class Track:
    """The detections of one object, in frame order.

    Attributes:
        label: The most frequent class index among the detections.
        frame_numbers: The frame number of each detection.
        boxes: The (4,) box of each detection.
        scores: The score of each detection.
        moving_flags: Whether each detection covers moving pixels.
    """

    label: int
    frame_numbers: list[int] = field(default_factory=list)
    boxes: list[NDArray[np.floating]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    moving_flags: list[bool] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.frame_numbers)

    @property
    def score(self) -> float:
        return float(np.quantile(self.scores, TRACK_SCORE_QUANTILE))

    @property
    def is_moving(self) -> bool:
        return sum(self.moving_flags) > len(self.moving_flags) / 2

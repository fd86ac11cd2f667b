"""The interface of anything that detects objects in images."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import find_class_indices
from vda.data.images import ImageArray


class Prediction(NamedTuple):
    """The K detections of one image, in descending order of score."""

    boxes: NDArray[np.floating]  # (K, 4) x1 y1 x2 y2, in pixels of the original image
    labels: NDArray[np.int64]  # (K,) indices into `Predictor.classes`
    scores: NDArray[np.floating]  # (K,)

    def to_lists(self) -> list[list[Any]]:
        """Return `[boxes, labels, scores]` as JSON-serializable lists."""
        return [field.tolist() for field in self]

    @classmethod
    def from_lists(cls, boxes: Any, labels: Any, scores: Any) -> "Prediction":
        """Build a prediction from the `boxes`, `labels` and `scores` that `to_lists` returns."""
        return cls(np.reshape(boxes, (-1, 4)), np.array(labels, int), np.array(scores))

    @classmethod
    def concatenate(cls, predictions: Iterable["Prediction"]) -> "Prediction":
        """Return the detections of all `predictions`, of which there must be at least one."""
        merged = cls(*map(np.concatenate, zip(*predictions, strict=True)))
        return merged.select(np.argsort(-merged.scores, kind="stable"))

    def select(self, rows: NDArray[Any]) -> "Prediction":
        """Return the detections in `rows`, a (K,) mask or an array of indices."""
        return Prediction(self.boxes[rows], self.labels[rows], self.scores[rows])

    def relabel(self, classes: Sequence[str], new_classes: Sequence[str]) -> "Prediction":
        """Convert labels from `classes` to `new_classes` by name, and drop the other detections."""
        labels = np.array(find_class_indices(classes, new_classes), np.int64)[self.labels]
        return self._replace(labels=labels).select(labels >= 0)


class Predictor(ABC):
    """An inference-only detector: all that detection and tracking need.

    It need not be a torch module. `Detector` extends it with training.
    """

    score_threshold: float | None = None  # the recommended one; `predict` does not apply it

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]:
        """The class names that labels index. A subclass may set a class attribute instead."""

    @abstractmethod
    def predict(self, images: Iterable[ImageArray]) -> Iterator[Prediction]:
        """Detect objects in `images`, lazily.

        Args:
            images: (H, W, 3) uint8 RGB arrays, whose sizes may differ.

        Yields:
            One prediction per image, in input order.
        """

"""Restricting any predictor to some of its classes, without modifying it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from vda.data.classes import find_class_indices
from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction, Predictor


class ClassSubset(Predictor):
    """The detections of `predictor` for `classes`, all of which it must have."""

    def __init__(self, predictor: Predictor, classes: Sequence[str]) -> None:
        indices = find_class_indices(classes, predictor.classes)
        self.predictor, self.score_threshold = predictor, predictor.score_threshold
        self._classes = tuple(predictor.classes[index] for index in indices)

    @property
    def classes(self) -> tuple[str, ...]:
        return self._classes

    def predict(self, images: Iterable[ImageArray]) -> Iterator[Prediction]:
        for prediction in self.predictor.predict(images):
            yield prediction.relabel(self.predictor.classes, self._classes)


@overload
def with_active_classes(model: Detector, classes: Sequence[str] = ()) -> Detector: ...
@overload
def with_active_classes(model: Predictor, classes: Sequence[str] = ()) -> Predictor: ...
def with_active_classes(model: Predictor, classes: Sequence[str] = ()) -> Predictor:
    """Return `model` on shared weights, with `classes` active. Empty means all classes."""
    if isinstance(model, Detector):
        view = model.share_weights()
        view.set_active_classes(classes)
        return view
    model = model.predictor if isinstance(model, ClassSubset) else model
    return ClassSubset(model, classes or model.classes)

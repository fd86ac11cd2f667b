"""What all ONNX predictors share: batching, and mapping a graph's outputs to a `Prediction`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import deduplicate_classes, find_class_indices
from vda.data.images import ImageArray, check_image_array
from vda.detection.detectors.outputs import OutputNames
from vda.detection.predictor import Prediction, Predictor
from vda.detection.predictors.letterbox import Letterbox
from vda.detection.predictors.onnx_session import OnnxSession
from vda.errors import UserError


class OnnxPredictor(Predictor):
    """A `Predictor` that runs an ONNX graph.

    Args:
        session: The graph.
        output_names: The class name of each of the graph's labels. Equal names form one class.
        batch_size: The maximum number of images per run.
        has_fixed_batch_size: Whether every run needs exactly `batch_size` images.
    """

    def __init__(
        self,
        session: OnnxSession,
        output_names: OutputNames,
        batch_size: int,
        has_fixed_batch_size: bool,
    ) -> None:
        self.session = session
        self.batch_size = batch_size
        self.has_fixed_batch_size = has_fixed_batch_size
        self._classes = deduplicate_classes(name for name in output_names if name)
        names = [name or "" for name in output_names]
        self._label_map = np.array(find_class_indices(names, self._classes), np.int64)

    @property
    def classes(self) -> tuple[str, ...]:
        return self._classes

    @abstractmethod
    def create_letterbox(self, width: int, height: int) -> Letterbox | None:
        """Return the mapping of an image to the graph's input size, or None if it needs none."""

    @abstractmethod
    def run_batch(self, images: NDArray[np.uint8]) -> Sequence[Prediction]:
        """Return the detections in (N, H, W, 3) `images`, with the graph's own labels."""

    def predict(self, images: Iterable[ImageArray]) -> Iterator[Prediction]:
        """Yield one prediction per image. Consecutive images of one size are batched."""
        for shape, group in groupby(images, _get_image_shape):
            letterbox = self.create_letterbox(width=shape[1], height=shape[0])
            inputs = (letterbox.transform_image(image) if letterbox else image for image in group)
            while batch := list(islice(inputs, self.batch_size)):
                for prediction in self._predict_batch(batch):
                    yield letterbox.restore_prediction(prediction) if letterbox else prediction

    def _predict_batch(self, images: list[ImageArray]) -> Iterator[Prediction]:
        padding = images[-1:] * (self.batch_size - len(images) if self.has_fixed_batch_size else 0)
        for boxes, labels, scores in self.run_batch(np.stack(images + padding))[: len(images)]:
            if labels.max(initial=0) >= len(self._label_map):
                raise UserError(
                    f"{self.session.path}: output the label {labels.max()}, but has only "
                    f"{len(self._label_map)} class names"
                )
            labels = self._label_map[labels]
            yield Prediction(boxes, labels, scores).select(labels >= 0)


def _get_image_shape(image: NDArray[Any]) -> tuple[int, ...]:
    check_image_array(image)
    return image.shape

"""The teacher stage: predict on key frames with an ensemble of views, and fuse the results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple, Self

import cv2
import numpy as np

from vda.data.frames import Frame
from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction, Predictor
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.detection.pseudo_labels.tta import flip_prediction, fuse_boxes, match_predictions
from vda.video.compute_budget import IncrementalTask
from vda.video.input_adaptation import InputAdaptation

# All values are empirical.
DENOISE_SIGMA = 1 / 480  # as a fraction of the short side
MIN_ENSEMBLE_FRACTION = 0.85  # of the best score; a worse view would shift the fused boxes
MAX_ENSEMBLE_SIZE = 3


class TeacherView(NamedTuple):
    """A model, the cost of its forward pass, and whether it sees denoised images."""

    predictor: Predictor
    cost: float
    denoised: bool = False

    @classmethod
    def create(
        cls,
        detector: Detector,
        adaptation: InputAdaptation,
        images: Sequence[ImageArray],
        inference_cost: float,
    ) -> Self:
        """Apply `adaptation`, with `images`, to a `detector` that costs `inference_cost`."""
        cost = adaptation.estimate_cost(inference_cost)
        return cls(adaptation.apply(detector, images), cost, adaptation.denoised)

    def predict(self, image: ImageArray, flipped: bool = False) -> Prediction:
        """Predict on the (H, W, 3) `image` or on its flip. Boxes are in the pixels of `image`."""
        return next(self.predict_images([(image, flipped)]))

    def predict_images(
        self, inputs: Iterable[tuple[ImageArray, bool]], batch_size: int = 1
    ) -> Iterator[Prediction]:
        """Yield `predict` of each (image, flipped) in `inputs`, `batch_size` at a time."""
        remaining = iter(inputs)
        while batch := list(islice(remaining, batch_size)):
            predictions = list(self.predictor.predict([self._transform(*row) for row in batch]))
            for (image, flipped), prediction in zip(batch, predictions, strict=True):
                yield flip_prediction(prediction, image.shape[1]) if flipped else prediction

    def predict_pairs(
        self, images: Iterable[ImageArray], batch_size: int = 1
    ) -> Iterator[tuple[Prediction, Prediction]]:
        """Yield the predictions on each of `images` and on its flip, as `predict_images` does."""
        predictions = self.predict_images(product(images, (False, True)), batch_size)
        return zip(predictions, predictions, strict=True)

    def _transform(self, image: ImageArray, flipped: bool) -> ImageArray:
        if self.denoised:
            sigma = DENOISE_SIGMA * min(image.shape[:2])
            image = np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.uint8)
        return np.asarray(cv2.flip(image, 1), np.uint8) if flipped else image


def list_ensemble_adaptations(scores: Mapping[InputAdaptation, float]) -> list[InputAdaptation]:
    """Return the selected key of `scores` and those that score about as high, best first.

    The selected one is the first key. Only its denoised variant can precede it.
    """
    selected = next(iter(scores))
    others = sorted(set(scores) - {selected}, key=lambda key: (-scores[key], str(key)))
    others = [key for key in others if scores[key] > MIN_ENSEMBLE_FRACTION * scores[selected]]
    ranked = [selected, *others]
    if others and others[0].denoised and scores[others[0]] > scores[selected]:
        ranked[:2] = others[0], selected
    return ranked[:MAX_ENSEMBLE_SIZE]


def predict_frames(
    passes: Sequence[tuple[TeacherView, bool]],
    frames: Sequence[Frame],
    classes: Sequence[str],
    alternate_flip: bool = False,
    batch_size: int = 1,
) -> IncrementalTask[list[Prediction]]:
    """Return one fused prediction for each of `frames`, in one step per frame.

    Args:
        passes: Views of one model, each with whether it sees the flipped image.
        frames: The frames to predict on.
        classes: The names that the returned labels index. Other detections are dropped.
        alternate_flip: Whether to reverse the flips on every second frame.
        batch_size: The number of frames per forward pass. The first one's step computes them all.
    """
    images = [frame.picture for frame in frames]
    is_reversed = alternate_flip & (np.arange(len(frames)) % 2 == 1)
    columns = [
        view.predict_images(zip(images, is_reversed != flipped, strict=True), batch_size)
        for view, flipped in passes
    ]
    predictions = []
    for per_pass in zip(*columns, strict=True):
        predictions.append(fuse_boxes(per_pass).relabel(passes[0][0].predictor.classes, classes))
        yield sum(view.cost for view, _ in passes)
    return predictions


def merge_teachers(
    predictions: Sequence[Prediction], other_predictions: Sequence[Prediction]
) -> list[Prediction]:
    """Return the union of two models' predictions on the same frames, on the first one's scale.

    Scores are calibrated by mapping one model's `TrackThresholds` onto the other's. An object that
    both detect gets the higher score, and the score-weighted mean of the boxes.
    """
    knots, other_knots = (
        [0, *reversed(TrackThresholds.from_predictions(values)), 1]
        for values in (predictions, other_predictions)
    )
    merged = []
    for prediction, other in zip(predictions, other_predictions, strict=True):
        calibrated = other._replace(scores=np.interp(other.scores, other_knots, knots))
        rows, other_rows, _ = match_predictions(prediction, calibrated)
        boxes, scores = prediction.boxes.astype(float), prediction.scores.astype(float)
        matched = calibrated.select(other_rows)
        fractions = matched.scores / (matched.scores + scores[rows])
        boxes[rows] += (matched.boxes - boxes[rows]) * fractions[:, None]
        scores[rows] = np.maximum(scores[rows], matched.scores)
        unmatched = calibrated.select(np.delete(np.arange(len(other.scores)), other_rows))
        merged.append(
            Prediction.concatenate([Prediction(boxes, prediction.labels, scores), unmatched])
        )
    return merged

"""A detector's predictions on two views of the target images, for scoring it without labels."""

from typing import NamedTuple

from vda.data.dataset import Dataset
from vda.data.images import read_image
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.flip_consistency import compute_flip_stability
from vda.detection.pseudo_labels.rounds import IMAGES_PER_CHUNK
from vda.detection.pseudo_labels.tta import predict_with_transform

# Both empirical.
VIEW_IMAGE_COUNT = 80  # target images that suffice to compare two detectors
AUGMENTED_VIEW_SCALE = 1.3  # relative to the model's image size


class TargetPredictions(NamedTuple):
    """One model's predictions on two views of the target images, with one entry per image."""

    original: list[Prediction]
    augmented: list[Prediction]  # flipped and enlarged; the boxes are mapped back

    def compute_stability(self) -> float:
        """Return the mean IoU of a confident box with its match in the other view, from 0 to 1."""
        return compute_flip_stability(list(zip(self.original, self.augmented, strict=True)))


def predict_target_views(detector: Detector, target: Dataset) -> TargetPredictions:
    """Run `detector` on the original and the augmented view of every image of `target`."""
    original, augmented = [], []
    for start in range(0, len(target), IMAGES_PER_CHUNK):
        indices = range(start, min(start + IMAGES_PER_CHUNK, len(target)))
        images = [read_image(target[index].path) for index in indices]
        original += predict_with_transform(detector, images, 1, False)
        augmented += predict_with_transform(detector, images, AUGMENTED_VIEW_SCALE, True)
    return TargetPredictions(original, augmented)

"""Box features of object crops: images that show one object and have no box."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from vda.core.subsampling import subsample_uniformly
from vda.core.subspaces import FeatureMatrix
from vda.data.batches import batch_images, round_up_to_multiple
from vda.data.dataset import Dataset
from vda.data.images import ImageArray, read_image
from vda.detection.detectors.base import TwoStageDetector
from vda.detection.image_size import compute_object_areas

# Empirical.
BACKGROUND_COUNT = 8
MAX_BATCH_PIXELS = 250_000
CONTEXT_MARGIN = 16  # pixels of background on each side of a crop


class CropEncoder:
    """Computes the box features of crops, which it pastes on patches of source images.

    A crop is shrunk to the size of a random source object, unless it is smaller already.

    Args:
        detector: The detector.
        source: Labelled images like those that it was trained on.
        seed: Determines the sizes and the patches.
    """

    def __init__(self, detector: TwoStageDetector, source: Dataset, seed: int) -> None:
        self.detector = detector
        self.generator = np.random.default_rng(seed)
        resize = detector.preprocessing.resize
        self.object_areas = compute_object_areas(source, resize)
        self.backgrounds = [
            resize(read_image(file), detector.device)
            for file in source.subsample(BACKGROUND_COUNT).files
        ]

    def encode_crops(self, crops: Iterable[ImageArray]) -> FeatureMatrix:
        """Return the (N, D) inputs of the box classifier for the N `crops`."""
        images = [self._paste_on_background(self._shrink_crop(crop)) for crop in crops]
        vectors = np.empty((len(images), self.detector.box_feature_size))
        with self.detector.use_inference_mode(self.detector.device):
            for indices in _group_into_batches(images, self.detector.size_multiple):
                batch = batch_images([images[i] for i in indices], self.detector.size_multiple)
                margins = torch.full_like(batch.sizes, CONTEXT_MARGIN)
                boxes = torch.cat([margins, batch.sizes - margins], 1)[:, None]
                features = self.detector.extract_box_features(self.detector.encode(batch), boxes)
                vectors[indices] = features[:, 0].cpu().double().numpy()
        return vectors

    def _shrink_crop(self, crop: ImageArray) -> torch.Tensor:
        """Return `crop` as (3, H, W) from 0 to 1 on the detector's device."""
        shape = np.array(crop.shape[:2])
        scale = min(1, np.sqrt(self.generator.choice(self.object_areas) / shape.prod()))
        size = np.ceil(scale * shape).astype(int).tolist()
        pixels = torch.tensor(crop).permute(2, 0, 1)[None]
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        return pixels[0].to(self.detector.device) / 255

    def _paste_on_background(self, crop: torch.Tensor) -> torch.Tensor:
        """Return the (3, H, W) `crop` with a margin from a random patch of a background."""
        background = self.backgrounds[self.generator.integers(len(self.backgrounds))]
        rows, columns = (
            # The patch wraps around the edges of a background that is too small for it.
            (torch.arange(size) + int(self.generator.integers(max(1, limit - size)))) % limit
            for size, limit in zip(
                np.add(crop.shape[1:], 2 * CONTEXT_MARGIN), background.shape[1:], strict=True
            )
        )
        image = background[:, rows[:, None], columns]
        image[:, CONTEXT_MARGIN:-CONTEXT_MARGIN, CONTEXT_MARGIN:-CONTEXT_MARGIN] = crop
        return image


def _group_into_batches(images: Sequence[torch.Tensor], size_multiple: int) -> Iterator[list[int]]:
    """Yield indices of `images` of equal padded size, so that a batch changes no features."""
    indices_by_size = defaultdict(list)
    for index, image in enumerate(images):
        height, width = (round_up_to_multiple(side, size_multiple) for side in image.shape[1:])
        indices_by_size[height, width].append(index)
    for (height, width), indices in indices_by_size.items():
        batch_size = max(1, MAX_BATCH_PIXELS // (height * width))
        for start in range(0, len(indices), batch_size):
            yield indices[start : start + batch_size]


def read_object_crops(dataset: Dataset, label: int, max_count: int) -> Iterator[ImageArray]:
    """Yield the pixels of at most `max_count` evenly spaced objects of the class `label`."""
    rows = np.flatnonzero((dataset.labels == label) & ~dataset.ignored)
    objects = dataset.select_boxes(subsample_uniformly(rows, max_count))
    for image_index in np.unique(objects.image_indices):
        record = objects[image_index]
        image = read_image(record.path)
        for box in record.boxes:
            (x1, y1), (x2, y2) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
            yield image[y1:y2, x1:x2]

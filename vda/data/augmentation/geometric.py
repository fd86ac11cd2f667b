"""Random zoom, crop and flip of an image and its boxes."""

from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from vda.data.batches import IGNORE_LABEL
from vda.data.images import ImageArray
from vda.data.resize import Resize
from vda.options import Fraction01, Options

# The values below are empirical.
# A box with a smaller fraction of its area inside the crop becomes an ignore region.
MIN_VISIBLE_FRACTION = 0.35
# Below this scale, resizing without antialiasing yields textures that inference never produces.
MAX_ANTIALIASED_SCALE = 0.7
# The range of an object's centre within a crop on that object, as fractions of the crop size.
OBJECT_POSITION_RANGE = 0.15, 0.85


class GeometricAugmentation(Options):
    """Random scale jitter, crop and horizontal flip.

    Attributes:
        zoom: The range of the log-uniform scale factor, relative to the detector's input size.
        crop: The height and width of the crop, or None for no crop.
        crop_on_object: The probability that the crop is positioned around a random object.
        flip: The probability of a horizontal flip.
    """

    zoom: tuple[PositiveFloat, PositiveFloat] = (0.8, 1.25)
    crop: tuple[PositiveInt, PositiveInt] | None = None
    crop_on_object: Fraction01 = 0.7
    flip: Fraction01 = 0.5

    def apply(
        self,
        image: ImageArray,
        boxes: NDArray[np.float64],
        labels: NDArray[np.int64],
        resize: Resize,
        rng: np.random.Generator,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Resize, crop and flip one training sample.

        Args:
            image: (H, W, 3) RGB.
            boxes: (G, 4) x1 y1 x2 y2 in the pixels of `image`.
            labels: (G,) class indices, or IGNORE_LABEL.
            resize: The detector's resize rule, whose output size is multiplied by the zoom.
            rng: The source of all random draws.

        Returns:
            The (3, H', W') image, its (K, 4) boxes and their (K,) labels. Boxes outside the crop
            are removed, and those mostly outside it get IGNORE_LABEL.
        """
        height, width = image.shape[:2]
        zoom = np.exp(rng.uniform(*np.log(sorted(self.zoom))))
        size = resize.compute_output_size(width, height, zoom)
        boxes = boxes * np.tile(np.divide(size, (width, height)), 2)
        origin, crop_size = self.sample_crop_window(
            np.array(size), boxes[labels != IGNORE_LABEL], rng
        )
        is_flipped = rng.random() < self.flip
        cropped_image = self.resize_crop_and_flip(
            image, size, resize, origin, crop_size, is_flipped
        )

        cropped_boxes = (boxes - np.tile(origin, 2)).clip(0, np.tile(crop_size, 2))
        if is_flipped:
            cropped_boxes[:, [0, 2]] = crop_size[0] - cropped_boxes[:, [2, 0]]
        box_sizes = cropped_boxes[:, 2:] - cropped_boxes[:, :2]
        visible_fractions = box_sizes.prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1)
        labels = np.where(visible_fractions < MIN_VISIBLE_FRACTION, IGNORE_LABEL, labels)
        keep_mask = (box_sizes >= 1).all(1)
        return (
            torch.from_numpy(cropped_image).permute(2, 0, 1),
            torch.from_numpy(cropped_boxes[keep_mask]),
            torch.from_numpy(labels[keep_mask]),
        )

    def sample_crop_window(
        self, size: NDArray[np.int64], boxes: NDArray[np.float64], rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Draw a crop window. Subclasses may override this.

        Args:
            size: The width and height of the resized image.
            boxes: (G, 4) objects in the resized image, without ignore regions.
            rng: The source of all random draws.

        Returns:
            The window's top-left (x, y), and its (width, height).
        """
        crop_size = size if self.crop is None else np.minimum(size, self.crop[::-1])
        origin = rng.uniform(0, size - crop_size + 1)
        if len(boxes) and rng.random() < self.crop_on_object:
            centre = rng.choice(boxes).reshape(2, 2).mean(0)
            origin = centre - crop_size * rng.uniform(*OBJECT_POSITION_RANGE, 2)
        return origin.astype(np.int64).clip(0, size - crop_size), crop_size

    def resize_crop_and_flip(
        self,
        image: NDArray[Any],
        size: tuple[int, int],
        resize: Resize,
        origin: NDArray[np.int64],
        crop_size: NDArray[np.int64],
        is_flipped: bool,
    ) -> NDArray[Any]:
        """Resize `image` (H, W, C) to `size`, crop it and flip it. Subclasses may override this.

        `size` and `crop_size` are (width, height), and `origin` is the crop's top-left (x, y).
        """
        (left, top), (right, bottom) = origin, origin + crop_size
        antialias = resize.antialiased and size[0] < MAX_ANTIALIASED_SCALE * image.shape[1]
        interpolation = cv2.INTER_AREA if antialias else cv2.INTER_LINEAR
        cropped = cv2.resize(image, size, interpolation=interpolation)[top:bottom, left:right]
        return cv2.flip(cropped, 1) if is_flipped else cropped

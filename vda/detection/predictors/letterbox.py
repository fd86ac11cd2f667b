"""Fitting an image into a graph's input size, and mapping detections back."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from vda.data.images import ImageArray
from vda.detection.predictor import Prediction

PADDING_VALUE = 114  # the grey level that Ultralytics trains with


@dataclass(frozen=True)
class Letterbox:
    """An image that is resized bilinearly and centred on a canvas. Sizes are (width, height)."""

    image_size: tuple[int, int]
    resized_size: tuple[int, int]
    canvas_size: tuple[int, int]

    @classmethod
    def fit(cls, image_size: tuple[int, int], max_size: tuple[int, int], stride: int = 0) -> Self:
        """Scale an image of `image_size` to fit `max_size`, preserving its aspect ratio.

        The canvas has `max_size`, less any whole multiples of a non-zero `stride` in the padding.
        """
        scale = np.divide(max_size, image_size).min()
        resized_size = np.multiply(image_size, scale).round().astype(int).clip(min=1)
        padding = max_size - resized_size
        canvas_size = resized_size + (padding % stride if stride else padding)
        return cls(image_size, tuple(resized_size.tolist()), tuple(canvas_size.tolist()))

    @property
    def origin(self) -> tuple[int, int]:
        """The (x, y) of the image's top left corner on the canvas."""
        left, top = (np.subtract(self.canvas_size, self.resized_size) // 2).tolist()
        return left, top

    def transform_image(self, image: ImageArray) -> ImageArray:
        """Return the canvas for `image`, which must have `image_size`."""
        if self.image_size == self.canvas_size == self.resized_size:
            return image
        (left, top), (width, height) = self.origin, self.resized_size
        canvas = np.full((*self.canvas_size[::-1], 3), PADDING_VALUE, np.uint8)
        canvas[top : top + height, left : left + width] = cv2.resize(image, self.resized_size)
        return canvas

    def restore_prediction(self, prediction: Prediction) -> Prediction:
        """Map `prediction` to the image's pixels. Boxes that clipping leaves empty are dropped."""
        scale = np.divide(self.image_size, self.resized_size)
        boxes = (prediction.boxes - self.origin * 2) * np.tile(scale, 2)
        boxes = boxes.clip(0, self.image_size * 2).astype(np.float32)
        return prediction._replace(boxes=boxes).select((boxes[:, 2:] > boxes[:, :2]).all(1))

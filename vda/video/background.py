"""Background subtraction for a fixed camera."""

from collections.abc import Sequence
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import subsample_by_stride
from vda.data.images import ImageArray
from vda.video.contrast import compute_colour_statistics

# All values are empirical.
MIN_BACKGROUND_IMAGES, MAX_BACKGROUND_IMAGES = 8, 25
MAX_MODEL_SIDE = 400  # pixels; larger images are downscaled
# A foreground pixel differs from the background by more than each of these three.
NOISE_MULTIPLIER = 4.0  # times the median difference
CONTRAST_FRACTION = 0.3  # of the background's standard deviation
MIN_DIFFERENCE = 2  # grey levels
MIN_CAMERA_MOTION_DIFFERENCE = 4  # grey levels
MAX_CHANGED_FRACTION = 0.4  # if more of the pixels change, the camera is not fixed
CLOSING_KERNEL = np.ones((5, 3), np.uint8)
MIN_MOVING_FRACTION = 0.2  # a box with more foreground than this is moving


class BackgroundModel:
    """The per-pixel median over time.

    Attributes:
        median: The downscaled background image.
        threshold: The difference from `median`, in grey levels, above which a pixel is foreground.
        changed_fraction: The fraction of pixels that differ from `median`, over all the images.
    """

    def __init__(self, images: Sequence[ImageArray]) -> None:
        downscaled = np.stack([_downscale_and_blur(image) for image in images])
        self.median = np.median(downscaled, 0).astype(np.uint8)
        differences = np.stack([self._compute_difference(image) for image in downscaled])
        contrast_threshold = CONTRAST_FRACTION * compute_colour_statistics(self.median)[1]
        noise_threshold = NOISE_MULTIPLIER * np.median(differences)
        self.threshold = max(noise_threshold, contrast_threshold, MIN_DIFFERENCE)
        # This omits noise_threshold, because camera motion inflates the median difference.
        is_changed = differences > max(contrast_threshold, MIN_CAMERA_MOTION_DIFFERENCE)
        self.changed_fraction = float(is_changed.mean())

    @classmethod
    def from_images(cls, images: Sequence[ImageArray]) -> Self | None:
        """Fit to `images`. Return None if they are too few, differ in size, or the camera moves."""
        samples = subsample_by_stride(images, MAX_BACKGROUND_IMAGES)
        if len(samples) < MIN_BACKGROUND_IMAGES or len({image.shape for image in images}) > 1:
            return None
        model = cls(samples)
        return model if model.changed_fraction < MAX_CHANGED_FRACTION else None

    def compute_foreground_mask(self, image: ImageArray) -> NDArray[np.uint8]:
        """Return an (H, W) mask that is 255 where the (H, W, 3) `image` is not background."""
        is_foreground = self._compute_difference(_downscale_and_blur(image)) > self.threshold
        mask = is_foreground.astype(np.uint8) * 255
        closed_mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, CLOSING_KERNEL)
        return np.asarray(cv2.resize(closed_mask, image.shape[1::-1]), np.uint8)

    def _compute_difference(self, downscaled_image: ImageArray) -> NDArray[np.uint8]:
        red, green, blue = cv2.split(cv2.absdiff(downscaled_image, self.median))
        return np.maximum(np.maximum(red, green), blue)


def compute_foreground_fractions(
    mask: NDArray[np.uint8], boxes: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Return the (N,) fraction of each of `boxes` (N, 4) that the (H, W) `mask` covers."""
    integral = cv2.integral(mask, sdepth=cv2.CV_64F)
    x1, y1, x2, y2 = boxes.round().clip(0, np.tile(mask.shape[::-1], 2)).astype(int).T
    sums = integral[y2, x2] - integral[y1, x2] - integral[y2, x1] + integral[y1, x1]
    return sums / (255 * np.maximum((x2 - x1) * (y2 - y1), 1))


def find_moving_boxes(mask: NDArray[np.uint8], boxes: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return whether each of `boxes` (N, 4) is moving, according to the foreground `mask`."""
    return compute_foreground_fractions(mask, boxes) > MIN_MOVING_FRACTION


def _downscale_and_blur(image: ImageArray) -> ImageArray:
    scale = min(1, MAX_MODEL_SIDE / max(image.shape))
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    downscaled = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.GaussianBlur(downscaled, (3, 3), 0), np.uint8)

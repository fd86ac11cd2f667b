"""The size at which the camera pipeline keeps frames in memory."""

import cv2
import numpy as np

from vda.data.images import ImageArray

MAX_SIDE = 1344  # pixels; detectors do not use a higher resolution


def limit_image_size(image: ImageArray, max_side: int = MAX_SIDE) -> ImageArray:
    """Return the (H, W, 3) `image` downscaled to at most `max_side`, to save memory."""
    if (size := get_limited_size(image, max_side)) == image.shape[1::-1]:
        return image
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)


def get_limited_size(image: ImageArray, max_side: int = MAX_SIDE) -> tuple[int, ...]:
    """Return the (width, height) of the (H, W, 3) `image`, scaled down to at most `max_side`."""
    scale = min(1, max_side / max(image.shape))
    return tuple(max(1, round(side * scale)) for side in image.shape[1::-1])

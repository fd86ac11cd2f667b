"""Draw class masks on images."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_low_discrepancy_value
from vda.data.classes import normalize_class_name
from vda.data.drawing import THUMBNAIL_WIDTH, resize_to_fit
from vda.data.images import ImageArray
from vda.data.segmentation.encoding import IGNORE_INDEX, LabelMap
from vda.data.segmentation.label_sets import CITYSCAPES_COLOURS

OPACITY = 0.6
SATURATION, BRIGHTNESSES = 0.8, (1, 0.7)  # of the colours of other classes than Cityscapes'


@lru_cache(maxsize=8)
def build_palette(classes: tuple[str, ...]) -> NDArray[np.uint8]:
    """Return the (256, 3) RGB colour of each label: Cityscapes' by name, and black if ignored."""
    palette = np.zeros((IGNORE_INDEX + 1, 3), np.uint8)
    for index, name in enumerate(classes):
        brightness = BRIGHTNESSES[index % len(BRIGHTNESSES)]
        colour = colorsys.hsv_to_rgb(get_low_discrepancy_value(index), SATURATION, 255 * brightness)
        name = normalize_class_name(name)
        palette[index] = CITYSCAPES_COLOURS.get("traffic sign" if name == "sign" else name, colour)
    return palette


def draw_overlay(image: ImageArray, labels: LabelMap, classes: Sequence[str]) -> ImageArray:
    """Return `image` blended with the colours of `labels`, which index `classes`."""
    colours = cv2.applyColorMap(labels, build_palette(tuple(classes))[:, None])
    return np.asarray(cv2.addWeighted(image, 1 - OPACITY, colours, OPACITY, 0), np.uint8)


def draw_thumbnail(image: ImageArray, labels: LabelMap, classes: Sequence[str]) -> ImageArray:
    """Return `draw_overlay` at the size for a report."""
    return resize_to_fit(draw_overlay(image, labels, classes), THUMBNAIL_WIDTH, THUMBNAIL_WIDTH)[0]


def list_legend_colours(classes: Sequence[str]) -> dict[str, str]:
    """Return the CSS colour of each of `classes`."""
    palette = build_palette(tuple(classes))
    return {name: f"#{palette[index].tobytes().hex()}" for index, name in enumerate(classes)}

"""Draw a dataset's labels on its images, and the drawing primitives that reports share."""

from collections.abc import Sequence

import cv2
import numpy as np

from vda.data.dataset import Record
from vda.data.images import ImageArray, read_image

THUMBNAIL_WIDTH = 640  # pixels
WHITE = 255, 255, 255
BLACK = 0, 0, 0
CLASS_COLOURS = [
    (255, 196, 0),
    (0, 220, 255),
    (255, 110, 200),
    (120, 255, 110),
    (255, 130, 70),
    (170, 140, 255),
    (255, 255, 130),
    (0, 190, 150),
    (255, 70, 70),
    (90, 150, 255),
]

# Layout, in pixels, for the default font size of `draw_text`.
TAG_HEIGHT = 15
TAG_RIGHT_MARGIN = 60  # a class tag starts at least this far from the right edge
CAPTION_HEIGHT = 18
TILE_GAP = 6
# A caption shows only the end of the image's path.
CAPTION_PATH_PARTS = 6
CAPTION_CHARACTERS = 90


def get_class_colour(label: int) -> tuple[int, int, int]:
    """Return the RGB colour of class index `label`. Colours repeat after the last one."""
    return CLASS_COLOURS[label % len(CLASS_COLOURS)]


def draw_labels(record: Record, classes: Sequence[str]) -> ImageArray:
    """Return a thumbnail of `record`'s image with its boxes, above a caption with its path.

    Objects have their class's colour. Ignore regions are shaded and crossed out.

    Args:
        record: One image of a dataset.
        classes: The class names that `record.labels` index.
    """
    canvas, scale = resize_to_fit(read_image(record.path), THUMBNAIL_WIDTH, THUMBNAIL_WIDTH)
    boxes = (record.boxes * scale).round().astype(int)
    for x1, y1, x2, y2 in boxes[record.ignored].tolist():
        canvas[y1:y2, x1:x2] = canvas[y1:y2, x1:x2] // 2 + 64  # 50% blend with mid-grey
        outline = np.array([(x1, y1), (x2, y2), (x2, y1), (x1, y1), (x1, y2), (x2, y2)])
        cv2.polylines(canvas, [outline], False, WHITE, 1, cv2.LINE_AA)

    # Draw one tag per class, because a tag per box would cover small objects.
    tag_corners = {}
    is_object = ~record.ignored
    for box, label in zip(boxes[is_object].tolist(), record.labels[is_object], strict=True):
        x1, y1, x2, y2 = box
        cv2.rectangle(canvas, (x1, y1), (x2, y2), get_class_colour(label), 1)
        tag_corners[label] = min(x1, canvas.shape[1] - TAG_RIGHT_MARGIN), max(0, y1 - TAG_HEIGHT)
    for label, corner in tag_corners.items():
        draw_text(canvas, classes[label], corner, get_class_colour(label))

    path_suffix = "/".join(record.path.parts[-CAPTION_PATH_PARTS:])[-CAPTION_CHARACTERS:]
    return add_caption(canvas, path_suffix)


def add_caption(image: ImageArray, text: str) -> ImageArray:
    """Return `image`, padded to THUMBNAIL_WIDTH, above one line of `text`."""
    caption = np.full((CAPTION_HEIGHT, THUMBNAIL_WIDTH, 3), 255, np.uint8)
    draw_text(caption, text, (0, 0), WHITE)
    return np.vstack([_pad_image(image, len(image), THUMBNAIL_WIDTH), caption])


def tile_images(images: Sequence[ImageArray], columns: int = 3) -> ImageArray:
    """Return a grid of `images`, `columns` per row. Each is at most THUMBNAIL_WIDTH wide."""
    tile_width = THUMBNAIL_WIDTH + TILE_GAP
    grid_width = tile_width * min(columns, len(images))
    rows = []
    for start in range(0, len(images), columns):
        row_images = images[start : start + columns]
        height = max(map(len, row_images)) + TILE_GAP
        row = np.hstack([_pad_image(image, height, tile_width) for image in row_images])
        rows.append(_pad_image(row, height, grid_width))
    return np.vstack(rows)


def resize_to_fit(image: ImageArray, width: int, height: int) -> tuple[ImageArray, float]:
    """Return a copy of `image` scaled to fit `width` x `height`, and the scale factor."""
    scale = min(width / image.shape[1], height / image.shape[0])
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, size, interpolation=interpolation), np.uint8), scale


def draw_text(
    canvas: np.ndarray, text: str, corner: tuple[int, int], colour: Sequence[int], size: float = 0.4
) -> None:
    """Draw black `text` on a filled rectangle, in place.

    Args:
        canvas: An RGB image (height, width, 3).
        text: One line of text.
        corner: The rectangle's top-left (x, y).
        colour: The rectangle's RGB colour.
        size: OpenCV's font scale.
    """
    font = cv2.FONT_HERSHEY_SIMPLEX
    (width, height), descent = cv2.getTextSize(text, font, size, 1)
    x, y = corner
    cv2.rectangle(canvas, corner, (x + width + 3, y + height + descent + 1), colour, cv2.FILLED)
    cv2.putText(canvas, text, (x + 2, y + height + 1), font, size, BLACK, 1, cv2.LINE_AA)


def _pad_image(image: ImageArray, height: int, width: int) -> ImageArray:
    """Pad `image` with white at the bottom and right, to `height` x `width`."""
    margins = (0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)
    return np.pad(image, margins, constant_values=255)

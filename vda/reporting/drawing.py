"""Draw detections on images, for reports."""

from collections.abc import Sequence

import cv2
import numpy as np

from vda.core.boxes import compute_iou_matrix
from vda.core.subsampling import get_uniform_indices
from vda.data.classes import find_class_indices
from vda.data.dataset import Dataset, Record
from vda.data.drawing import (
    TAG_HEIGHT,
    THUMBNAIL_WIDTH,
    WHITE,
    draw_text,
    get_class_colour,
    resize_to_fit,
)
from vda.data.images import ImageArray, read_image
from vda.evaluation.label_free import CONFIDENT_SCORE

MAX_SAMPLE_HEIGHT = 10 * THUMBNAIL_WIDTH  # pixels; bounds the upscaling of a very narrow image
SCORE_TAG_WIDTH = 30  # pixels
# A more crowded image gets thin lines, and then no scores.
MAX_THICK_BOXES, MAX_TAGGED_BOXES = 8, 20


def draw_sample_images(
    detections: Dataset, ground_truth: Dataset, count: int = 6
) -> dict[str, ImageArray]:
    """Draw confident detections in colour, over ground-truth boxes in thin white lines.

    Args:
        detections: Predicted boxes with scores.
        ground_truth: Labels of the same images, in the same order.
        count: The maximum number of images, which are sampled uniformly.

    Returns:
        A thumbnail of each sampled image, keyed by its path.
    """
    return {
        str(detections.files[index]): _draw_sample_image(
            detections[index], detections.classes, ground_truth[index], ground_truth.classes
        )
        for index in get_uniform_indices(len(detections), count)
    }


def draw_detections(
    image: ImageArray,
    prediction: tuple[np.ndarray, np.ndarray, np.ndarray],
    classes: Sequence[str],
    min_score: float = CONFIDENT_SCORE,
) -> ImageArray:
    """Return a thumbnail of `image` with its detections.

    Args:
        image: An RGB image (height, width, 3).
        prediction: Boxes (N, 4) in the pixels of `image`, labels (N,) and scores (N,).
        classes: The class names that the labels index.
        min_score: Detections with a lower score are not drawn.
    """
    boxes, labels, scores = prediction
    canvas, scale = resize_to_fit(image, THUMBNAIL_WIDTH, THUMBNAIL_WIDTH)
    _draw_confident_boxes(canvas, boxes * scale, labels, scores, classes, min_score)
    return canvas


def _draw_sample_image(
    detections: Record,
    classes: Sequence[str],
    ground_truth: Record,
    ground_truth_classes: Sequence[str],
) -> ImageArray:
    """Draw one image's `detections`, and its `ground_truth` objects that are of `classes`."""
    canvas, scale = resize_to_fit(read_image(detections.path), THUMBNAIL_WIDTH, MAX_SAMPLE_HEIGHT)
    # The appended -1 is the entry for the label ANY_CLASS, which is -1.
    class_indices = np.array([*find_class_indices(ground_truth_classes, classes), -1])
    is_drawn = (class_indices[ground_truth.labels] >= 0) & ~ground_truth.ignored
    for x1, y1, x2, y2 in (ground_truth.boxes[is_drawn] * scale).round().astype(int).tolist():
        cv2.rectangle(canvas, (x1, y1), (x2, y2), WHITE, 1)
    boxes = detections.boxes * scale
    _draw_confident_boxes(canvas, boxes, detections.labels, detections.scores, classes)
    return canvas


def _draw_confident_boxes(
    canvas: ImageArray,
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    classes: Sequence[str],
    min_score: float = CONFIDENT_SCORE,
) -> None:
    """Draw each box, its score where that covers nothing, and a legend with the class counts."""
    is_drawn = scores >= min_score
    corners, labels = boxes[is_drawn].round().astype(int), labels[is_drawn]
    thickness = 1 if len(corners) > MAX_THICK_BOXES else 2
    for (x1, y1, x2, y2), label in zip(corners.tolist(), labels, strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2, y2), get_class_colour(label), thickness)

    occupied = corners.tolist()
    for box, label, score in zip(corners.tolist(), labels, scores[is_drawn], strict=True):
        tag = [box[0], box[1] - TAG_HEIGHT, box[0] + SCORE_TAG_WIDTH, box[1]]
        covers_box = compute_iou_matrix(np.array([tag]), np.array(occupied)).any()
        if tag[1] >= 0 and not covers_box and len(corners) <= MAX_TAGGED_BOXES:
            draw_text(canvas, f"{score:.2f}", (tag[0], tag[1]), get_class_colour(label))
            occupied.append(tag)
    for row, (label, count) in enumerate(zip(*np.unique(labels, return_counts=True), strict=True)):
        corner = 0, len(canvas) - (row + 1) * TAG_HEIGHT
        draw_text(canvas, f"{classes[label]}: {count}", corner, get_class_colour(label))

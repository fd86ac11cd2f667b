"""Comparing an exported graph's boxes, labels and scores with those of its detector."""

import logging
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.boxes import compute_iou_matrix
from vda.data.images import ImageArray
from vda.detection.onnx.check_images import IMAGE_COUNT, CheckImages
from vda.detection.onnx.tracing import InputShape
from vda.detection.predictor import Prediction, Predictor
from vda.detection.predictors.onnx_session import OnnxSession
from vda.detection.predictors.onnx_vda import VdaOnnxPredictor
from vda.errors import UserError

log = logging.getLogger(__name__)

# Tracing sees one (width, height), and may have specialized the graph to it.
OTHER_SIZES = (1242, 375), (301, 403)
# The remaining values are empirical.
COMPARED_DETECTION_COUNT = 20  # per image; lower ranks depend on ties at the detection limit
MIN_IOU = 0.9
BOX_TOLERANCE = 0.5  # pixels; for boxes that are too small for `MIN_IOU`
SCORE_TOLERANCE = 0.02
# Weighted by score. It is below 1 because NMS can keep either of two boxes with equal scores.
MIN_MATCH_FRACTION = 0.9


def verify_graph(
    session: OnnxSession, detector: Predictor, input_shape: InputShape, check_images: CheckImages
) -> None:
    """Raise a UserError unless the graph of `session` reproduces `detector` on `check_images`.

    All images run at the graph's fixed size, or else at the size of the first. A graph without a
    fixed size also runs the image with the highest total score at each of `OTHER_SIZES`.
    """
    graph = VdaOnnxPredictor(session, dynamic_batch_size=IMAGE_COUNT)
    images, source, is_default = check_images
    if len(images) == 1:  # a batch of different images shows whether the graph mixes them
        images = [*images, images[0][:, ::-1]]
    first_size = input_shape.size or (images[0].shape[1], images[0].shape[0])
    compared_count = 0
    for width, height in [first_size, *([] if input_shape.size else OTHER_SIZES)]:
        resized_images = [_resize_image(image, width, height) for image in images]
        expected = list(detector.predict(resized_images))
        try:
            compared_count += _compare_predictions(list(graph.predict(resized_images)), expected)
        except UserError as error:
            raise UserError(
                f"{session.path}: not written, because the exported graph does not reproduce the "
                f"model on {source} at {width}x{height}.{_format_advice(input_shape)} "
                f"Cause: {str(error).removeprefix(f'{session.path}: ')}"
            ) from error
        images = [images[np.argmax([prediction.scores.sum() for prediction in expected])]]

    if compared_count:
        log.info("Compared %d detections with the model's, on %s", compared_count, source)
        return
    problem = (
        f"the model detects nothing in {source}, so the graph's boxes and labels cannot be "
        "verified. Give --check-images that show its classes."
    )
    if not is_default:
        raise UserError(f"{session.path}: not written, because {problem}")
    log.warning("%s: %s", session.path, problem)


def _compare_predictions(actual: Sequence[Prediction], expected: Sequence[Prediction]) -> int:
    """Return the number of `expected` detections compared. Raise a UserError on a mismatch."""
    for problem, predictions, references in (
        ("the model's detections are missing from the graph's", expected, actual),
        ("the graph's detections are missing from the model's", actual, expected),
    ):
        top_detections = [
            prediction.select(np.arange(len(prediction.scores))[:COMPARED_DETECTION_COUNT])
            for prediction in predictions
        ]
        is_matched = np.concatenate([*map(_find_matches, top_detections, references)])
        scores = np.concatenate([detections.scores for detections in top_detections])
        if not scores[is_matched].sum() >= MIN_MATCH_FRACTION * scores.sum():  # NaN fails too
            raise UserError(f"{(~is_matched).sum()} of {len(scores)} of {problem}")
    return sum(min(len(prediction.scores), COMPARED_DETECTION_COUNT) for prediction in expected)


def _find_matches(prediction: Prediction, reference: Prediction) -> NDArray[np.bool_]:
    """Return whether `reference` has the box, label and score of each detection in `prediction`."""
    is_match = compute_iou_matrix(prediction.boxes, reference.boxes) >= MIN_IOU
    is_match |= np.abs(prediction.boxes[:, None] - reference.boxes).max(2) <= BOX_TOLERANCE
    is_match &= prediction.labels[:, None] == reference.labels
    is_match &= np.abs(prediction.scores[:, None] - reference.scores) <= SCORE_TOLERANCE
    return np.asarray(is_match.any(1))


def _resize_image(image: ImageArray, width: int, height: int) -> ImageArray:
    return np.asarray(cv2.resize(image, (width, height)), np.uint8)


def _format_advice(input_shape: InputShape) -> str:
    """Return which dynamic dimensions of `input_shape` to fix, or "" if it has none."""
    options = [] if input_shape.size else ["--size"]
    if input_shape.batch_size == "dynamic":
        options.append("--batch-size")
    return f" Try a fixed {' or '.join(options)}." if options else ""

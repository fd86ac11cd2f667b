"""Generating pseudo-labels from tracks."""

import numpy as np
import pytest

from tests.helpers.cameras import (
    BACKGROUND,
    DISTANT_BOX,
    FRAMES,
    SCENE,
    STATIC_BOX,
    generate_pseudo_labels,
    get_moving_box,
    make_prediction,
    predict_moving_box,
)
from vda.core.boxes import compute_iou_matrix
from vda.data.batches import IGNORE_LABEL
from vda.data.frames import Frame
from vda.detection.predictor import Prediction
from vda.video.recipe import PLAIN, Recipe

WITH_BACKGROUND = Recipe(background=True)


def get_label(frame, box):
    """Return the class index or IGNORE_LABEL that `frame` has for `box`; None is background."""
    is_match = compute_iou_matrix(np.array([box], float), frame.boxes)[0] > 0.7
    return frame.labels[is_match][0] if is_match.any() else None


def get_moving_box_labels(pseudo_labels, *frame_numbers):
    return [get_label(pseudo_labels[number], get_moving_box(number)) for number in frame_numbers]


def test_confident_track_confirms_low_scores_and_fills_gaps():
    predictions = predict_moving_box()
    predictions[10] = make_prediction((get_moving_box(10), 0.3))
    predictions[15] = predictions[16] = make_prediction()
    assert get_moving_box_labels(generate_pseudo_labels(predictions), 10, 15, 16) == [0, 0, 0]
    thresholded = generate_pseudo_labels(predictions, PLAIN)
    assert get_moving_box_labels(thresholded, 9, 10, 15) == [0, IGNORE_LABEL, None]


def test_boxes_are_smoothed_and_interpolated_between_key_frames():
    jitter = np.random.default_rng(0).normal(0, 1.5, (31, 4))
    predictions = {
        number: make_prediction((get_moving_box(number) + jitter[number], 0.95))
        for number in range(1, 31, 2)
    }
    frames = generate_pseudo_labels(predictions).values()
    errors = [abs(frame.boxes[0] - get_moving_box(frame.number)) for frame in frames]
    assert len(errors) == 29 and np.mean(errors) < 0.8 * abs(jitter[1::2]).mean()


@pytest.mark.parametrize(
    ("score", "expected"), [(0.5, None), (0.8, IGNORE_LABEL), (0.99, IGNORE_LABEL)]
)
def test_isolated_detection_is_background_or_ignored_by_score(score, expected):
    predictions = predict_moving_box(extra=(DISTANT_BOX, score), extra_frames=[12])
    assert get_label(generate_pseudo_labels(predictions)[12], DISTANT_BOX) == expected


def test_static_clutter_is_background_if_its_class_moves():
    predictions = predict_moving_box(extra=(STATIC_BOX, 0.8))
    assert get_label(generate_pseudo_labels(predictions)[12], STATIC_BOX) == IGNORE_LABEL
    frame = generate_pseudo_labels(predictions, WITH_BACKGROUND, BACKGROUND)[12]
    assert get_label(frame, STATIC_BOX) is None


def test_confident_static_track_is_an_object():
    static_only = {number: make_prediction((STATIC_BOX, 0.92)) for number in range(1, 31)}
    with_moving_box = predict_moving_box(extra=(STATIC_BOX, 0.96), extra_frames=range(6, 31))
    for predictions in static_only, with_moving_box:
        frame = generate_pseudo_labels(predictions, WITH_BACKGROUND, BACKGROUND)[12]
        assert get_label(frame, STATIC_BOX) == 0


def test_unrelated_images_fall_back_to_thresholding():
    images = np.random.default_rng(0).integers(256, size=(30, 6, 15, 3), dtype=np.uint8)
    images = images.repeat(20, 1).repeat(20, 2)
    frames = [Frame(number, 0, image) for number, image in enumerate(images, 1)]
    predictions = {
        number: make_prediction((get_moving_box(number % 2), 0.95)) for number in range(1, 31)
    }
    pseudo_labels = generate_pseudo_labels(predictions, frames=frames).values()
    assert [frame.labels.tolist() for frame in pseudo_labels] == [[0]] * 30
    assert all((frame.boxes == predictions[frame.number].boxes).all() for frame in pseudo_labels)


def test_appearance_model_extends_track_while_object_is_visible():
    predictions = predict_moving_box(range(1, 16)) | dict.fromkeys(range(16, 31), make_prediction())
    recipe = Recipe(appearance=True)
    assert get_moving_box_labels(generate_pseudo_labels(predictions), 18) == [None]
    assert get_moving_box_labels(generate_pseudo_labels(predictions, recipe), 18) == [0]
    frames = [*FRAMES[:15], *(frame._replace(picture=SCENE) for frame in FRAMES[15:])]
    assert len(generate_pseudo_labels(predictions, recipe, frames=frames)[16].boxes) == 0


def label_timestamped_frames(timestamps, key_numbers):
    """Label a box that moves 10 pixels per second, and is static during a 600-second pause."""
    image = np.tile(np.arange(200, dtype=np.uint8)[:, None], (80, 1, 3))
    frames = [Frame(number, seconds, image) for number, seconds in enumerate(timestamps, 1)]
    boxes = [0, 10, 40, 70] + 10 * np.outer(timestamps % 600, [1, 0, 1, 0])
    predictions = {
        number: Prediction.from_lists(boxes[number - 1], [0], [0.95]) for number in key_numbers
    }
    return generate_pseudo_labels(predictions, frames=frames), boxes


def test_labels_are_not_interpolated_across_pause():
    timestamps = np.arange(31) / 10 + 600 * (np.arange(31) >= 16)
    pseudo_labels, _ = label_timestamped_frames(timestamps, range(1, 32, 3))
    assert sorted(pseudo_labels) == [*range(1, 17), *range(19, 32)]
    assert pseudo_labels[16].track_ranks != pseudo_labels[19].track_ranks  # two separate tracks


def test_labels_are_interpolated_by_timestamp():
    timestamps = np.cumsum(np.tile([0.36, 0.04], 15))
    pseudo_labels, boxes = label_timestamped_frames(timestamps, range(2, 31, 2))
    np.testing.assert_allclose(pseudo_labels[15].boxes, [boxes[14]], atol=0.1)

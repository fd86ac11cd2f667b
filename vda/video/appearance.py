"""Extend tracks past their ends with appearance models (Gaidon and Vig 2015, ODAMOT).

Each track has a linear model, tied to its class's model by a shared regularizer. Departures from
the paper: the loss is squared, which gives a closed form, and the features are the colours and
gradients of a thumbnail, which makes them independent of the detector.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.boxes import compute_iou_matrix
from vda.core.subsampling import subsample_by_stride
from vda.data.frames import Frame
from vda.data.images import ImageArray
from vda.detection.pseudo_labels.types import Track
from vda.video.timing import DURATION_TOLERANCE
from vda.video.track_linking import interpolate_track

Array = NDArray[np.float64]

# All values are empirical.
THUMBNAIL_SIZE = 6, 10  # width, height
NORM_OFFSET = 20  # added to a feature vector's norm, so that flat patches are not amplified
BIAS_FEATURE = 0.3
COUPLING, SHRINKAGE = 0.5, 0.1  # see fit_multitask_ridge
MAX_TRAINING_BOXES = 8  # per track
MAX_EXTENSION_FRAMES = 4  # key frames, in each direction
MAX_STEP_SECONDS = 1.0 + DURATION_TOLERANCE
MIN_MATCH_SCORE = 0.6  # the regression target is 1 on the object and 0 around it
MAX_NEIGHBOR_IOU = 0.3  # of a new box with the other tracks of its class
# Offsets (x, y) in units of the box's width and height.
SEARCH_OFFSETS = np.array(list(product([-0.3, -0.15, 0, 0.15, 0.3], [-0.1, 0, 0.1])))
NEGATIVE_OFFSETS = np.array(
    [(-1, 0), (1, 0), (-0.5, 0), (0.5, 0), (0, -0.6), (0, 0.6), (-2, 0), (2, 0)]
)


def fit_multitask_ridge(
    tasks: Sequence[tuple[Array, Array]], coupling: float, shrinkage: float
) -> Array:
    """Minimize `sum_t (|X_t w_t - y_t|^2 + coupling |w_t - c|^2) + shrinkage |c|^2` over w and c.

    Args:
        tasks: The features X_t (N_t, D) and targets y_t (N_t,) of each of T tasks.
        coupling: The weight that pulls each task's model w_t towards the shared model c.
        shrinkage: The L2 penalty on c.

    Returns:
        The (T, D) models w_t.
    """
    # Invert each task's Gram matrix, which is small because N_t < D.
    solved_tasks = [
        (coupling * x.T @ np.linalg.inv(x @ x.T + coupling * np.eye(len(x))), x, y)
        for x, y in tasks
    ]
    regularizer = shrinkage * np.eye(tasks[0][0].shape[1])
    normal_matrix = sum((gain @ x for gain, x, _ in solved_tasks), regularizer)
    right_side = np.sum([gain @ y for gain, _, y in solved_tasks], 0)
    shared = np.linalg.solve(normal_matrix, right_side)
    return np.array([shared + gain @ (y - x @ shared) / coupling for gain, x, y in solved_tasks])


def extend_tracks(tracks: Sequence[Track], key_frames: Sequence[Frame]) -> list[Track]:
    """Return copies of `tracks`, extended both ways over `key_frames` while the object matches.

    The added entries have a frame number and a box, but no score.
    """
    tracks = deepcopy(list(tracks))
    frames = {frame.number: frame for frame in key_frames}
    for label in sorted({track.label for track in tracks}):
        class_tracks = [track for track in tracks if track.label == label]
        tasks = [_build_training_set(track, frames) for track in class_tracks]
        models = fit_multitask_ridge(tasks, COUPLING, SHRINKAGE)
        for track, model in zip(class_tracks, models, strict=True):
            if track.length > 1:
                for direction in -1, 1:
                    _extend_track(track, model, direction, frames, class_tracks)
    return tracks


def _extend_track(
    track: Track,
    model: Array,
    direction: int,
    frames: Mapping[int, Frame],
    class_tracks: Sequence[Track],
) -> None:
    """Add boxes to `track` in place: after its end if `direction` is 1, before its start if -1."""
    frame_numbers = sorted(frames)
    timestamps = {number: frame.seconds for number, frame in frames.items()}
    for _ in range(MAX_EXTENSION_FRAMES):
        end_number = track.frame_numbers[-1 if direction > 0 else 0]
        index = frame_numbers.index(end_number) + direction
        if not 0 <= index < len(frame_numbers):
            return
        number = frame_numbers[index]
        if abs(timestamps[number] - timestamps[end_number]) > MAX_STEP_SECONDS:
            return
        [predicted_box] = interpolate_track(track, [number], timestamps)
        occupied_boxes = [
            other.boxes[other.frame_numbers.index(number)]
            for other in class_tracks
            if number in other.frame_numbers
        ]
        image = frames[number].picture
        box = _find_match(model, image, predicted_box, np.reshape(occupied_boxes, (-1, 4)))
        if box is None:
            return
        insertion_index = track.length if direction > 0 else 0
        track.frame_numbers.insert(insertion_index, number)
        track.boxes.insert(insertion_index, box)


def _find_match(
    model: Array, image: ImageArray, predicted_box: Array, occupied_boxes: Array
) -> Array | None:
    """Return the box near `predicted_box` that `model` scores highest, if it is acceptable."""
    candidates = _shift_box(predicted_box, SEARCH_OFFSETS)
    scores = _extract_features(image, candidates) @ model
    best = candidates[scores.argmax()]
    is_inside = (best[:2] >= 0).all() and (best[2:] <= image.shape[1::-1]).all()
    is_unoccupied = compute_iou_matrix(best[None], occupied_boxes).max(initial=0) < MAX_NEIGHBOR_IOU
    return best if scores.max() > MIN_MATCH_SCORE and is_inside and is_unoccupied else None


def _build_training_set(track: Track, frames: Mapping[int, Frame]) -> tuple[Array, Array]:
    """Return features and targets: 1 for boxes of `track`, and 0 for shifted copies of them."""
    detections = list(zip(track.frame_numbers, track.boxes, strict=True))
    detections = subsample_by_stride(detections, MAX_TRAINING_BOXES)
    offsets = np.vstack([(0, 0), NEGATIVE_OFFSETS])
    features = [
        _extract_features(frames[number].picture, _shift_box(box, offsets))
        for number, box in detections
    ]
    targets = np.tile(np.arange(len(offsets)) == 0, len(detections))
    return np.vstack(features), targets.astype(float)


def _shift_box(box: NDArray[np.floating], offsets: Array) -> Array:
    return box + np.tile(offsets * (box[2:] - box[:2]), 2)


def _extract_features(image: ImageArray, boxes: Array) -> Array:
    """Return the (N, D) centred colours and absolute gradients of the thumbnails of `boxes`."""
    features = []
    for box in boxes:
        size = np.maximum(box[2:] - box[:2], 2).astype(int).tolist()
        centre = ((box[:2] + box[2:]) / 2).clip(0, np.array(image.shape[1::-1]) - 1)
        patch = cv2.getRectSubPix(image, size, centre.tolist())
        thumbnail = cv2.resize(patch, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(float)
        colours = thumbnail - thumbnail.mean((0, 1))
        gradients = [np.abs(np.diff(thumbnail.mean(2), axis=axis)) for axis in (0, 1)]
        vector = np.concatenate([part.ravel() for part in (colours, *gradients)])
        features.append(np.append(vector / (np.linalg.norm(vector) + NORM_OFFSET), BIAS_FEATURE))
    return np.array(features)

"""Matching labelled images to frames, in `evaluate` and in the camera commands' scorer."""

import json

import numpy as np
import pytest
from PIL import Image

from vda.data.frames import ALL_FRAMES, open_source, write_video
from vda.detection.predictor import Prediction
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate
from vda.video.ground_truth import GroundTruthScorer

WIDTH, HEIGHT, FRAME_COUNT = 320, 16, 30
EVERY_FRAME = range(1, FRAME_COUNT + 1)


def write_labels(directory, frame_by_name, empty_frames=(), scale=1):
    """Write COCO labels. A frame's box is at x = 10 * frame, so a wrong match has an IoU of 0."""
    images = [
        {"id": frame, "file_name": f"images/{name}", "width": scale * WIDTH, "height": HEIGHT}
        for name, frame in frame_by_name.items()
    ]
    annotations = [
        {"id": frame, "image_id": frame, "category_id": 1, "bbox": [10 * frame, 2, 8, 8]}
        for frame in frame_by_name.values()
        if frame not in empty_frames
    ]
    categories = [{"id": 1, "name": "car"}]
    path = directory / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def write_detections(directory, frames, box_frames=None):
    """Write one row for each of `frames`, with the box of the same entry of `box_frames`."""
    pairs = zip(frames, box_frames or frames, strict=True)
    path = directory / "detections.txt"
    rows = [f"{frame},-1,{10 * box_frame + 1},3,8,8,0.9,1,-1,-1\n" for frame, box_frame in pairs]
    path.write_text("".join(rows))
    return path


def write_images(directory, names):
    directory.mkdir()
    for name in names:
        Image.new("RGB", (WIDTH, HEIGHT)).save(directory / name)
    return directory


def evaluate_with_camera_scorer(labels, source, box_frames=EVERY_FRAME, frames=ALL_FRAMES):
    count = len(box_frames)
    boxes = [[10 * frame, 2, 10 * frame + 8, 10] for frame in box_frames]
    prediction = Prediction.from_lists(boxes, [0] * count, [0.9] * count)
    scorer = GroundTruthScorer(labels, open_source(source), ["car"])
    return scorer.compute_ap(frames, np.arange(1, count + 1), prediction, ["car"])


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("matching") / "video.mp4"
    write_video(path, np.zeros((FRAME_COUNT, HEIGHT, WIDTH, 3), np.uint8), (WIDTH, HEIGHT), 10)
    return path


@pytest.mark.parametrize(
    "frame_by_name",
    [
        {f"{n:06}.jpg": n for n in (10, 20, 30)},
        {f"door_{n}.jpg": n for n in range(11, 21)},
        {f"frame_{n:06}.jpg": n + 1 for n in (0, 10, 20)},
        {f"frame_{n:06}.jpg": n for n in (1, 11, 21)},
        {f"frame_{n:06}.PNG": n + 1 for n in (10, 20)},
        {f"{n}.jpg": n + 1 for n in range(12)},
        {f"{n}.jpg": n for n in EVERY_FRAME if n != 7},
        {f"{1699999000 + 7 * n}.jpg": n for n in EVERY_FRAME},
    ],
    ids=lambda frame_by_name: next(iter(frame_by_name)),
)
def test_evaluate_and_camera_scorer_match_labelled_frames(tmp_path, video, frame_by_name):
    labels = write_labels(tmp_path, frame_by_name)
    for metrics in (
        evaluate(labels, write_detections(tmp_path, EVERY_FRAME)),
        evaluate_with_camera_scorer(labels, video),
    ):
        assert (metrics["AP"], metrics["images"]) == (100, len(frame_by_name))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["frame_000010.jpg", "frame_000020.jpg"], "may be frame 10 or 11"),
        (["IMG_0010.jpg", "IMG_0020.jpg"], "neither their order nor their names fit"),
        (["1699999000.jpg", "1699999007.jpg"], "the last frame is 30"),
        (["gate.jpg", "yard.jpg"], "neither their order nor their names fit"),
    ],
)
def test_evaluate_and_camera_scorer_reject_ambiguous_names(tmp_path, video, names, message):
    labels = write_labels(tmp_path, dict(zip(names, (10, 20), strict=True)))
    with pytest.raises(UserError, match=message):
        evaluate(labels, write_detections(tmp_path, EVERY_FRAME))
    with pytest.raises(UserError, match=message):
        evaluate_with_camera_scorer(labels, video)


@pytest.mark.parametrize(
    ("pattern", "first_index", "frames", "image_count"),
    [("{:06}.jpg", 1, range(15, 31), 2), ("frame_{:06}.jpg", 0, range(10, 31, 10), 3)],
)
def test_frames_argument_selects_by_frame_number(
    tmp_path, pattern, first_index, frames, image_count
):
    frame_by_name = {pattern.format(n - 1 + first_index): n for n in (10, 20, 30)}
    metrics = evaluate(
        write_labels(tmp_path, frame_by_name), write_detections(tmp_path, frames), frames=frames
    )
    assert (metrics["AP"], metrics["images"]) == (100, image_count)


@pytest.mark.parametrize("pattern", ["{}.png", "IMG_01{:02}.png"])
@pytest.mark.parametrize("labelled_frames", [EVERY_FRAME, (4, 5, 20)])
def test_deleted_image_does_not_shift_labels(tmp_path, caplog, pattern, labelled_frames):
    remaining_frames = [n for n in EVERY_FRAME if n != 5]
    image_directory = write_images(tmp_path / "images", map(pattern.format, remaining_frames))
    labels = write_labels(tmp_path, {pattern.format(n): n for n in labelled_frames})
    detections = write_detections(tmp_path, range(1, FRAME_COUNT), remaining_frames)
    for metrics in (
        evaluate(labels, detections),
        evaluate_with_camera_scorer(labels, image_directory, remaining_frames),
    ):
        assert (metrics["AP"], metrics["images"]) == (100, len(labelled_frames) - 1)
    assert caplog.text.count(f"1 labelled images, such as {pattern.format(5)}") == 2


def test_images_match_by_number_if_only_zero_padding_differs(tmp_path):
    image_directory = write_images(tmp_path / "frames", ["10.png", "20.png", "30.png"])
    labels = write_labels(tmp_path, {f"{n:06}.jpg": n for n in EVERY_FRAME})
    metrics = evaluate_with_camera_scorer(labels, image_directory, (10, 20, 30))
    assert (metrics["AP"], metrics["images"]) == (100, 3)


def test_labels_of_resized_frames_are_rejected(tmp_path, video):
    with pytest.raises(UserError, match=r"images of 640x16, but .* has 320x16"):
        evaluate_with_camera_scorer(write_labels(tmp_path, {"1.jpg": 1}, scale=2), video)


def test_missing_class_warning_names_evaluated_frame_subset(tmp_path, video, caplog):
    labels = write_labels(tmp_path, {f"{n}.jpg": n for n in EVERY_FRAME}, range(25, 31))
    assert evaluate_with_camera_scorer(labels, video, frames=range(27, 31)) is None
    assert f"the scored part of {labels} (4 of 30 images) has no boxes of 'car'" in caplog.text

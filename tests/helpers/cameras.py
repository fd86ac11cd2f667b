"""Synthetic videos, frame sources and predictions for the tests of the camera pipeline."""

import json

import numpy as np

from vda.data.frames import ALL_FRAMES, Frame, FrameSource, read_frames, write_video
from vda.detection.detect import detect
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.evaluation.average_precision import evaluate
from vda.video.background import BackgroundModel
from vda.video.recipe import Recipe
from vda.video.track_labels import generate_track_pseudo_labels

# Videos of the toy dataset.

LOW_EFFORT = Recipe(effort=0.03)
TOY_CLASSES = ["car", "person"]
TEST_FRAMES = range(129, 193, 2)


def read_images(video):
    return [image for _, image in read_frames(video)]


def add_haze(image):
    return (image * 0.17 + 190).astype(np.uint8)


def save_video(path, images):
    write_video(path, images, images[0].shape[1::-1], 8)
    return path


def compute_ap50(detections, labels, frames=TEST_FRAMES):
    return evaluate(labels, detections, classes=TOY_CLASSES, frames=frames)["AP50"]


def compute_model_ap50(model, video, labels, output_directory, frames=TEST_FRAMES):
    detections = detect(model, video, output_directory, TOY_CLASSES, frames, overwrite=True)
    return compute_ap50(detections, labels, frames)


# A low-contrast scene with one dark box, which a threshold detects.


def _upscale(image, factor):
    return image.repeat(factor, 0).repeat(factor, 1)


LOW_CONTRAST_SCENE = _upscale(np.random.default_rng(0).integers(180, 190, (6, 16, 3), np.uint8), 8)


def render_dark_box(number):
    """Return the low-contrast scene with a dark box at x = 2 * `number`."""
    image = LOW_CONTRAST_SCENE.copy()
    image[10:30, 2 * number : 2 * number + 8] = 170
    return image


def has_contrast_gain(detector):
    """Whether `detector` raises the contrast of its input, without inverting it."""
    return 0 < detector.preprocessing.std[0] < 0.15


def predict_dark_box(image, is_normalized=False):
    """The box scores 0.6, or 0.95 if the detector `is_normalized` in contrast."""
    rows, columns = np.nonzero(image[..., 0] < np.median(image) - 0.7 * np.ptp(image[:8]) - 4)
    if not len(rows):
        return Prediction.from_lists([], [], [])
    box = np.float32([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return Prediction.from_lists(box, [0], [0.95 if is_normalized else 0.6])


def save_dark_box_video(path):
    return save_video(path, [render_dark_box(number) for number in range(1, 13)])


def save_dark_box_labels(directory, frame_numbers):
    content = {
        "images": [
            {"id": number, "file_name": f"stills/{number}.png", "width": 128, "height": 48}
            for number in frame_numbers
        ],
        "annotations": [
            {"id": number, "image_id": number, "category_id": 1, "bbox": [2 * number, 10, 8, 20]}
            for number in frame_numbers
        ],
        "categories": [{"id": 1, "name": "box"}],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return directory / "labels.json"


class TimestampedSource(FrameSource):
    """Distinct 2x2 images at `timestamps`, with the nominal frame rate `rate`."""

    name = "camera"

    def __init__(self, timestamps, rate, live=False):
        self.timestamps, self.rate, self.live = np.asarray(timestamps, float), rate, live

    def get_timestamps(self):
        return self.timestamps

    def frames(self, selection=ALL_FRAMES):
        stop = min(selection.stop, len(self.timestamps) + 1)
        for number in range(selection.start, stop, selection.step):
            image = np.full((2, 2, 3), number % 256, np.uint8)
            yield Frame(number, self.timestamps[number - 1], image)


# A camera by day and by night, in which a detector needs a contrast correction for each.

TEXTURE = np.random.default_rng(0).integers(10, size=(6, 16, 3)).repeat(8, 0).repeat(8, 1)
DAY, NIGHT = 180, 40  # grey levels
PHASE_LENGTH = 60  # frames, at 8 per second


def render_lit_frame(number, level):
    """A low-contrast scene with one moving box."""
    image, left = (TEXTURE + level).astype(np.uint8), 2 * (number % PHASE_LENGTH)
    image[10:30, left : left + 8] = level - 10
    return image


def predict_after_normalization(detector, images):
    """Find the box only if the model's normalisation restores contrast."""
    for image in images:
        mean, std = (np.array(v) for v in (detector.preprocessing.mean, detector.preprocessing.std))
        normalized = (image / 255 - mean) / std
        rows, columns = np.nonzero(image[..., 0] < np.median(image) - 0.9 * np.ptp(image[:8]) - 3)
        count = int(len(rows) > 0 and normalized.std() > 0.1 and abs(normalized.mean()) < 1)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if count else []
        yield Prediction.from_lists(np.float32(box), [0] * count, [0.95] * count)


def render_phases(*levels):
    return [render_lit_frame(number, level) for level in levels for number in range(PHASE_LENGTH)]


# A fixed camera with one moving object, at 10 frames per second.

SCENE = _upscale(np.random.default_rng(0).integers(70, 130, (12, 30, 3), np.uint8), 10)
STATIC_BOX, DISTANT_BOX = [270, 70, 290, 110], [200, 80, 220, 118]
THRESHOLDS = TrackThresholds(accept=0.9, track_start=0.7, track_continue=0.2)


def get_moving_box(number):
    return np.array([10 + 5 * number, 20, 34 + 5 * number, 70.0])


def render_frame(number):
    image = SCENE.copy()
    x1, y1, x2, y2 = get_moving_box(number).astype(int)
    image[y1:y2, x1:x2] = 250, 30, 30
    image[y1 + 10 : y2 - 20, x1 + 6 : x2 - 6] = 10, 10, 240
    return Frame(number, number / 10, image)


FRAMES = [render_frame(number) for number in range(1, 31)]
BACKGROUND = BackgroundModel.from_images([frame.picture for frame in FRAMES])


def make_prediction(*detections):
    """Return a prediction of class 0 from (box, score) pairs."""
    boxes = np.reshape([box for box, _ in detections], (-1, 4)).astype(float)
    scores = np.array([score for _, score in detections])
    return Prediction(boxes, np.zeros(len(detections), int), scores)


def predict_moving_box(frame_numbers=range(1, 31), extra=None, extra_frames=range(1, 31)):
    """Return predictions by frame number, with the (box, score) `extra` on `extra_frames`."""
    return {
        number: make_prediction(
            (get_moving_box(number), 0.95), *([extra] if extra and number in extra_frames else [])
        )
        for number in frame_numbers
    }


def generate_pseudo_labels(predictions, recipe=None, background=None, frames=FRAMES):
    """Return the pseudo-labelled frames by frame number."""
    pseudo_labels = generate_track_pseudo_labels(
        frames, predictions, 10, background, THRESHOLDS, recipe or Recipe()
    )
    return {frame.number: frame for frame in pseudo_labels}

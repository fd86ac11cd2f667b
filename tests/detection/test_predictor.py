"""`detect` accepts any `Predictor`, including one without a network."""

import json

import cv2
import numpy as np
import pytest

from vda.detection.detect import detect
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction, Predictor
from vda.errors import UserError
from vda.video.tracking.files import TrackWriter

FRAME_COUNT = 12
EXPECTED_XYWH = [[10 + 2 * index, 20, 30, 24] for index in range(FRAME_COUNT)]


class ForegroundPredictor(Predictor):
    """Reports the bounding box of the non-black pixels as a square."""

    classes = ("circle", "square")

    def predict(self, images):
        for image in images:
            x, y, width, height = cv2.boundingRect(image.max(2))
            yield Prediction.from_lists([x, y, x + width, y + height], [1], [0.9])


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for index, (x, y, width, height) in enumerate(EXPECTED_XYWH):
        image = np.zeros((64, 96, 3), np.uint8)
        image[y : y + height, x : x + width] = 255
        cv2.imwrite(str(directory / f"{index + 1:06}.png"), image)
    return directory


def test_detector_implements_predictor():
    assert issubclass(Detector, Predictor)
    assert Predictor.__abstractmethods__ == {"classes", "predict"}


def test_detect_writes_coco_detections_of_custom_predictor(image_directory, tmp_path):
    path = detect(ForegroundPredictor(), image_directory, tmp_path / "output")

    coco = json.loads(path.read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    assert [annotation["bbox"] for annotation in coco["annotations"]] == EXPECTED_XYWH
    assert {names[annotation["category_id"]] for annotation in coco["annotations"]} == {"square"}


def test_detect_tracks_detections_of_custom_predictor(image_directory, tmp_path):
    output = tmp_path / "output"
    path = detect(
        ForegroundPredictor(), image_directory, output, ["square"], follower=TrackWriter(output)
    )

    detections = np.loadtxt(path, delimiter=",")
    assert detections[:, 0].tolist() == list(range(1, FRAME_COUNT + 1))
    assert set(detections[:, 7]) == {1}  # the first of the selected classes
    tracks = np.loadtxt(output / "tracks.txt", delimiter=",")
    assert len(set(tracks[:, 1])) == 1
    assert len(tracks) > FRAME_COUNT // 2
    np.testing.assert_array_equal(tracks[:, 2:6], detections[-len(tracks) :, 2:6])


def test_detect_rejects_class_missing_from_custom_predictor(image_directory, tmp_path):
    with pytest.raises(UserError, match="triangle"):
        detect(ForegroundPredictor(), image_directory, tmp_path / "output", ["triangle"])

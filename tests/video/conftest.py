"""Fixtures for the tests of the camera pipeline."""

import pytest
from PIL import Image

from tests.helpers.cameras import (
    add_haze,
    has_contrast_gain,
    predict_after_normalization,
    predict_dark_box,
    read_images,
    render_dark_box,
    save_video,
)
from tests.helpers.support import tiny_detector
from vda.detection.detectors.base import Detector
from vda.video import validation


@pytest.fixture(scope="session")
def clear_video(large_toy_data):
    return large_toy_data / "clear/val/video.mp4"


@pytest.fixture(scope="session")
def video_labels(large_toy_data):
    """The ground truth of `clear_video` and `hazy_video`."""
    return large_toy_data / "clear/val/labels.json"


@pytest.fixture(scope="session")
def hazy_video(clear_video, tmp_path_factory):
    images = [add_haze(image) for image in read_images(clear_video)]
    return save_video(tmp_path_factory.mktemp("haze") / "haze.mp4", images)


@pytest.fixture(scope="session")
def untrained_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("untrained") / "model"
    tiny_detector(classes=["car"]).save(directory)
    return directory


@pytest.fixture
def stub_model(untrained_model, monkeypatch):
    """A model directory. During the test, every detector predicts with `predict_dark_box`."""

    def predict(detector, images):
        return (predict_dark_box(image, has_contrast_gain(detector)) for image in images)

    monkeypatch.setattr(Detector, "predict", predict)
    return untrained_model


@pytest.fixture
def disable_training(monkeypatch):
    monkeypatch.setattr(validation, "SKIP_TRAINING_AP50", -1)
    monkeypatch.setattr(validation, "SKIP_TRAINING_STABILITY", -1)


@pytest.fixture
def contrast_sensitive_model(untrained_model, disable_training, monkeypatch):
    """A model that is never trained, so that only contrast-normalized candidates are validated."""
    monkeypatch.setattr(Detector, "predict", predict_after_normalization)
    return untrained_model


@pytest.fixture
def image_directory(tmp_path):
    """Twelve frames of `render_dark_box`."""
    (directory := tmp_path / "stills").mkdir()
    for number in range(1, 13):
        Image.fromarray(render_dark_box(number)).save(directory / f"{number}.png")
    return directory

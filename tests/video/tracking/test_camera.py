"""Camera motion estimation."""

import cv2
import numpy as np
import pytest

from tests.video.tracking.synthetic import render_frame
from vda.data.frames import open_source
from vda.video.tracking import CameraMotion


def test_update_recovers_known_transform_and_returns_none_on_failure(background):
    camera, image = CameraMotion(), render_frame(background)
    expected = cv2.getRotationMatrix2D((400, 100), 1.5, 1.02)
    assert camera.update(image) is None
    actual = camera.update(cv2.warpAffine(image, expected, (640, 360)))
    corners = np.array([[0, 0, 1], [640, 360, 1]]).T
    assert actual @ corners == pytest.approx(expected @ corners, abs=0.5)

    scene_cut = np.ascontiguousarray(image[::-1, ::-1])
    blank, single_pixel = np.zeros_like(background), background[:1, :1]
    for image in scene_cut, background, blank, background, single_pixel, single_pixel:
        assert camera.update(image) is None


@pytest.mark.parametrize("pan_speed", [0, 0.2])
def test_update_ignores_noise_and_detects_slow_pan(background, pan_speed):
    camera, rng, total_shift = CameraMotion(), np.random.default_rng(0), 0
    camera.update(render_frame(background))
    for number in range(1, 21):
        noise = rng.integers(0, 40, (360, 640, 3), np.uint8)
        image = cv2.add(render_frame(background, pan_speed * number), noise)
        total_shift += camera.update(image)[0, 2]
    assert camera.fixed == (pan_speed == 0)
    assert total_shift == pytest.approx(-20 * pan_speed, abs=4 * pan_speed)


@pytest.mark.parametrize(("name", "is_fixed"), [("pets09-fog", True), ("eth-sunnyday", False)])
def test_real_cameras_are_classified_as_fixed_or_moving(shared_data, name, is_fixed):
    camera = CameraMotion()
    for frame in open_source(shared_data / "cameras" / name / "video.mp4").frames(range(1, 20)):
        camera.update(frame.picture)
    assert camera.fixed == is_fixed

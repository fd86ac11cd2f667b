"""Background subtraction."""

import numpy as np

from tests.helpers.cameras import BACKGROUND, FRAMES, SCENE, STATIC_BOX, get_moving_box
from vda.video.background import BackgroundModel, compute_foreground_fractions


def test_foreground_mask_covers_only_moving_object():
    mask = BACKGROUND.compute_foreground_mask(FRAMES[9].picture)
    fractions = compute_foreground_fractions(mask, np.array([get_moving_box(10), STATIC_BOX]))
    assert fractions[0] > 0.9 and fractions[1] == 0


def test_moving_camera_has_no_background_model():
    assert BackgroundModel.from_images([np.roll(SCENE, 7 * step, 1) for step in range(20)]) is None

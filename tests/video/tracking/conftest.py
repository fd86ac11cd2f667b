import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def background():
    """A smooth random texture of 900x600 pixels, which has corners for optical flow."""
    noise = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    return cv2.resize(noise, (900, 600), interpolation=cv2.INTER_CUBIC)

"""Small three-class datasets for the classification tests."""

import numpy as np

SAMPLE_COUNT = 60
LABELS = np.arange(SAMPLE_COUNT) % 3

_rng = np.random.default_rng(0)


def _generate_features():
    return 3 * np.eye(3, 5)[LABELS] + _rng.normal(0, 0.5, (SAMPLE_COUNT, 5))


def _generate_images(noise_level):
    """Return 16 x 16 images with a bright horizontal band, whose position is the class."""
    bands = (np.arange(16) // 6 == LABELS[:, None])[..., None] * 150
    return (bands + _rng.integers(noise_level, size=(SAMPLE_COUNT, 16, 16))).astype(np.uint8)


SOURCE = _generate_features()
TARGET = _generate_features() + np.array([5, 0, 0, 0, 0])
CLEAN_IMAGES = _generate_images(noise_level=20)
NOISY_IMAGES = _generate_images(noise_level=100)

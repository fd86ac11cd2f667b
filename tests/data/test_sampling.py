"""The image sampler: epoch order, and the geometric augmentation of its samples."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vda.data.augmentation.geometric import GeometricAugmentation
from vda.data.batches import IGNORE_LABEL
from vda.data.dataset import DatasetBuilder
from vda.data.resize import Resize
from vda.data.sampling import ImageSampler


@pytest.fixture(scope="module")
def white_boxes(tmp_path_factory):
    """A dataset of five images with one white box, whose background level is the image index."""
    directory = tmp_path_factory.mktemp("boxes")
    builder = DatasetBuilder(directory)
    for grey_level in range(5):
        image = np.full((90, 160, 3), grey_level, np.uint8)
        image[20:50, 30:90] = 255
        cv2.imwrite(str(directory / f"{grey_level}.png"), image)
        builder.add_box(
            builder.add_image(directory / f"{grey_level}.png", (160, 90)), "box", (30, 20, 90, 50)
        )
    return builder.build()


@given(number=st.integers(0, 10**6), crop=st.none() | st.tuples(*[st.integers(16, 200)] * 2))
def test_boxes_stay_aligned_with_pixels_under_zoom_crop_and_flip(white_boxes, number, crop):
    augmentation = GeometricAugmentation(zoom=(0.6, 1.6), crop=crop)
    sampler = ImageSampler([white_boxes], Resize(min_size=64), augmentation, (0,))
    image, boxes, _ = sampler.sample(number)
    y, x = np.nonzero(image[0].numpy() > 128)
    if len(boxes):
        np.testing.assert_allclose(boxes[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=0.6)
    else:
        assert min(len(set(x)), len(set(y))) <= 1


def test_mostly_cropped_box_gets_the_ignore_label(white_boxes):
    augmentation = GeometricAugmentation(zoom=(1, 1), crop=(90, 40), crop_on_object=0)
    _, targets = ImageSampler([white_boxes], Resize(min_size=90), augmentation, (0,)).batch(0, 60)
    widths = targets.boxes[..., 2] - targets.boxes[..., 0]
    assert widths[targets.labels == IGNORE_LABEL].max() < 21 <= widths[targets.labels == 0].min()


def test_every_epoch_is_a_new_permutation_of_all_datasets(white_boxes):
    sampler = ImageSampler([white_boxes] * 2, Resize(min_size=90), GeometricAugmentation(), (0,))
    first, second = sampler.batch(0, 20)[0].pixels[:, 0, 0, 0].view(2, 10).tolist()
    assert sorted(first) == sorted(second) == sorted([*range(5)] * 2) and first != second

"""Photometric augmentation of batches."""

import pytest
import torch

from tests.helpers.support import random_batch
from vda.data.augmentation.photometric import (
    PhotometricAugmentation,
    apply_block_mask,
    apply_colour_jitter,
)
from vda.data.batches import batch_images


def test_images_are_augmented_independently_and_input_is_unchanged():
    images = batch_images([torch.rand(3, 64, 64)] * 2)
    original = images.pixels.clone()
    for option_name in "colour", "blur", "erase":
        augmentation = PhotometricAugmentation(
            **{"colour": 0, "grey": 0, "blur": 0, "erase": 0, option_name: 1}
        )
        first, second = pixels = augmentation(images).pixels
        assert not torch.equal(first, second) and pixels.min() >= 0 and pixels.max() <= 1
    assert torch.equal(images.pixels, original)


def test_zero_strength_is_identity_and_greyscale_is_luminance():
    images, _ = random_batch()
    torch.testing.assert_close(apply_colour_jitter(images, 0, 0).pixels, images.pixels)
    luminance = torch.einsum("nchw,c->nhw", images.pixels, torch.tensor([0.299, 0.587, 0.114]))
    torch.testing.assert_close(
        apply_colour_jitter(images, 0, 1).pixels, luminance[:, None].expand(-1, 3, -1, -1)
    )


def test_block_mask_covers_whole_blocks_with_the_requested_probability():
    images = batch_images([torch.rand(3, 320, 320)])
    masked = apply_block_mask(images, 0.3, 16)
    changed = (masked.pixels != images.pixels).any(1).view(20, 16, 20, 16)
    assert torch.equal(changed.all((1, 3)), changed.any((1, 3)))
    assert changed.float().mean() == pytest.approx(0.3, abs=0.07)

"""Image sizes from headers, and decoded pixels, in common image formats."""

import cv2
import numpy as np
import pytest
from PIL import Image

from vda.data.formats import read_unlabelled
from vda.data.images import read_image, read_image_size
from vda.errors import UserError


def test_grey_palette_rgba_16_bit_and_rotated_images_read_as_displayed(tmp_path):
    ramp = np.tile(np.arange(0, 240, 6, dtype=np.uint8), (24, 1))
    for mode in "L", "P", "RGBA":
        Image.fromarray(ramp).convert(mode).save(tmp_path / f"{mode}.png")
    cv2.imwrite(str(tmp_path / "deep.png"), ramp.astype(np.uint16) * 257)
    exif = Image.Exif()
    exif[0x0112] = 6
    for suffix in "jpg", "png", "webp", "tif":
        Image.fromarray(np.rot90(ramp)).save(tmp_path / f"rotated.{suffix}", exif=exif)
    for file in tmp_path.iterdir():
        assert read_image_size(file) == (40, 24), file
        np.testing.assert_allclose(
            read_image(file), np.dstack([ramp] * 3), atol=6, err_msg=file.name
        )


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"icc_profile": bytes(9000)}])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_header_size_equals_decoded_size(tmp_path, suffix, options):
    Image.new("RGB", (300, 17)).save(file := tmp_path / f"a.{suffix}", **options)
    assert read_image_size(file) == (300, 17) == read_image(file).shape[1::-1]


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 12000 12000 255 ")
    with pytest.raises(UserError, match="over the limit"):
        read_unlabelled(tmp_path)

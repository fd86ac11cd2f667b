"""Conversion of decoded frames: orientation, colour spaces and pixel aspect ratio."""

from fractions import Fraction

import numpy as np
import pytest

from tests.helpers.videos import (
    encode_video,
    make_numbered_image,
    read_first_image,
    read_image_number,
)
from vda.data.frames import open_source
from vda.errors import UserError


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotation_and_mirroring_are_applied(tmp_path, quarter_turns, is_mirrored):
    image = np.zeros((48, 64, 3), np.uint8)
    image[:16, :32] = 255

    def configure_stream(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    actual = read_first_image(
        encode_video(tmp_path / "a.mp4", [image], configure_stream=configure_stream)
    )
    expected = np.rot90(image, quarter_turns)[:, :: -1 if is_mirrored else 1]
    np.testing.assert_array_equal(actual > 127, expected > 127)


@pytest.mark.parametrize(
    "settings",
    [
        {"colorspace": 1},
        {"colorspace": 1, "color_range": 2},
        {"colorspace": 6, "color_range": 2},
        {"colorspace": 1, "pix_fmt": "yuv420p10le"},
        {"codec": "ffv1", "pix_fmt": "gray"},
        {"codec": "ffv1", "pix_fmt": "gray16le"},
    ],
)
def test_colours_round_trip_in_all_colour_spaces(tmp_path, settings):
    colour = (40, 40, 40) if "codec" in settings else (200, 40, 90)
    path = encode_video(tmp_path / "a.mkv", [np.full((48, 64, 3), colour, np.uint8)], **settings)
    image = read_first_image(path)
    assert image.dtype == np.uint8 and np.abs(image - np.array(colour)).max() <= 3


def test_unsupported_colour_space_raises_on_open(tmp_path):
    path = encode_video(tmp_path / "a.mp4", 1, options={"x264-params": "colormatrix=YCgCo"})
    with pytest.raises(UserError, match=r"a\.mp4: cannot convert its colours"):
        open_source(path)


def test_odd_size_is_preserved_and_pixels_are_scaled_to_square(tmp_path):
    odd = read_first_image(
        encode_video(tmp_path / "a.webm", [make_numbered_image(77, (65, 47))], "libvpx")
    )
    wide = read_first_image(encode_video(tmp_path / "a.mp4", 1, sample_aspect_ratio=Fraction(3, 2)))
    assert (odd.shape, read_image_number(odd), odd.flags.c_contiguous) == ((47, 65, 3), 77, True)
    assert (wide.shape, read_image_number(wide)) == ((48, 96, 3), 1)

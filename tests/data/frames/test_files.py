"""Writing a video, and extracting its frames as images."""

from fractions import Fraction

import av
import numpy as np
import pytest

from tests.helpers.videos import encode_video, read_first_image, read_image_number
from vda.data.frames import extract_stills, write_video
from vda.data.images import read_image


@pytest.mark.parametrize("size", [(1, 1), (65, 47)])
def test_write_video_produces_browser_compatible_h264(tmp_path, size):
    images = [np.full((*shape, 3), (200, 40, 90), np.uint8) for shape in (size[::-1], (90, 70))]
    write_video(path := tmp_path / "a.mp4", images, size, 30000 / 1001)
    with av.open(path) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, stream.frames) == ("h264", "yuv420p", 2)
        assert (codec.width, codec.height) == (size[0] + 1, size[1] + 1)
        assert stream.average_rate == Fraction(30000, 1001)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert np.abs(read_first_image(path) - np.array((200, 40, 90))).max() <= 4


def test_extracted_frames_are_uniform_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr("vda.data.frames.files.MAX_EXTRACTED_FRAMES", 10)
    times_ms = [*range(0, 2000, 100), *range(2000, 4000, 25)]
    (directory := tmp_path / "stills").mkdir()
    extract_stills(encode_video(tmp_path / "a.mkv", len(times_ms), times_ms=times_ms), directory)
    numbers = {int(path.stem): read_image_number(read_image(path)) for path in directory.iterdir()}
    assert numbers == {number: number for number in (1, 5, 9, 13, 17, 21, 37, 53, 69, 85)}

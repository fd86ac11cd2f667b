"""The crop in MP4 and Matroska metadata."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.helpers.videos import encode_video
from vda.data.frames import open_source

BLOCKS = np.kron(np.random.default_rng(0).integers(0, 2, (12, 80, 1)), np.full((8, 8, 3), 255))
BLOCKS = BLOCKS.astype(np.uint8)


def add_clean_aperture(path, width, height, x_offset, y_offset):
    """Insert a clap box in the MP4 `path`. The offsets are from the centre of the frame."""
    content = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, x_offset, 1, y_offset, 1)
    position = content.rindex(b"moov")
    for parent in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        position = content.index(parent, position)
        size = int.from_bytes(content[position - 4 : position])
        content[position - 4 : position] = (size + len(box)).to_bytes(4)
    end = position - 4 + size
    path.write_bytes(content[:end] + box + content[end:])
    return path


def remux(source, destination):
    with av.open(source) as reader, av.open(destination, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in reader.demux(video=0):
            if packet.size:
                packet.stream = stream
                writer.mux(packet)
    return destination


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(
    ("quarter_turns", "aspect", "pixel_format"),
    [(0, 1, "yuv420p"), (1, 1, "yuv420p"), (3, 2, "yuv420p"), (1, 2, "yuv420p10le")],
)
def test_crop_is_applied_before_scaling_and_rotation(
    tmp_path, suffix, quarter_turns, aspect, pixel_format
):
    path = encode_video(
        tmp_path / "a.mp4",
        [BLOCKS // 4 if "10" in pixel_format else BLOCKS] * 2,
        configure_stream=lambda stream: stream.set_display_rotation(90 * quarter_turns),
        sample_aspect_ratio=Fraction(aspect),
        pix_fmt=pixel_format,
        options={"crf": "1"},
    )
    add_clean_aperture(path, 300, 70, 133, -8)
    if suffix == ".mkv":
        path = remux(path, tmp_path / "a.mkv")
    expected = np.rot90(BLOCKS[5:75, 303:603].repeat(aspect, axis=1), quarter_turns)
    [frame] = open_source(path).frames(range(2, 3))
    np.testing.assert_array_equal(frame.picture > 127, expected > 127)


def test_empty_crop_is_ignored(tmp_path):
    path = add_clean_aperture(encode_video(tmp_path / "a.mp4", 1), 0, 0, 0, 0)
    assert next(open_source(path).frames()).picture.shape == (48, 64, 3)

"""A live stream that is over its share of decoding skips to key frames."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.helpers.videos import encode_video, read_image_number
from vda.data.decoding import load_shedding
from vda.data.decoding.address import make_file_address
from vda.data.decoding.decoder import Decoder
from vda.data.decoding.load_shedding import LoadShedder

FRAME_RATE, UHD_PIXELS, SD_PIXELS = 25, 3840 * 2160, 640 * 480


@pytest.fixture
def count_decoded(monkeypatch):
    """A function that returns the frames a second that one of 16 streams decodes on two cores."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(load_shedding, "monotonic", lambda: clock.seconds)
    monkeypatch.setattr(load_shedding.cv2, "getNumberOfCPUs", lambda: 2)

    def count(pixel_count, gop_length=50, is_overloaded=True):
        shedders, skips = [LoadShedder() for _ in range(16)], []
        for index in range(40 * FRAME_RATE):
            clock.seconds += 1 / FRAME_RATE
            if is_overloaded:
                shedders[0].record_drop()
            skips.append(shedders[0].should_skip(index % gop_length == 0, pixel_count))
        for shedder in shedders:
            shedder.close()
        return skips[-20 * FRAME_RATE :].count(False) / 20

    return count


def test_only_a_large_stream_on_an_overloaded_machine_is_limited(count_decoded):
    assert 0.5 <= count_decoded(UHD_PIXELS) <= 200e6 / 16 / UHD_PIXELS
    assert 0.5 <= count_decoded(UHD_PIXELS, gop_length=1) <= 2
    assert count_decoded(SD_PIXELS) == FRAME_RATE
    assert count_decoded(UHD_PIXELS, is_overloaded=False) == FRAME_RATE
    assert count_decoded(UHD_PIXELS, gop_length=10 * FRAME_RATE) == FRAME_RATE


@pytest.mark.parametrize("b_frame_count", [0, 2])
def test_frames_keep_their_numbers_across_skips(b_frame_count, tmp_path):
    options = {"x264-params": f"keyint=10:scenecut=0:bframes={b_frame_count}"}
    video, positions = encode_video(tmp_path / "a.mp4", 41, options=options), []

    def skip_after_third_packet(is_key_frame, _):
        positions.append(0 if is_key_frame else positions[-1] + 1)
        return positions[-1] >= 3

    with Decoder(make_file_address(video)) as decoder:
        shedder = SimpleNamespace(should_skip=skip_after_third_packet)
        with closing(decoder.decode(shedder=shedder)) as frames:
            numbers = {
                row.number: row.frame and read_image_number(row.frame.to_ndarray(format="rgb24"))
                for row in frames
            }
    decoded = {number: shown for number, shown in numbers.items() if shown}
    assert list(numbers) == [*range(1, 42)] and len(decoded) == 13
    assert all(number == shown for number, shown in decoded.items())

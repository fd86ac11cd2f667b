"""Hardware decoding, on a simulated device unless a test is marked `cuda`."""

import errno
import threading
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest

from tests.helpers.videos import BT709, encode_video, make_numbered_image
from vda.data.decoding import hardware
from vda.data.decoding.address import make_file_address
from vda.data.decoding.conversion import FrameConverter
from vda.data.decoding.decoder import Decoder
from vda.data.decoding.probing import probe_video
from vda.errors import UserError

FRAME_COUNT, GOP_SIZE = 12, 4


class SimulatedCodec:
    """Decodes in software, and returns frames as PyAV downloads them: as NV12."""

    is_hwaccel = True

    def __init__(self, name, device):
        self._codec, self._device = av.CodecContext.create(name, "r"), device

    def __getattr__(self, name):
        return getattr(self._codec, name)

    def decode(self, packet):
        if self._device.frame_count >= self._device.max_frame_count:
            raise av.error.ExternalError(errno.EIO, "the device was lost")
        frames = []
        for frame in self._codec.decode(packet):
            luma, chroma = np.split(frame.to_ndarray(), [frame.height])
            interleaved = chroma.reshape(2, -1).T.reshape(-1, frame.width)
            frames.append(av.VideoFrame.from_ndarray(np.vstack([luma, interleaved]), "nv12"))
            for name in self._device.copied_properties:
                setattr(frames[-1], name, getattr(frame, name))
            self._device.frame_count += 1
        return frames


@pytest.fixture(autouse=True)
def treat_files_as_unbounded(monkeypatch):
    """Make an address with `is_remote` a live input."""
    monkeypatch.setattr(Decoder, "is_unbounded", True)
    monkeypatch.delenv("VDA_HWACCEL", raising=False)


@pytest.fixture
def device(monkeypatch):
    state = SimpleNamespace(is_present=True, frame_count=0, max_frame_count=1000)
    state.copied_properties = ["pts"]

    def create_codec(name, mode, accelerator):
        if not state.is_present:
            raise av.error.PermissionError(errno.EPERM, "no device")
        return SimulatedCodec(name, state)

    replacements = {
        "CodecContext": SimpleNamespace(create=create_codec),
        "VideoCodecContext": SimulatedCodec,
    }
    monkeypatch.setattr(hardware, "av", SimpleNamespace(**vars(av) | replacements))
    monkeypatch.setattr(hardware, "hwdevices_available", lambda: ["cuda"])
    monkeypatch.setattr(hardware, "_auto_decoder_slots", threading.BoundedSemaphore(1))
    monkeypatch.setattr(hardware, "MAX_SOFTWARE_PIXELS", 0)
    return state


def create_addresses(directory, **attributes):
    """Return the addresses of one colour video as a file, and as a live stream."""
    numbers = range(1, FRAME_COUNT + 1)
    images = [make_numbered_image(number, (320, 240)) // np.uint8([1, 2, 5]) for number in numbers]
    attributes |= {"gop_size": GOP_SIZE, "max_b_frames": 0, "options": {"sc_threshold": "0"}}
    address = make_file_address(encode_video(directory / "a.ts", images, **attributes))
    return address, replace(address, is_remote=True)


def decode_images(address):
    convert_frame = FrameConverter(address.name)
    with Decoder(address) as decoder:
        return {row.number: convert_frame(row) for row in decoder.decode() if row.frame}


@pytest.mark.parametrize("attributes", [{}, {"colorspace": BT709, "color_range": 2}])
def test_only_live_inputs_use_hardware_and_pixels_are_equal(device, tmp_path, attributes):
    file, stream = create_addresses(tmp_path, **attributes)
    expected = decode_images(file)
    assert probe_video(stream).is_live and device.frame_count == 0

    for device.copied_properties in ["pts"], ["pts", "colorspace", "color_range"]:
        np.testing.assert_equal(decode_images(stream), expected)
    assert device.frame_count == 2 * FRAME_COUNT


@pytest.mark.parametrize(
    ("setting", "is_large", "expected"),
    [("", False, False), ("auto", True, True), ("0", True, False), ("cuda", False, True)],
)
def test_setting_and_frame_size_select_hardware(
    device, tmp_path, monkeypatch, setting, is_large, expected
):
    monkeypatch.setenv("VDA_HWACCEL", setting)
    monkeypatch.setattr(hardware, "MAX_SOFTWARE_PIXELS", 320 * 240 - is_large)
    assert len(decode_images(create_addresses(tmp_path)[1])) == FRAME_COUNT
    assert bool(device.frame_count) == expected


def test_invalid_setting_is_reported_on_opening(tmp_path, monkeypatch):
    monkeypatch.setenv("VDA_HWACCEL", "nvidia")
    with pytest.raises(UserError, match="VDA_HWACCEL=nvidia: expected one of auto, 0, cuda"):
        probe_video(create_addresses(tmp_path)[1])


@pytest.mark.parametrize(("max_frame_count", "lost_numbers"), [(0, set()), (6, {7, 8})])
def test_software_takes_over_at_a_key_frame(
    device, tmp_path, caplog, max_frame_count, lost_numbers
):
    file, stream = create_addresses(tmp_path)
    device.max_frame_count = max_frame_count
    expected = {key: image for key, image in decode_images(file).items() if key not in lost_numbers}

    np.testing.assert_equal(decode_images(stream), expected)
    assert caplog.text.count("the device was lost. Using software") == 1


def test_decoder_slots_are_limited_and_released(device, tmp_path):
    _, stream = create_addresses(tmp_path)
    device.is_present = False
    assert len(decode_images(stream)) == FRAME_COUNT
    device.is_present = True
    with Decoder(stream) as decoder:
        next(decoder.decode())
        assert len(decode_images(stream)) == FRAME_COUNT and device.frame_count == 1
    decode_images(stream)
    assert device.frame_count == 1 + FRAME_COUNT


@pytest.mark.cuda
def test_nvdec_matches_software(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VDA_HWACCEL", "cuda")
    file, stream = create_addresses(tmp_path, colorspace=BT709, color_range=2)
    np.testing.assert_equal(decode_images(stream), decode_images(file))
    assert "software" not in caplog.text

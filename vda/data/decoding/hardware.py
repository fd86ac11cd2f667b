"""Decoding live streams on a GPU or media engine, with a fallback to software."""

import logging
import os
import threading
import weakref
from contextlib import suppress

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.reformatter import VideoReformatter

from vda.data.images import MAX_PIXELS
from vda.errors import UserError

log = logging.getLogger(__name__)

ENVIRONMENT_VARIABLE = "VDA_HWACCEL"  # "auto", "0" for software, or one of DEVICE_TYPES
DEVICE_TYPES = "cuda", "videotoolbox", "d3d11va", "vaapi"
# Other containers can hold a rotation, which a separately created codec would not report.
CONTAINER_FORMATS = "rtsp", "mpegts"
CODEC_NAMES = "h264", "hevc"
PIXEL_FORMATS = "yuv420p", "yuvj420p"
# PyAV gives each decoder its own device context, and copies every frame back to the host. So "auto"
# takes only the streams that cost most in software. Neither limit has been tuned on hardware.
MAX_SOFTWARE_PIXELS = 1920 * 1088
MAX_AUTO_DECODER_COUNT = 8

_auto_decoder_slots = threading.BoundedSemaphore(MAX_AUTO_DECODER_COUNT)


class HardwareCodec:
    """Wraps `codec`, a hardware decoder, so that its frames are like a software decoder's."""

    def __init__(self, codec: av.VideoCodecContext) -> None:
        self.codec = codec
        self._reformatter = VideoReformatter()

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Return the frames that `packet` completes. None flushes the codec."""
        return list(map(self._convert_frame, self.codec.decode(packet)))

    def _convert_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        if frame.format.name == "nv12":  # whose conversion to RGB is six times slower, and differs
            frame = self._reformatter.reformat(
                frame, format="yuv420p", dst_color_range=frame.color_range, threads=1
            )
        # Some PyAV releases copy only the pixels and the PTS from the device.
        frame.colorspace, frame.color_range = self.codec.colorspace, self.codec.color_range
        return frame


def read_hardware_setting() -> str:
    """Return the value of VDA_HWACCEL, or raise a UserError if it is invalid."""
    setting = os.environ.get(ENVIRONMENT_VARIABLE) or "auto"
    if setting not in (choices := ("auto", "0", *DEVICE_TYPES)):
        raise UserError(f"{ENVIRONMENT_VARIABLE}={setting}: expected one of {', '.join(choices)}")
    return setting


def create_hardware_codec(
    software_codec: av.VideoCodecContext, container_format: str, name: str
) -> HardwareCodec | None:
    """Return a replacement for `software_codec`, or None if the stream is to stay in software.

    Args:
        software_codec: The stream's codec, which has not decoded a packet yet.
        container_format: FFmpeg's name of the container format.
        name: The name of the stream, for messages.
    """
    setting = read_hardware_setting()
    is_supported = (
        container_format in CONTAINER_FORMATS
        and software_codec.name in CODEC_NAMES
        and software_codec.pix_fmt in PIXEL_FORMATS
    )
    if setting == "0" or not is_supported:
        return None
    if setting != "auto":
        if not (codec := _open_codec(software_codec, setting)):
            log.warning("%s: cannot decode with %s. Decoding in software.", name, setting)
        return codec
    is_large = software_codec.width * software_codec.height > MAX_SOFTWARE_PIXELS
    if not (is_large and _auto_decoder_slots.acquire(blocking=False)):
        return None
    for device_type in DEVICE_TYPES:
        if codec := _open_codec(software_codec, device_type):
            weakref.finalize(codec, _auto_decoder_slots.release)
            return codec
    _auto_decoder_slots.release()
    return None


def _open_codec(software_codec: av.VideoCodecContext, device_type: str) -> HardwareCodec | None:
    """Return a decoder on `device_type`, or None if PyAV or this machine has none."""
    if device_type not in hwdevices_available():
        return None
    with suppress(av.FFmpegError):
        # PyAV's own fallback would decode a large stream in one thread.
        accelerator = HWAccel(device_type, allow_software_fallback=False)
        codec = av.CodecContext.create(software_codec.name, "r", accelerator)
        if isinstance(codec, av.VideoCodecContext) and codec.is_hwaccel:
            codec.extradata = software_codec.extradata
            codec.options = {"max_pixels": str(MAX_PIXELS)}
            codec.thread_count = 1  # so that an error is raised for the packet that causes it
            return HardwareCodec(codec)
    return None

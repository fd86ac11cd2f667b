"""Functions that read or write a whole video file."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

from vda.data.decoding.address import make_file_address
from vda.data.decoding.rates import select_evenly_in_time
from vda.data.frames.base import ALL_FRAMES
from vda.data.frames.opening import open_address
from vda.data.frames.video_file import VideoFileSource
from vda.data.images import ImageArray, encode_jpeg
from vda.errors import convert_to_user_error

MAX_EXTRACTED_FRAMES = 2000  # per video; empirical
_BT601_COLORSPACE = 6  # FFmpeg's AVCOL_SPC_SMPTE170M
_MAX_RATE_DENOMINATOR = 1001  # that of NTSC rates, such as 30000/1001
_X264_OPTIONS = {"crf": "18", "preset": "veryfast"}


def read_frames(path: Path, frames: range = ALL_FRAMES) -> Iterator[tuple[int, ImageArray]]:
    """Yield the number and (H, W, 3) RGB image of each of `frames` in the video file `path`."""
    for number, _, image in open_address(make_file_address(path)).frames(frames):
        yield number, image


def extract_stills(video_path: Path, output_directory: Path) -> None:
    """Write frames of `video_path` to `output_directory` as JPEGs named by frame number.

    Training needs image files for random access. At most MAX_EXTRACTED_FRAMES frames are written,
    evenly spaced in time.
    """
    source = open_address(make_file_address(video_path))
    assert isinstance(source, VideoFileSource)
    indices = select_evenly_in_time(source.get_timestamps(), MAX_EXTRACTED_FRAMES)
    for number, _, image in source.select_frames(set((indices + 1).tolist())):
        (output_directory / f"{number:08}.jpg").write_bytes(encode_jpeg(image))


def write_video(
    path: Path, pictures: Iterable[ImageArray], size: tuple[int, int], rate: float | Fraction
) -> None:
    """Write an H.264 MP4 file that browsers can play.

    Args:
        path: The output file.
        pictures: (H, W, 3) RGB images, which are resized to `size`.
        size: The width and height. An odd side is padded by one pixel, as 4:2:0 requires.
        rate: Frames per second.
    """
    width, height = size
    right_padding, bottom_padding = width % 2, height % 2
    muxer_options = {"movflags": "faststart"}
    with (
        convert_to_user_error(path, "cannot write", av.FFmpegError),
        av.open(path.absolute(), "w", "mp4", container_options=muxer_options) as container,
    ):
        frame_rate = Fraction(rate).limit_denominator(_MAX_RATE_DENOMINATOR)
        stream = container.add_stream("libx264", frame_rate, dict(_X264_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = width + right_padding, height + bottom_padding
        codec.pix_fmt = "yuv420p"
        # Without this metadata, browsers assume a different colour matrix for large frames.
        codec.colorspace, codec.color_range = _BT601_COLORSPACE, ColorRange.MPEG
        for image in pictures:
            resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            padded = cv2.copyMakeBorder(
                resized, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE
            )
            frame = av.VideoFrame.from_ndarray(np.asarray(padded, np.uint8), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())

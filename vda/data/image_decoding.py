"""Decoding an image file to upright grey or RGB pixels, at the bit depth that it stores."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.data.image_headers import (
    JPEG_SIGNATURE,
    PNG_SIGNATURE,
    ImageHeader,
    TiffLayout,
    UnreadableImageError,
    read_header,
    report_unreadable,
)

_END_MARKERS = {JPEG_SIGNATURE: b"\xff\xd9", PNG_SIGNATURE: b"IEND\xaeB`\x82"}
# For each EXIF orientation: whether to transpose, and the code for cv2.flip after that.
_ORIENTATION_TRANSFORMS = {
    **{1: (False, None), 2: (False, 1), 3: (False, -1), 4: (False, 0)},
    **{5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)},
}


def decode_image(path: Path | str) -> NDArray[Any]:
    """Return the first page of `path`, as (height, width) or RGB (height, width, 3)."""
    return decode_page(path, read_header(path), 0)


def decode_page(path: Path | str, header: ImageHeader, page_index: int) -> NDArray[Any]:
    """Return the page of `path` with `page_index` and `header`, in the layout of `decode_image`."""
    tiff = header.tiff
    if header.is_8bit:
        pixels = decode_file(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION, page_index)
    elif tiff and not _is_supported_by_opencv(tiff):
        return _apply_orientation(_decode_with_ffmpeg(path, tiff, page_index), header.orientation)
    else:
        pixels = decode_file(path, cv2.IMREAD_UNCHANGED, page_index)
        if pixels.ndim == 3:  # BGR or grey, with or without alpha
            pixels = pixels[..., 2::-1] if pixels.shape[2] > 2 else pixels[..., 0]
        if tiff and tiff.is_white_zero:
            pixels = -pixels if pixels.dtype.kind == "f" else ~pixels
    # OpenCV applies a TIFF's orientation regardless of the flags.
    return pixels if tiff else _apply_orientation(pixels, header.orientation)


def decode_file(path: Path | str, flags: int, page_index: int = 0) -> NDArray[Any]:
    """Decode page `page_index` of `path` with OpenCV's `flags`. The caller must check its size."""
    with report_unreadable(path, cv2.error):
        if page_index:
            content, page_range = np.memmap(path, mode="r"), (page_index, page_index + 1)
            pixels = next(iter(cv2.imdecodemulti(content, flags, range=page_range)[1]), None)
        else:
            pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise UnreadableImageError(
            f"{path}: cannot read the image: it is corrupt or cut short, or in a format that "
            f"OpenCV {cv2.__version__} does not decode"
        )
    return pixels


def check_complete(path: Path | str) -> None:
    """Raise UnreadableImageError if `path` is truncated. An end marker avoids a full decode."""
    with report_unreadable(path), Path(path).open("rb") as file:
        prefix = file.read(len(PNG_SIGNATURE))
        for signature, marker in _END_MARKERS.items():
            if prefix.startswith(signature):
                file.seek(-len(marker), os.SEEK_END)
                if file.read() == marker:
                    return
    decode_image(path)


def _is_supported_by_opencv(tiff: TiffLayout) -> bool:
    """Return whether OpenCV decodes the layout `tiff`, of more than 8 bits, correctly.

    It scrambles separate planes, and drops the low byte of grey with alpha.
    """
    is_half_float = (tiff.kind, tiff.bits) == ("f", 16)
    return tiff.channel_count in (1, 3, 4) and not tiff.is_planar and not is_half_float


def _decode_with_ffmpeg(path: Path | str, tiff: TiffLayout, page_index: int) -> NDArray[Any]:
    import av  # imported late, since most image files do not need it

    with report_unreadable(path, av.FFmpegError, ValueError):
        if (tiff.kind, tiff.bits) != ("u", 16) or tiff.channel_count > 4:
            raise ValueError(
                f"its TIFF layout of {tiff.channel_count} channels of {tiff.bits} bits is not "
                "supported. Save it with 1 or 3 interleaved channels, as integers or 32-bit floats."
            )
        codec = av.CodecContext.create("tiff", "r")
        assert isinstance(codec, av.VideoCodecContext)
        codec.options = {"page": str(page_index + 1)}
        [frame] = codec.decode(av.Packet(Path(path).read_bytes()))
        return frame.to_ndarray(format="rgb48le" if tiff.channel_count > 2 else "gray16le")


def _apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    is_transposed, flip_code = _ORIENTATION_TRANSFORMS[orientation]
    if is_transposed:
        pixels = cv2.transpose(pixels)
    return pixels if flip_code is None else cv2.flip(pixels, flip_code)

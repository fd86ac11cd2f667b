"""The crop in a container's metadata: MP4's clean aperture, or Matroska's PixelCrop."""

import io
import re
from contextlib import suppress
from typing import Any, NamedTuple

import av
from numpy.typing import NDArray

# PixelCropBottom, Top, Left and Right as FFmpeg writes them: an ID, a size and a value each.
_PIXEL_CROP_PATTERN = re.compile(
    b"".join(b"\x54%c(?:\x81(.)|\x82(..))" % code for code in b"\xaa\xbb\xcc\xdd"), re.DOTALL
)


class Crop(NamedTuple):
    """Pixels to remove from each edge of a decoded frame, before it is scaled or rotated."""

    bottom: int = 0
    top: int = 0
    left: int = 0
    right: int = 0

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return the cropped view of `pixels`, (H, W) or (H, W, C)."""
        height, width = pixels.shape[:2]
        return pixels[self.top : height - self.bottom, self.left : width - self.right]


def read_crop(stream: av.VideoStream) -> Crop:
    """Return the crop of `stream`, which is empty if there is none or it leaves no pixel.

    PyAV 18 does not expose it, so it is read from a Matroska header made from the stream.
    """
    header = io.BytesIO()
    # Matroska does not support every codec, and FFmpeg rejects a crop that is too large.
    with suppress(av.FFmpegError, ValueError), av.open(header, "w", "matroska") as container:
        container.add_stream_from_template(stream, opaque=True)
        container.start_encoding()
    match = _PIXEL_CROP_PATTERN.search(header.getvalue())
    return Crop(*(int.from_bytes(value) for value in match.groups() if value)) if match else Crop()

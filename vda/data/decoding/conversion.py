"""Conversion of decoded frames to upright 8-bit RGB images with square pixels."""

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from vda.data.decoding.decoder import DecodedFrame, check_frame_size
from vda.data.decoding.high_depth import VideoToneMapper, is_high_depth
from vda.data.images import ImageArray
from vda.errors import convert_to_user_error

# (a, b, c, d), which displays the pixel (x, y) at (a * x + c * y, b * x + d * y).
DisplayMatrix = tuple[int, int, int, int]
_IDENTITY_MATRIX: DisplayMatrix = 1, 0, 0, 1


class FrameConverter:
    """Converts the frames of one video to RGB images.

    Args:
        name: The name of the video, for error messages.
        tone_mapper: The mapper for frames of more than 8 bits. If None, they are converted
            according to their colour metadata.
    """

    def __init__(self, name: str, tone_mapper: VideoToneMapper | None = None) -> None:
        self._name = name
        self._tone_mapper = tone_mapper
        self._reformatter = VideoReformatter()
        self._geometry: tuple[int, int, int] | None = None
        self._display_matrix = _IDENTITY_MATRIX

    def __call__(self, decoded: DecodedFrame) -> ImageArray:
        """Return `decoded` as (H, W, 3) RGB: cropped, scaled to square pixels, then rotated."""
        frame, crop = decoded.frame, decoded.crop
        assert frame
        cropped_width = frame.width - crop.left - crop.right
        width = max(1, round(cropped_width * decoded.pixel_aspect_ratio))
        check_frame_size(self._name, width, frame.height)
        # Reading side data keeps a frame alive until garbage collection, so the matrix is cached.
        geometry = frame.width, frame.height, frame.rotation
        if geometry != self._geometry:
            self._geometry, self._display_matrix = geometry, _read_display_matrix(frame)
        # FFmpeg decodes some colour spaces that it cannot convert, such as YCgCo and ICtCp.
        with convert_to_user_error(self._name, "cannot convert its colours to RGB", av.FFmpegError):
            image: np.ndarray | None = None
            if self._tone_mapper and is_high_depth(frame.format):
                image = self._tone_mapper.convert(decoded)
            if image is None:
                scaled_width = frame.width if any(crop) else width
                rgb = self._reformatter.reformat(frame, scaled_width, format="rgb24", threads=1)
                image = crop.apply(rgb.to_ndarray())
        if image.shape[1] != width:
            image = cv2.resize(image, (width, len(image)))
        return np.ascontiguousarray(_apply_display_matrix(image, self._display_matrix), np.uint8)


def _read_display_matrix(frame: av.VideoFrame) -> DisplayMatrix:
    """Return the top-left 2x2 block of FFmpeg's row-major 3x3 display matrix."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if not side_data:
        return _IDENTITY_MATRIX
    a, b, _, c, d, *_ = np.frombuffer(bytes(side_data), np.int32).tolist()
    return a, b, c, d


def _apply_display_matrix(image: np.ndarray, matrix: DisplayMatrix) -> np.ndarray:
    """Rotate and mirror `image` by `matrix`, rounded to a multiple of 90 degrees."""
    a, b, c, d = matrix
    x_scale, y_scale = a, d
    if abs(b) > abs(a):
        image, x_scale, y_scale = cv2.transpose(image), c, b
    if x_scale >= 0 and y_scale >= 0:
        return image
    if y_scale > 0:
        return cv2.flip(image, 1)  # horizontally
    if x_scale > 0:
        return cv2.flip(image, 0)  # vertically
    return cv2.flip(image, -1)  # both

"""Tone mapping for video of more than 8 bits per sample."""

from collections import deque
from collections.abc import Iterable
from typing import Any, Protocol

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from vda.data.decoding.cropping import Crop
from vda.data.decoding.decoder import DecodedFrame
from vda.data.images import ImageArray
from vda.data.tone_mapping import (
    SAMPLE_COUNT,
    Encoding,
    ImageSample,
    ToneMapping,
    calibrate_sequence,
    convert_to_rgb8,
    get_encoding,
    map_pixels,
    take_sample,
)

# Colour YUV video is display-referred, so it is not tone-mapped even if it is dim. Both thresholds
# are fractions of the nominal range.
MIN_DISPLAY_RANGE = 1 / 16  # 12-bit data in 16 bits cover less
MIN_DISPLAY_CHROMA = 1 / 64  # compression noise is lower
DISPLAY_CHECK_STRIDE = 8  # pixels

# For a live source, in seconds. Empirical.
SAMPLE_INTERVAL = 30.0  # SAMPLE_COUNT samples span 8 minutes
MISFIT_TIMEOUT = 1.0  # of complete misfit, after which calibration restarts
DISPLAY_CHECK_INTERVAL = 10.0


class VideoToneMapper(Protocol):
    """Maps the high-bit-depth frames of one video to 8 bits."""

    def convert(self, decoded: DecodedFrame) -> ImageArray | None:
        """Return `decoded` as cropped (H, W, 3) RGB, or None to leave the conversion to FFmpeg."""


def is_high_depth(pixel_format: av.VideoFormat) -> bool:
    """Return whether `pixel_format` has more than 8 bits per sample, and is not CIE XYZ."""
    return pixel_format.components[0].bits > 8 and not pixel_format.name.startswith("xyz")


def calibrate_video(frames: Iterable[tuple[av.VideoFrame, Crop]]) -> VideoToneMapper | None:
    """Return a mapper calibrated on the sampled `frames` of a video, or None if it needs none."""
    reader, samples, pixel_format = _PixelReader(), [], None
    for frame, crop in frames:
        pixels = reader.read_pixels(frame, crop)
        if _is_display_referred(frame, pixels):
            return None
        pixel_format = pixel_format or frame.format
        if frame.format.name == pixel_format.name:
            samples.append(take_sample(pixels))
    mapping = (
        calibrate_sequence(samples, _get_frame_encoding(pixel_format)) if pixel_format else None
    )
    if mapping and mapping.curve.is_nominal and mapping.encoding.step:
        return None
    return _FixedToneMapper(pixel_format.name if pixel_format else "", mapping)


class _FixedToneMapper:
    """Applies `mapping` to frames of the pixel format `format_name`, and maps others singly."""

    def __init__(self, format_name: str, mapping: ToneMapping | None) -> None:
        self._mappings = {format_name: mapping}

    def convert(self, decoded: DecodedFrame) -> ImageArray | None:
        frame = decoded.frame
        assert frame
        # A new reader per call, since several threads may use this mapper.
        pixels = _PixelReader().read_pixels(frame, decoded.crop)
        return _map_frame(frame, pixels, self._mappings.get(frame.format.name))


class LiveToneMapper:
    """Calibrates on the first frame that is not blank, and cross-fades to each recalibration."""

    def __init__(self) -> None:
        self._reader = _PixelReader()
        self._samples: deque[ImageSample] = deque(maxlen=SAMPLE_COUNT)
        self._format_name = ""
        self._previous_mapping: ToneMapping | None = None
        self._mapping: ToneMapping | None = None
        self._last_sample_seconds = self._last_fit_seconds = self._bypass_until_seconds = -np.inf

    def convert(self, decoded: DecodedFrame) -> ImageArray | None:
        frame, seconds = decoded.frame, decoded.seconds
        assert frame
        if seconds < self._bypass_until_seconds:
            return None
        pixels = self._reader.read_pixels(frame, decoded.crop)
        if _is_display_referred(frame, pixels):
            self._bypass_until_seconds = seconds + DISPLAY_CHECK_INTERVAL
            return None
        self._update_calibration(frame.format, pixels, seconds)
        progress = (seconds - self._last_sample_seconds) / SAMPLE_INTERVAL
        if not self._previous_mapping or not self._mapping or self._mapping.curve.is_nominal:
            return _map_frame(frame, pixels, self._mapping)
        previous_levels, levels = self._previous_mapping.apply(pixels), self._mapping.apply(pixels)
        return convert_to_rgb8(previous_levels + min(progress, 1) * (levels - previous_levels))

    def _update_calibration(
        self, pixel_format: av.VideoFormat, pixels: NDArray[Any], seconds: float
    ) -> None:
        if pixel_format.name != self._format_name:
            self._format_name, self._mapping = pixel_format.name, None
        if self._mapping and self._mapping.measure_fit(pixels).misfit < 1:
            self._last_fit_seconds = seconds
        if not self._mapping or seconds > self._last_fit_seconds + MISFIT_TIMEOUT:
            self._samples.clear()
            self._mapping, self._last_sample_seconds, self._last_fit_seconds = (
                None,
                -np.inf,
                seconds,
            )
        if seconds >= self._last_sample_seconds + SAMPLE_INTERVAL:
            self._samples.append(take_sample(pixels))
            self._previous_mapping, self._last_sample_seconds = self._mapping, seconds
            self._mapping = calibrate_sequence(self._samples, _get_frame_encoding(pixel_format))


class _PixelReader:
    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def read_pixels(self, frame: av.VideoFrame, crop: Crop) -> NDArray[Any]:
        """Return grey or RGB pixels, as floats or else scaled to 16 bits, without clipping."""
        if _is_float(frame.format):  # which FFmpeg's conversion would clip to [0, 1]
            return crop.apply(_read_float_planes(frame))
        converted = self._reformatter.reformat(
            frame,
            format="gray16le" if len(frame.format.components) <= 2 else "rgb48le",
            src_color_range=ColorRange.JPEG,  # sensor data may lie outside the limited range
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )
        return crop.apply(converted.to_ndarray())


def _map_frame(
    frame: av.VideoFrame, pixels: NDArray[Any], mapping: ToneMapping | None
) -> ImageArray | None:
    """Return the tone-mapped `pixels` of `frame`, or None to leave the conversion to FFmpeg."""
    encoding = _get_frame_encoding(frame.format)
    if encoding.step:  # only FFmpeg's conversion knows the black level of integer formats
        is_nominal = mapping and mapping.curve.is_nominal and not mapping.measure_fit(pixels).misfit
        if is_nominal or (pixels == pixels[0, 0]).all():
            return None
    return convert_to_rgb8(map_pixels(pixels, encoding, mapping))


def _is_float(pixel_format: av.VideoFormat) -> bool:
    return "f16" in pixel_format.name or "f32" in pixel_format.name


def _get_frame_encoding(pixel_format: av.VideoFormat) -> Encoding:
    if _is_float(pixel_format):
        return get_encoding(np.dtype(np.float32))
    step = 2.0 ** (16 - pixel_format.components[0].bits)
    return get_encoding(np.dtype(np.uint16))._replace(step=step)


def _read_float_planes(frame: av.VideoFrame) -> NDArray[np.float32]:
    components = frame.format.components
    dtype = f"{'>' if frame.format.is_big_endian else '<'}f{components[0].bits // 8}"
    channels = []
    for index, component in enumerate(components[: 3 if len(components) > 2 else 1]):
        plane: Any = frame.planes[component.plane]  # a buffer, though PyAV's stubs omit that
        rows = np.frombuffer(plane, dtype).reshape(frame.height, -1)
        interleaved = rows if frame.format.is_planar else rows[:, index :: len(components)]
        channels.append(interleaved[:, : frame.width])
    return (np.dstack(channels) if len(channels) > 1 else channels[0]).astype(np.float32)


def _is_display_referred(frame: av.VideoFrame, pixels: NDArray[Any]) -> bool:
    """Return whether `frame` is YUV with enough contrast and colour to be ordinary video."""
    if frame.format.is_rgb or pixels.ndim == 2:
        return False
    subsample = pixels[::DISPLAY_CHECK_STRIDE, ::DISPLAY_CHECK_STRIDE] / np.iinfo(np.uint16).max
    low, high = np.quantile(subsample, [0.01, 0.99])
    chroma = np.quantile(np.ptp(subsample, axis=2), 0.99)
    return bool(high - low >= MIN_DISPLAY_RANGE and chroma >= MIN_DISPLAY_CHROMA)

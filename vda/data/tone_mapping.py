"""Tone mapping of pixels of more than 8 bits to 8 bits, with one calibration for a whole sequence.

A `ToneMapping` is a pure function of one image, so the result does not depend on which other
frames are read, or in what order. docs/pixels.md gives the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

SAMPLE_COUNT = 16  # images per calibration
QUANTILE_COUNT = 257  # so that each segment of a curve holds about one 256th of the pixels
THUMBNAIL_SIDE = 64
MAX_SAMPLE_VALUES = 65_536  # per image

# The values below are empirical. tests/data/test_tone_mapping.py has a case for each.
MIN_COVERAGE = 0.5  # of the nominal range; 14-bit data in 16 bits cover at most 0.25
COVERAGE_BIN_COUNT = 64
MIN_NOMINAL_SPREAD = 1 / 128  # of the nominal range, which is 2 grey levels
MIN_STEPS = 32  # quantisation steps in the output range, which limits the gain on blank images
DEFECT_MARGIN = 0.25  # of the median-filtered range; values further outside it are defective
# Pairs of a fraction of a curve's narrowest segments, and their minimum fraction of the output.
DENSE_SEGMENT_FRACTIONS = (0.9, 1 / 3), (0.5, 1 / 8)
# The limit on one segment, such as the gap below a hot object, in units of the noise level. A
# background of mere noise is then amplified less than one with structure.
MAX_SEGMENT_WIDTH = 30.0
SEGMENT_LIMIT_RANGE = 1 / 8, 1 / 2  # of the total width that the sparse segments may have
MAX_SPREAD_RATIO = 3.0  # between a sample and the median sample
MAX_OFFSET = 0.5  # of the typical range; a larger change of level is drift
MIN_STEADY_FRACTION = 0.75  # of the samples within MAX_OFFSET, for a sequence without drift
OFFSET_MARGIN = 0.05  # of the typical range
MIN_OVERLAP = 0.5  # fraction of an image's pixels within the range of its neighbour in a sequence
# Pairs of the values at which the blend weight of the per-image curve is 0 and 1.
TWO_SIDED_CLIPPED_FRACTIONS = 0.05, 0.15  # of the pixels, at each end of the curve
TOTAL_CLIPPED_FRACTIONS = 0.7, 0.9
LOW_OUTPUT_RANGE = 96.0, 48.0  # grey levels
LOW_SPREAD_RATIO = 1 / 3, 1 / 6
RANGE_QUANTILES = 0.02, 0.98  # which bound the range of an image, ignoring outliers
OVERLAP_QUANTILES = 0.05, 0.95  # likewise, for MIN_OVERLAP

FloatArray = NDArray[np.float64]


class Encoding(NamedTuple):
    """The nominal range and the quantisation of a sample format."""

    white_level: float | None  # the top of the nominal range, which starts at 0
    step: float  # between adjacent values; 0 for floats


def get_encoding(dtype: np.dtype[Any]) -> Encoding:
    """Return the encoding of pixels of `dtype`. Only floats and uint16 have a white level."""
    if dtype.kind == "f":
        return Encoding(1.0, 0.0)
    return Encoding(65535.0 if dtype == np.uint16 else None, 1.0)


class ImageSample(NamedTuple):
    """The statistics of one image that calibration needs."""

    values: FloatArray  # (N,), finite and without defective pixels
    thumbnail: FloatArray  # a flattened grid of pixels, NaN where a pixel is not finite
    noise: float  # the median absolute difference between a pixel and its neighbourhood

    @property
    def is_blank(self) -> bool:
        return not len(self.values) or self.values.min() == self.values.max()


def take_sample(pixels: NDArray[Any]) -> ImageSample:
    """Return the statistics of `pixels`, of shape (height, width) or (height, width, 3)."""
    stride = max(1, int(np.ceil(np.sqrt(pixels.size / MAX_SAMPLE_VALUES))))
    values = pixels[::stride, ::stride].astype(np.float64).ravel()
    values, noise = values[np.isfinite(values)], 0.0
    if len(values):
        median = np.median(values)
        with np.errstate(over="ignore"):
            centred = np.nan_to_num((pixels - median).astype(np.float32), posinf=0, neginf=0)
        filtered = cv2.medianBlur(np.ascontiguousarray(centred), 3)
        noise = float(np.median(np.abs(centred[::stride, ::stride] - filtered[::stride, ::stride])))
        low, high = median + float(filtered.min()), median + float(filtered.max())
        margin = DEFECT_MARGIN * (high - low)
        is_valid = (values >= low - margin) & (values <= high + margin)
        if margin and is_valid.any():
            values = values[is_valid]
    return ImageSample(values, _make_thumbnail(pixels), noise)


def are_consecutive(first: ImageSample, second: ImageSample) -> bool:
    """Return whether two samples have levels as similar as those of adjacent video frames."""

    def measure_overlap(sample: ImageSample, reference: ImageSample) -> float:
        low, high = np.quantile(reference.values, OVERLAP_QUANTILES)
        return float(np.mean((sample.values >= low) & (sample.values <= high)))

    return min(measure_overlap(first, second), measure_overlap(second, first)) >= MIN_OVERLAP


class ToneCurve(NamedTuple):
    """A piecewise linear function that clips outside its knots."""

    inputs: FloatArray
    outputs: FloatArray  # from 0 to 255
    is_nominal: bool = False

    def apply(self, pixels: NDArray[Any], offset: float = 0.0) -> NDArray[np.float32]:
        """Return the grey levels of `pixels - offset`, in the same shape. NaN maps to 0."""
        if pixels.dtype == np.uint16 and pixels.size > 2**16:  # a lookup table is faster
            return self.apply(np.arange(2**16), offset).take(pixels)
        levels = np.interp(pixels, self.inputs + offset, self.outputs).astype(np.float32)
        return np.nan_to_num(levels, copy=False) if pixels.dtype.kind == "f" else levels


def fit_curve(samples: Sequence[ImageSample], encoding: Encoding) -> ToneCurve:
    """Return the nominal curve if `samples` use the nominal range, or else a stretch of them.

    The stretch is linear, except that it shortens wide intervals that hold few of the values.
    """
    values = np.concatenate([sample.values for sample in samples])
    values = values if len(values) else np.zeros(1)
    noise = float(np.median([sample.noise for sample in samples]))
    knots = np.unique(np.quantile(values, np.linspace(0, 1, QUANTILE_COUNT)))
    widths = np.diff(knots)
    for segment_fraction, output_fraction in DENSE_SEGMENT_FRACTIONS:
        widths = _limit_widths(widths, segment_fraction, output_fraction, noise)
    total = float(widths.sum())
    if encoding.white_level and _uses_nominal_range(
        values / encoding.white_level, total / encoding.white_level
    ):
        return ToneCurve(np.array([0, encoding.white_level]), np.array([0, 255.0]), is_nominal=True)
    positions = np.concatenate([[0], np.cumsum(widths)])
    # Pad a narrow input range, to limit the gain.
    input_width = max(total, MIN_STEPS * encoding.step) or 1
    if (padding := (input_width - total) / 2) > 0:
        knots = np.concatenate([[knots[0] - padding], knots, [knots[-1] + padding]])
        positions = np.concatenate([[0], positions + padding, [total + 2 * padding]])
    return ToneCurve(knots, positions / positions[-1] * 255)


class MappingFit(NamedTuple):
    """How well the calibration of a sequence fits one image."""

    offset: float  # the drift to subtract from the pixels
    misfit: float  # from 0 to 1: the blend weight of a curve fitted to this image alone


@dataclass(frozen=True)
class ToneMapping:
    """The calibration of a sequence."""

    encoding: Encoding
    curve: ToneCurve
    reference: FloatArray  # the median thumbnail
    spread: float  # of the median sample
    tolerance: tuple[float, float]  # the range of offsets that are left uncompensated

    def apply(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Return grey levels from 0 to 255, in the shape of `pixels`."""
        offset, misfit = self.measure_fit(pixels)
        levels = self.curve.apply(pixels, offset)
        if misfit:
            levels += misfit * (_map_single_image(pixels, self.encoding) - levels)
        return levels

    def measure_fit(self, pixels: NDArray[Any]) -> MappingFit:
        """Return the drift of `pixels`, and how much the curve would clip or flatten them."""
        thumbnail = _make_thumbnail(pixels)
        values = thumbnail[np.isfinite(thumbnail)]
        if not len(values) or values.min() == values.max():
            return MappingFit(0.0, 0.0)
        offset = _measure_offset(thumbnail, self.reference)
        offset -= float(np.clip(offset, *self.tolerance))
        clipped_below = np.mean(values - offset < self.curve.inputs[0])
        clipped_above = np.mean(values - offset > self.curve.inputs[-1])
        output_range = np.ptp(self.curve.apply(np.quantile(values, RANGE_QUANTILES), offset))
        low_contrast = _compute_blend_weight(output_range, LOW_OUTPUT_RANGE)
        # A hot object in the samples lowers the contrast of every frame, which is no misfit.
        spread_ratio = _measure_spread(values) / self.spread if self.spread else 1.0
        misfit = max(
            _compute_blend_weight(min(clipped_below, clipped_above), TWO_SIDED_CLIPPED_FRACTIONS),
            _compute_blend_weight(clipped_below + clipped_above, TOTAL_CLIPPED_FRACTIONS),
            min(low_contrast, _compute_blend_weight(spread_ratio, LOW_SPREAD_RATIO)),
        )
        return MappingFit(offset, misfit)


def calibrate_sequence(samples: Sequence[ImageSample], encoding: Encoding) -> ToneMapping | None:
    """Return the mapping for a sequence that `samples` are from, or None if all are blank."""
    samples = [sample for sample in samples if not sample.is_blank]
    if not samples:
        return None
    spreads = np.array([_measure_spread(sample.values) for sample in samples])
    spread = _get_low_median(spreads)
    if spread:  # leave out frames of noise, test patterns and the like
        is_typical = (spreads <= MAX_SPREAD_RATIO * spread) & (spreads * MAX_SPREAD_RATIO >= spread)
        samples = [sample for sample, keep in zip(samples, is_typical, strict=True) if keep]
    levels = np.array([np.median(sample.values) for sample in samples])
    aligned = np.array([sample.thumbnail for sample in samples]) - levels[:, None]
    reference = np.ma.median(np.ma.masked_invalid(aligned), axis=0).filled(np.nan)
    reference += _get_low_median(levels)

    curve = fit_curve(samples, encoding)
    # Narrow data that drift can cover the nominal range together, although no image does.
    if curve.is_nominal and any(fit_curve([sample], encoding).is_nominal for sample in samples):
        return ToneMapping(encoding, curve, reference, spread, (-np.inf, np.inf))

    # The minimum is the range of a frame without a hot object, if there is one.
    typical_range = min(np.ptp(np.quantile(sample.values, RANGE_QUANTILES)) for sample in samples)
    offsets = np.array([_measure_offset(sample.thumbnail, reference) for sample in samples])
    is_steady = np.abs(offsets) <= MAX_OFFSET * typical_range
    tolerance = 0.0, 0.0
    if is_steady.mean() >= MIN_STEADY_FRACTION:
        margin = OFFSET_MARGIN * typical_range
        tolerance = offsets[is_steady].min() - margin, offsets[is_steady].max() + margin
    shifts = offsets - np.clip(offsets, *tolerance)
    shifted = [
        sample._replace(values=sample.values - shift)
        for sample, shift in zip(samples, shifts, strict=True)
    ]
    curve = fit_curve(shifted, encoding._replace(white_level=None))
    return ToneMapping(encoding, curve, reference, spread, tolerance)


def _map_single_image(pixels: NDArray[Any], encoding: Encoding) -> NDArray[np.float32]:
    """Return the grey levels of an image that is part of no sequence."""
    return fit_curve([take_sample(pixels)], encoding).apply(pixels)


def map_pixels(
    pixels: NDArray[Any], encoding: Encoding, mapping: ToneMapping | None
) -> NDArray[np.float32]:
    """Return the grey levels of `pixels` by `mapping`, or by a per-image curve if it is None."""
    return mapping.apply(pixels) if mapping else _map_single_image(pixels, encoding)


def convert_to_rgb8(levels: NDArray[Any]) -> NDArray[np.uint8]:
    """Round grey or RGB `levels` from 0 to 255 to a contiguous (height, width, 3) array."""
    if levels.dtype != np.uint8:
        levels = np.rint(levels).astype(np.uint8)
    rgb = cv2.cvtColor(levels, cv2.COLOR_GRAY2RGB) if levels.ndim == 2 else levels
    return np.ascontiguousarray(rgb, np.uint8)


def _uses_nominal_range(values: FloatArray, width: float) -> bool:
    """`values`, and their `width` without gaps and tails, are in units of the nominal range."""
    if values.min() < -OFFSET_MARGIN or values.max() > 1 + OFFSET_MARGIN:  # resampling overshoots
        return False
    if not width or width >= MIN_COVERAGE:
        return True
    # A night scene is mostly dark, but unlike narrow data with a hot object it has no gap.
    counts, _ = np.histogram(values, COVERAGE_BIN_COUNT, (0, 1))
    coverage = float(np.mean(counts > 0))
    return coverage >= MIN_COVERAGE and _measure_spread(values) >= MIN_NOMINAL_SPREAD


def _limit_widths(
    widths: FloatArray, segment_fraction: float, output_fraction: float, noise: float
) -> FloatArray:
    """Cap `widths`, so that the narrowest `segment_fraction` sum to `output_fraction`."""
    ordered = np.sort(widths)
    dense_count = int(np.ceil(segment_fraction * len(widths)))
    dense_width, sparse = ordered[:dense_count].sum(), ordered[dense_count:]
    if not len(sparse):
        return widths
    # For each sparse segment, the sparse total if its width were the cap.
    totals = np.cumsum(sparse) + sparse * np.arange(len(sparse))[::-1]
    budget = dense_width * (1 / output_fraction - 1)
    segment_limit = np.clip(MAX_SEGMENT_WIDTH * noise, *np.multiply(SEGMENT_LIMIT_RANGE, budget))
    return np.minimum(widths, min(np.interp(budget, [0, *totals], [0, *sparse]), segment_limit))


def _make_thumbnail(pixels: NDArray[Any]) -> FloatArray:
    rows, columns = (
        (2 * np.arange(THUMBNAIL_SIDE) + 1) * side // (2 * THUMBNAIL_SIDE)
        for side in pixels.shape[:2]
    )
    thumbnail = pixels[np.ix_(rows, columns)].astype(np.float64).ravel()
    return np.where(np.isfinite(thumbnail), thumbnail, np.nan)


def _measure_offset(thumbnail: FloatArray, reference: FloatArray) -> float:
    """Return the level change common to two thirds of the pixels, which one object cannot cause."""
    differences = thumbnail - reference
    differences = differences[np.isfinite(differences)]
    if not len(differences):
        return 0.0
    return float(np.clip(0, *np.quantile(differences, [1 / 3, 2 / 3])))


def _measure_spread(values: FloatArray) -> float:
    """Return the length of the shortest interval that holds a third of `values`."""
    ordered, count = np.sort(values), max(1, len(values) // 3)
    return float((ordered[count:] - ordered[:-count]).min())


def _get_low_median(values: FloatArray) -> float:
    return float(np.quantile(values, 0.5, method="lower"))


def _compute_blend_weight(value: Any, thresholds: tuple[float, float]) -> float:
    """Interpolate linearly from 0 at the first of `thresholds` to 1 at the second, and clip."""
    start, end = thresholds
    return float(np.clip((value - start) / (end - start), 0, 1))

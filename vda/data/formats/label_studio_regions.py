"""The geometry of Label Studio's regions, whose coordinates are percentages of the image."""

import math
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from vda.data.formats.shapes import (
    Box,
    compute_ellipse_extent,
    compute_point_extent,
    compute_run_extent,
)

CHANNEL_COUNT = 4  # a brush mask is RGBA, and its alpha channel is the last
Names = list[str] | None


class RegionValue(Struct, gc=False):
    """The `value` of a result. JSON-MIN also puts the image's size and index here."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    rle: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    sequence: list[object] | None = None  # the keyframes of a video region
    rectanglelabels: Names = None
    polygonlabels: Names = None
    ellipselabels: Names = None
    brushlabels: Names = None
    labels: Names = None
    choices: list[object] | None = None
    original_width: float | None = None
    original_height: float | None = None
    item_index: int | None = None

    def get_labels(self) -> list[str]:
        """Return the class names that this result gives its region."""
        lists = self.rectanglelabels, self.polygonlabels, self.ellipselabels, self.brushlabels
        return [name for names in (*lists, self.labels) for name in names or () if name.strip()]

    def get_geometry(self) -> tuple[object, ...] | None:
        """Return a hashable form of the shape, or None if it has no area, as with a keypoint."""
        if self.points is not None or self.rle is not None:
            return tuple(self.points or self.rle or ())
        sizes = (self.width, self.height) if self.radiusX is None else (self.radiusX, self.radiusY)
        geometry = self.x, self.y, *sizes, self.rotation or 0
        return None if None in geometry else geometry


def compute_region_extent(
    value: RegionValue, size: tuple[int, int], stated_size: tuple[int, int]
) -> Box:
    """Return the box, in pixels of an image of `size`, of a `value` that has a geometry.

    `stated_size` is the size at which the region was drawn, which a brush mask has.
    `image_rotation` turns only the editor's view, so it does not affect the coordinates.
    """
    scale_x, scale_y = size[0] / 100, size[1] / 100
    if value.points is not None:
        return compute_point_extent([(x * scale_x, y * scale_y) for x, y in value.points])
    if value.rle is not None:
        if not all(stated_size):
            raise ValueError("a brush mask states no original_width, and its image is missing")
        runs = _decode_alpha_runs(bytes(value.rle), stated_size)
        x1, y1, x2, y2 = compute_run_extent(runs, stated_size[0])
        scale_x, scale_y = size[0] / stated_size[0], size[1] / stated_size[1]
        return x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
    x, y, degrees = (value.x or 0) * scale_x, (value.y or 0) * scale_y, value.rotation or 0
    if value.radiusX is not None:  # x and y are the centre
        radius_x, radius_y = value.radiusX * scale_x, (value.radiusY or 0) * scale_y
        box = x - radius_x, y - radius_y, x + radius_x, y + radius_y
        return compute_ellipse_extent(box, degrees).tolist()
    # A rectangle turns clockwise about the corner at x and y, in pixels and not in percentages.
    width, height = (value.width or 0) * scale_x, (value.height or 0) * scale_y
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return compute_point_extent(
        [
            (x + along * cosine - across * sine, y + along * sine + across * cosine)
            for along in (0, width)
            for across in (0, height)
        ]
    )


def _decode_alpha_runs(data: bytes, size: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Yield the start and exclusive stop of each run of pixels whose alpha is not 0.

    The bit stream has a header (value count, value width, four widths of a run length), and then
    runs that either repeat one value or list their values.
    """
    bits, position = f"{int.from_bytes(data):0{8 * len(data)}b}", 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("a brush mask's rle is truncated")
        return int(bits[position - count : position], 2)

    value_count, value_bits = read_bits(32), read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != size[0] * size[1] * CHANNEL_COUNT:
        raise ValueError(f"a brush mask's rle is not for an image of {size[0]}x{size[1]}")
    start = 0
    while start < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            if read_bits(value_bits):
                yield start // CHANNEL_COUNT, (start + run_length) // CHANNEL_COUNT
            start += run_length

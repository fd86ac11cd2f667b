"""The regions of a camera's frame in which nothing is detected or learned."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.errors import UserError

log = logging.getLogger(__name__)

Polygon = tuple[tuple[float, float], ...]  # (x, y) vertices
FrameSize = tuple[int, int]  # width, height

MAX_VERTICES = 1000  # of all regions of a camera
MAX_COORDINATE = 1e6
MAX_EXPECTED_FRACTION = 1.2  # a vertex further outside the frame suggests another resolution
MIN_OVERLAP = 0.5  # a box is ignored if over this fraction of its area is inside the regions
GRID_CELLS = 256  # per axis of a polygon with slanted edges
BAND_COUNT = 8  # of the horizontal bands whose rectangles cover such a polygon

_USAGE = "expected a list of rectangles [x1, y1, x2, y2] or of polygons [[x, y], [x, y], [x, y]]"
# The keys of a rectangle that is a mapping. The last two are a size in the last two spellings.
_CORNER_KEYS = ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")
_SIZE_KEYS = ("x", "y", "width", "height"), ("x", "y", "w", "h")


class IgnoredRegions:
    """The union of `polygons`. It is immutable, and falsy if there are none.

    Args:
        polygons: Each is in pixels of `frame_size`, or in fractions of the frame if none of its
            values exceeds 1.
        frame_size: The (width, height) of the camera's first frame.

    Attributes:
        polygons: The polygons in fractions of the frame, so that they apply at any resolution.
    """

    def __init__(self, polygons: Sequence[Polygon] = (), frame_size: FrameSize = (1, 1)) -> None:
        arrays = [np.array(polygon, float) for polygon in polygons]
        arrays = [array / frame_size if array.max() > 1 else array for array in arrays]
        if any(array.max() > MAX_EXPECTED_FRACTION for array in arrays):
            message = (
                "An ignored region extends far outside its %dx%d frame. Check its coordinates."
            )
            log.warning(message, *frame_size)
        self.polygons: tuple[Polygon, ...] = tuple(
            tuple((x, y) for x, y in array.tolist()) for array in arrays
        )

    def __bool__(self) -> bool:
        return bool(self.polygons)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IgnoredRegions) and self.polygons == other.polygons

    def __hash__(self) -> int:
        return hash(self.polygons)

    def __repr__(self) -> str:
        return f"IgnoredRegions({self.polygons})"

    def __getstate__(self) -> dict[str, Any]:
        return {"polygons": self.polygons}  # without the cached tables

    def contains(self, boxes: NDArray[Any], frame_size: FrameSize) -> NDArray[np.bool_]:
        """Return an (N,) mask of the (N, 4) `boxes` that are over half inside the regions.

        Args:
            boxes: x1 y1 x2 y2. Only their parts inside the frame count.
            frame_size: The (width, height) of the frame whose pixels `boxes` are in.
        """
        if not self or not len(boxes):
            return np.zeros(len(boxes), bool)
        grid_x, grid_y, table = self._summed_area_table
        fractions = (np.asarray(boxes, float) / (*frame_size, *frame_size)).clip(0, 1)
        # The table is bilinear within a cell. It is sampled at each box's (2, 2) corners.
        columns, weight_x = _locate_cells(fractions[:, None, 0::2], grid_x)
        rows, weight_y = _locate_cells(fractions[:, 1::2, None], grid_y)
        top, bottom = (
            table[row, columns] * (1 - weight_x) + table[row, columns + 1] * weight_x
            for row in (rows, rows + 1)
        )
        corners = top * (1 - weight_y) + bottom * weight_y
        inside_areas = corners.reshape(-1, 4) @ (1, -1, -1, 1)
        areas = (fractions[:, 2:] - fractions[:, :2]).prod(1)
        return inside_areas > MIN_OVERLAP * areas + 1e-12  # above the table's rounding error

    def get_boxes(self, frame_size: FrameSize) -> NDArray[np.float32]:
        """Return (M, 4) x1 y1 x2 y2 boxes that cover the regions, in pixels of `frame_size`."""
        return (self._covering_boxes * (*frame_size, *frame_size)).astype(np.float32)

    @cached_property
    def _summed_area_table(self) -> tuple[NDArray[np.float64], ...]:
        """The grid lines, and the regions' area above and to the left of each grid point."""
        grid_x, grid_y, mask = _rasterize_polygons(self.polygons)
        areas = mask * np.outer(np.diff(grid_y), np.diff(grid_x))
        return grid_x, grid_y, np.pad(areas.cumsum(0).cumsum(1), ((1, 0), (1, 0)))

    @cached_property
    def _covering_boxes(self) -> NDArray[np.float64]:
        boxes = [box for polygon in self.polygons for box in _cover_polygon(polygon)]
        return np.unique(np.reshape(boxes, (-1, 4)), axis=0)


def parse_regions(value: Any) -> tuple[Polygon, ...]:
    """Return the polygons in a YAML `value`: a list of regions, or one region.

    Raises:
        UserError: If a region is malformed or has no area, or there are over MAX_VERTICES.
    """
    is_single = not isinstance(value, list) or (value and all(map(_is_number_or_point, value)))
    polygons = tuple(map(_parse_region, [value] if is_single else value))
    if sum(map(len, polygons)) > MAX_VERTICES:
        raise UserError(f"exceeds the limit of {MAX_VERTICES:,} vertices")
    return polygons


def _is_number_or_point(value: Any) -> bool:
    return not isinstance(value, dict) and len(_parse_numbers(value)) <= 2


def _parse_numbers(value: Any) -> list[float]:
    """Return the numbers in `value`, which is nested lists of text, in order."""
    if isinstance(value, list):
        return [number for item in value for number in _parse_numbers(item)]
    try:
        numbers = [float(text) for text in re.findall(r"[^\s,;()]+", str(value))]
    except ValueError:
        raise UserError(_USAGE) from None
    if not all(abs(number) <= MAX_COORDINATE for number in numbers):
        raise UserError(f"a coordinate must be a number up to {MAX_COORDINATE:,.0f}")
    return numbers


def _parse_region(value: Any) -> Polygon:
    if isinstance(value, dict) and len(value) == 1:  # such as `polygon: [...]`
        [(kind, value)] = value.items()
        if kind not in ("polygon", "points", "rectangle", "rect", "box", "xyxy"):
            raise UserError(_USAGE)
    keys = None
    if isinstance(value, dict):
        keys = next((keys for keys in _CORNER_KEYS + _SIZE_KEYS if {*keys} == {*value}), ())
        value = [value[key] for key in keys]
    numbers = _parse_numbers(value)
    if len(numbers) == 4:
        x1, y1, x2, y2 = numbers
        if keys in _SIZE_KEYS:
            x2, y2 = x1 + x2, y1 + y2
        if x2 <= x1 or y2 <= y1:
            raise UserError(f"{numbers} is not x1, y1, x2, y2 with x1 < x2 and y1 < y2")
        return (x1, y1), (x2, y1), (x2, y2), (x1, y2)
    has_points = isinstance(value, list) and any(isinstance(item, list) for item in value)
    if len(numbers) < 6 or len(numbers) % 2 or (has_points and len(numbers) != 2 * len(value)):
        raise UserError(_USAGE)
    vertices = np.reshape(numbers, (-1, 2))
    if np.linalg.matrix_rank(vertices - vertices[0]) < 2:
        raise UserError(f"the polygon that starts at {numbers[:2]} has no area")
    return tuple(zip(numbers[0::2], numbers[1::2], strict=True))


def _locate_cells(
    values: NDArray[np.float64], grid: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the index of the cell of `grid` that has each of `values`, and the fraction of it."""
    indices = np.searchsorted(grid[1:-1], values)
    return indices, (values - grid[indices]) / (grid[indices + 1] - grid[indices])


def _has_slanted_edge(polygon: Polygon) -> bool:
    return bool((np.array(polygon) != np.roll(polygon, 1, 0)).all(1).any())


def _rasterize_polygons(
    polygons: Sequence[Polygon],
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
    """Return the x and y lines of a grid over the frame, and a mask of the cells in `polygons`.

    Every vertex is on a grid point, so the mask is exact for horizontal and vertical edges.
    """
    points = [np.array([[0.0, 0.0], [1.0, 1.0]]), *map(np.array, polygons)]
    if slanted := list(filter(_has_slanted_edge, polygons)):
        vertices = np.concatenate(slanted).clip(0, 1)
        points.append(np.linspace(vertices.min(0), vertices.max(0), GRID_CELLS + 1))
    grid_x, grid_y = map(np.unique, np.concatenate(points).clip(0, 1).T)
    centre_x, centre_y = (grid_x[1:] + grid_x[:-1]) / 2, (grid_y[1:] + grid_y[:-1]) / 2
    mask = np.zeros((len(centre_y), len(centre_x)), bool)
    for polygon in polygons:
        is_inside = np.zeros_like(mask)  # by the even-odd rule
        for (x1, y1), (x2, y2) in zip(polygon, (*polygon[1:], polygon[0]), strict=True):
            rows = (centre_y > y1) != (centre_y > y2)
            if rows.any():
                crossings = x1 + (centre_y[rows] - y1) * (x2 - x1) / (y2 - y1)
                is_inside[rows] ^= centre_x < crossings[:, None]
        mask |= is_inside
    return grid_x, grid_y, mask


def _cover_polygon(polygon: Polygon) -> list[tuple[float, float, float, float]]:
    """Return rectangles whose union covers `polygon`.

    They span overlapping bands, so that a small box in the polygon is inside one of them.
    """
    grid_x, grid_y, mask = _rasterize_polygons([polygon])
    if not len(rows := np.flatnonzero(mask.any(1))):
        return []
    if _has_slanted_edge(polygon):
        limits = np.linspace(rows[0], rows[-1] + 1, BAND_COUNT + 1).round().astype(int)
        bands = list(zip(limits, limits[2:], strict=False))
    else:
        bands = [(row, row + 1) for row in rows]
    boxes = []
    for top, bottom in bands:
        columns = np.pad(mask[top:bottom].any(0), 1)
        for left, right in np.flatnonzero(np.diff(columns)).reshape(-1, 2):
            boxes.append((grid_x[left], grid_y[top], grid_x[right], grid_y[bottom]))
    return boxes

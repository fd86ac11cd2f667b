"""The shapes that annotation tools draw, reduced to boxes."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vda.data.dataset import DatasetBuilder

Box = Sequence[float]  # x1 y1 x2 y2 in pixels
EMPTY_BOX = 0.0, 0.0, 0.0, 0.0  # DatasetBuilder drops and counts it
MAX_IMAGE_SIDE = 2**31 - 1  # as in PNG
# Attribute names that mark an ignore region: Pascal VOC's, COCO's, and CVAT's spelling of that.
IGNORE_ATTRIBUTES = "difficult", "iscrowd", "is_crowd"


class Shape(NamedTuple):
    label: str | None  # None for an ignore region of all classes
    box: Box
    ignored: bool = False
    group: Hashable = None  # shapes with equal `label` and `group` are parts of one object


def compute_point_extent(points: Sequence[Sequence[float]]) -> Box:
    """Return the box that encloses `points` (N, 2), or EMPTY_BOX if one is not finite or N is 0."""
    xs, ys = [x for x, _ in points], [y for _, y in points]
    if not xs or not math.isfinite(sum(xs) + sum(ys)):
        return EMPTY_BOX
    return min(xs), min(ys), max(xs), max(ys)


def compute_ellipse_extent(boxes: ArrayLike, degrees: ArrayLike) -> NDArray[np.float64]:
    """Return the extents of the ellipses inscribed in `boxes`, rotated about their centres.

    `boxes` is (N, 4) or (4,), as is the result, and `degrees` is (N,) or a scalar.
    """
    corners, radians = np.asarray(boxes, np.float64), np.deg2rad(degrees)[..., None]
    radii = (corners[..., 2:] - corners[..., :2]) / 2
    centres = corners[..., :2] + radii
    extents = np.hypot(radii * np.cos(radians), radii[..., ::-1] * np.sin(radians))
    return np.concatenate([centres - extents, centres + extents], axis=-1)


def compute_run_extent(runs: Iterable[tuple[int, int]], width: int) -> Box:
    """Return the extent of a mask's foreground `runs`.

    Each run is a start and an exclusive stop, as row-major indices in a mask of `width` columns.
    """
    corners = []
    for start, stop in runs:
        if stop > start:
            (top, left), (bottom, right) = divmod(start, width), divmod(stop - 1, width)
            if bottom > top:
                left, right = 0, width - 1
            corners += [(left, top), (right + 1, bottom + 1)]
    return compute_point_extent(corners)


def parse_image_size(width: float | str | None, height: float | str | None) -> tuple[int, int]:
    """Return a stated size as integers, with (0, 0) for an absent one. Raise ValueError if bad."""
    sides = float(width or 0), float(height or 0)
    if not all(0 <= side <= MAX_IMAGE_SIDE for side in sides):
        raise ValueError(f"the image size {width}x{height} is out of range")
    return (round(sides[0]), round(sides[1])) if min(sides) >= 1 else (0, 0)


def add_shapes(builder: DatasetBuilder, image: int, shapes: Iterable[Shape]) -> None:
    """Add `shapes` to the image with index `image`, with one box for the parts of each object."""
    objects: dict[Hashable, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        is_part = shape.group is not None and shape.label is not None and shape.box is not EMPTY_BOX
        objects.setdefault((shape.label, shape.group) if is_part else index, []).append(shape)
    for parts in objects.values():
        label, box, ignored, _ = parts[0]
        if len(parts) > 1:
            box = compute_point_extent([p.box[i : i + 2] for p in parts for i in (0, 2)])
            ignored = any(part.ignored for part in parts)
        if label is None:
            builder.add_boxes(image, builder.register_classes([None]), np.array([box], float))
        else:
            builder.add_box(image, label, box, ignored)


def report_shape_without_box(builder: DatasetBuilder, kind: str, location: str) -> None:
    """Count a shape of type `kind`, such as a point, that `location` holds and that has no area."""
    builder.report("left out {} annotations that give no box", [f"the {kind} at {location}"])


def report_shape_without_label(builder: DatasetBuilder, location: str) -> None:
    """Count a shape at `location` that marks an object of an unknown class."""
    builder.report("read {} shapes without a label as ignore regions", [location])

"""Parsing the elements of CVAT XML 1.1: tasks, labels, shapes and tracks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from vda.data.formats.base import MAX_FRAMES
from vda.data.formats.discovery import DEFAULT_SPLIT
from vda.data.formats.geometry import compute_rotated_extent
from vda.data.formats.shapes import (
    IGNORE_ATTRIBUTES,
    Box,
    compute_ellipse_extent,
    compute_point_extent,
    compute_run_extent,
    parse_image_size,
)
from vda.data.tables import MAX_VALUE
from vda.data.xml_stream import LINE_ATTRIBUTE
from vda.errors import UserError

AREA_TAGS = "box", "polygon", "ellipse", "mask", "cuboid"
_LABEL_TYPES_WITHOUT_AREA = "tag", "points", "polyline", "skeleton"
_CUBOID_CORNERS = "tl1", "bl1", "tr1", "br1", "tl2", "bl2", "tr2", "br2"


class Task(NamedTuple):
    """A task or a job: one video, or one list of images."""

    id: str
    name: str
    subset: str
    mode: str  # "interpolation" for a video, "annotation" for images
    frames: range  # numbered as in its video, from 0. Empty if the file does not state them.
    offset: int  # a project export adds this to the task's frame numbers
    size: tuple[int, int]


class Track(NamedTuple):
    """An object in each frame in which it is visible."""

    frames: NDArray[np.int64]  # (N,)
    boxes: NDArray[np.float64]  # (N, 4)
    ignored: NDArray[np.bool_]  # (N,)


def get_location(file: Path, element: Element) -> str:
    """Return "FILE:LINE" for `element`."""
    return f"{file}:{element.get(LINE_ATTRIBUTE)}"


@contextmanager
def convert_element_errors(file: Path, element: Element) -> Iterator[None]:
    """Turn a missing attribute or a bad value into a UserError that names `element`'s line."""
    try:
        yield
    except (KeyError, ValueError) as error:
        cause = f"it has no attribute {error}" if isinstance(error, KeyError) else error
        location = get_location(file, element)
        raise UserError(f"{location}: cannot read CVAT's <{element.tag}>: {cause}") from error


def parse_labels(meta: Element) -> list[str]:
    """Return the names, in order, of the labels in `meta` that can have a box."""
    names = (
        label.findtext("name", "").strip()
        for label in meta.iterfind("*/labels/label")
        if label.findtext("type") not in _LABEL_TYPES_WITHOUT_AREA and not label.findtext("parent")
    )
    return list(filter(None, names))


def parse_tasks(meta: Element) -> list[Task]:
    """Return the tasks of a project's `meta`, or its one task or job."""
    elements = meta.findall("project/tasks/task") or meta.findall("task") or meta.findall("job")
    tasks, offsets = [], dict[str, int]()
    for element in elements or [meta]:
        step_match = re.search(r"step\s*=\s*([1-9]\d*)", element.findtext("frame_filter", ""))
        step = int(step_match[1]) if step_match else 1
        start, count = (int(element.findtext(tag) or 0) for tag in ("start_frame", "size"))
        stop = int(element.findtext("stop_frame") or 0) + 1
        if count or stop == 1:  # old exports have no stop_frame, or 0 for the end of the video
            stop = start + step * count
        if not 0 <= start <= stop <= MAX_FRAMES:
            raise ValueError(f"frames {start} to {stop - 1} are not within 0 to {MAX_FRAMES:,}")
        width, height = (
            element.findtext(path) or meta.findtext(path)
            for path in ("original_size/width", "original_size/height")
        )
        task_id = element.findtext("id", "")
        subset = element.findtext("subset") or DEFAULT_SPLIT
        tasks.append(
            Task(
                task_id,
                element.findtext("name") or task_id,
                subset,
                element.findtext("mode", ""),
                range(start, stop, step),
                offsets.get(subset, 0),
                parse_image_size(width, height),
            )
        )
        offsets[subset] = tasks[-1].offset + stop
    return tasks


def parse_label(element: Element) -> str | None:
    """Return the class name of a shape or a track, or None if it is empty."""
    return element.attrib["label"].strip() or None


def is_ignored(shape: Element) -> bool:
    """Return whether one of IGNORE_ATTRIBUTES is set on `shape`."""
    return any(
        child.get("name", "").lower() in IGNORE_ATTRIBUTES and _is_true(child.text)
        for child in shape
    )


def parse_extent(shape: Element) -> Box:
    """Return the axis-aligned box of `shape`, whose tag is in AREA_TAGS."""
    box, degrees = _parse_geometry(shape)
    return _rotate_boxes(shape.tag, np.array(box), np.array(degrees)).tolist() if degrees else box


def parse_track(file: Path, shapes: list[Element], task: Task) -> Track:
    """Return the boxes of a track of `task`, whose `shapes` have tags in AREA_TAGS.

    CVAT exports every frame of a track. A file with only the keyframes is completed as CVAT
    imports it: by linear interpolation, and with the last shape held to the end of the task.
    """
    rows = []
    for shape in shapes:
        with convert_element_errors(file, shape):
            frame = int(shape.attrib["frame"]) - task.offset
            is_outside = _is_true(shape.get("outside"))
            # A track may be closed on the frame after the last.
            if frame not in (task.frames or range(MAX_FRAMES)) and not (
                is_outside and 0 <= frame < MAX_FRAMES
            ):
                raise ValueError(f"frame {shape.get('frame')} is not one of the task's frames")
            box, degrees = _parse_geometry(shape)
            rows.append((frame, is_outside, is_ignored(shape), degrees, *box))
    table = np.array(sorted(rows), float)
    stated, is_visible, step = table[:, 0].astype(np.int64), table[:, 1] == 0, task.frames.step
    if len(repeated := stated[1:][np.diff(stated) == 0]):
        raise ValueError(f"it has two shapes in frame {repeated[0] + task.offset}")
    has_gaps = (np.diff(stated) > step)[is_visible[:-1]].any()
    is_sparse = has_gaps and all(_is_true(shape.get("keyframe", "1")) for shape in shapes)
    stop = max(stated[-1] + 1, task.frames.stop if is_sparse and is_visible[-1] else 0)
    frames = np.arange(stated[0], stop, step)
    previous = np.searchsorted(stated, frames, side="right") - 1
    keep_mask = is_visible[previous] & (frames < (task.frames.stop if task.frames else stop))
    frames, previous = frames[keep_mask], previous[keep_mask]
    table[:, 3] = np.unwrap(table[:, 3], period=360)  # a shape turns by the smaller angle
    angles, *corners = (np.interp(frames, stated, column) for column in table[:, 3:].T)
    boxes = _rotate_boxes(shapes[0].tag, np.column_stack(corners), angles)
    return Track(frames, boxes, table[previous, 2] != 0)


def _is_true(text: str | None) -> bool:
    return (text or "").strip().lower() in ("1", "true")


def _rotate_boxes(
    tag: str, boxes: NDArray[np.float64], degrees: NDArray[np.float64]
) -> NDArray[np.float64]:
    return (compute_ellipse_extent if tag == "ellipse" else compute_rotated_extent)(boxes, degrees)


def _parse_numbers(shape: Element, *names: str) -> list[float]:
    values = [float(shape.attrib[name]) for name in names]
    if not sum(map(abs, values)) < MAX_VALUE:
        raise ValueError(f"{', '.join(names)} must be finite, but are {values}")
    return values


def _parse_geometry(shape: Element) -> tuple[Box, float]:
    """Return the box of `shape` before its rotation about the centre, and that angle in degrees."""
    degrees = _parse_numbers(shape, "rotation")[0] if shape.get("rotation") else 0
    match shape.tag:
        case "box":
            return _parse_numbers(shape, "xtl", "ytl", "xbr", "ybr"), degrees
        case "ellipse":
            x, y, radius_x, radius_y = _parse_numbers(shape, "cx", "cy", "rx", "ry")
            corners = (x - radius_x, y - radius_y), (x + radius_x, y + radius_y)
            return compute_point_extent(corners), degrees
        case "mask":
            return _parse_mask_extent(shape), 0
        case "cuboid":
            points = [_parse_numbers(shape, f"x{name}", f"y{name}") for name in _CUBOID_CORNERS]
        case _:
            pairs = shape.attrib["points"].strip("; ").split(";")
            points = [[float(number) for number in pair.split(",")] for pair in pairs]
            if any(len(point) != 2 for point in points):
                raise ValueError('its points must have the form "x,y;x,y"')
    return compute_point_extent(points), 0


def _parse_mask_extent(shape: Element) -> Box:
    """`rle` holds run lengths within the mask's rectangle, row by row, background first."""
    left, top, width, height = _parse_numbers(shape, "left", "top", "width", "height")
    lengths = [int(length) for length in shape.attrib["rle"].split(",")]
    if width < 1 or min(lengths) < 0 or sum(lengths) > width * height:
        raise ValueError(f"its rle does not fit its size of {width:g}x{height:g}")
    stops = list(accumulate(lengths))
    x1, y1, x2, y2 = compute_run_extent(zip(stops[::2], stops[1::2], strict=False), int(width))
    return x1 + left, y1 + top, x2 + left, y2 + top

"""Parsing of MOTChallenge rows, with columns identified by a header or by position."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.numeric_table import NumericTable
from vda.errors import UserError

Columns = dict[str, NDArray[np.float64]]

INTEGER_LIMIT = 2**53  # float64 holds every frame number and id below this exactly
UNUSED = -1  # MOTChallenge's placeholder in any column after the box
STANDARD_COLUMNS = "frame", "id", "left", "top", "width", "height", "score", "class", "visibility"
# Header names, in lower case and without punctuation, by the field that they denote.
_HEADER_PATTERNS = {
    "frame": "frame(id|idx|index|no|num|number)?",
    "id": "(track|tracker|object|obj|target)?id|track|identity(number)?",
    "left": "(bb|bbox|box)?(left|x|x1|xmin|xtl)",
    "top": "(bb|bbox|box)?(top|y|y1|ymin|ytl)",
    "width": "(bb|bbox|box)?(width|w)",
    "height": "(bb|bbox|box)?(height|h)",
    "right": "(bb|bbox|box)?(right|x2|xmax|xbr)",
    "bottom": "(bb|bbox|box)?(bottom|y2|ymax|ybr)",
    "centre_x": "cx|xc|xcent(er|re)|cent(er|re)x",
    "centre_y": "cy|yc|ycent(er|re)|cent(er|re)y",
    "score": "conf|confidence(score)?|score|flag|notignored|mark|active|consider(ed)?",
    "class": "(class|cls|category|label)(id)?",
    "visibility": "vis|visibility(ratio)?",
    "world": "[xyz]|world[xyz]|[xyz]world",  # x and y only if other columns give the box
}

# Any two fields of an axis determine the box along it.
_AXIS_FIELDS = ("left", "centre_x", "right", "width"), ("top", "centre_y", "bottom", "height")


class Rows(NamedTuple):
    """The N rows of a ground-truth, detection or track file. Arrays are (N,), and boxes (N, 4)."""

    frames: NDArray[np.int64]
    tracks: NDArray[np.int64]  # -1 for detections
    boxes: NDArray[np.float64]  # x1 y1 x2 y2 from 0, not clipped
    scores: NDArray[np.float64]  # in ground truth, 0 marks a row that is not scored
    classes: NDArray[np.int64]  # 1 where the file has none
    visibility: NDArray[np.float64]  # 1 where the file has none
    table: NumericTable  # for the line numbers in error messages
    has_classes: bool

    @property
    def has_scores(self) -> bool:
        return not np.isin(self.scores, (0, 1, UNUSED)).all()

    def require_classes(self, count: int) -> None:
        """Raise UserError unless every class number is from 1 to `count`."""
        is_named = (self.classes >= 1) & (self.classes <= count)
        self.table.require(is_named, f"--classes names only classes 1 to {count}")


def read_rows(path: Path) -> Rows:
    """Return the rows of `path`. A header's column names override the standard order."""
    table = NumericTable(path)
    if table.header:
        columns = _get_named_columns(table)
    elif len(table):
        columns = _get_standard_columns(table)
    else:
        columns = dict.fromkeys(STANDARD_COLUMNS, np.zeros(0))
    table.require(
        columns["frame"] != 0,
        "the frame is 0, but MOTChallenge counts from 1. Add 1 to every frame number, in both "
        "labels and results",
    )
    has_classes = "class" in columns and not (columns["class"] == UNUSED).all()
    ones = np.ones(len(table))
    visibility = columns.get("visibility", ones)
    table.require(visibility <= 1, "the visibility, by default the ninth field, must be at most 1")
    return Rows(
        table.to_integers(columns["frame"], "the frame", range(1, INTEGER_LIMIT)),
        table.to_integers(columns.get("id", -ones), "the track", range(-1, INTEGER_LIMIT)),
        _get_boxes(columns),
        columns.get("score", ones).copy(),
        table.to_integers(columns["class"] if has_classes else ones, "the class", range(2**31)),
        # Some tools fill the column with 0 where they do not measure it.
        np.where(visibility >= 0, visibility, 1) if visibility.any() else ones,
        table,
        has_classes,
    )


def _get_standard_columns(table: NumericTable) -> Columns:
    width = table.values.shape[1]
    table.require(np.bool_(6 <= width <= 10), "expected 6 to 10 fields, as in MOTChallenge")
    columns = dict(zip(STANDARD_COLUMNS, table.values.T, strict=False))
    if width == len(STANDARD_COLUMNS) + 1:
        # In MOT15 the last three of ten columns are world coordinates.
        x, y, z = table.values[:, 7:].T
        is_class = (x % 1 == 0) & (x >= UNUSED)
        is_visibility = (y == UNUSED) | ((y >= 0) & (y <= 1))
        if not (is_class & is_visibility & (z == UNUSED)).all():
            del columns["class"], columns["visibility"]
    return columns


def _get_named_columns(table: NumericTable) -> Columns:
    location = f"{table.path}:{table.header_line}"
    columns: Columns = {}
    unknown_names = []
    keys = [re.sub("[^a-z0-9]", "", name.lower()) for name in table.header]
    # "x" and "y" are matched last, since they denote the box only if no other column does.
    entries = zip(keys, table.header, table.values.T, strict=False)
    for key, name, values in sorted(entries, key=lambda entry: entry[0] in ("x", "y")):
        fields = [
            field for field, pattern in _HEADER_PATTERNS.items() if re.fullmatch(pattern, key)
        ]
        if fields and fields[0] not in columns:
            columns[fields[0]] = values
        elif fields and "world" not in fields:
            raise UserError(f"{location}: {name!r} is a second column for the {fields[0]}")
        elif not fields and key and (values != values[:1]).any():
            unknown_names.append(name)
    has_box = all(len(columns.keys() & set(names)) >= 2 for names in _AXIS_FIELDS)
    # An unknown column may be the id, score or class that the header otherwise lacks.
    is_ambiguous = unknown_names and not columns.keys() >= {"id", "score", "class"}
    if "frame" not in columns or not has_box or is_ambiguous:
        cause = f"has the unknown name {unknown_names[0]!r}" if unknown_names else "is incomplete"
        raise UserError(f"{location}: the header {cause}. Use {', '.join(STANDARD_COLUMNS)}.")
    return columns


def _get_boxes(columns: Columns) -> NDArray[np.float64]:
    """Return (N, 4) zero-based x1 y1 x2 y2 boxes from the one-based `columns`."""
    boxes = np.empty((len(columns["frame"]), 4))
    for axis, (*coordinate_names, size_name) in enumerate(_AXIS_FIELDS):
        # Each available coordinate, with the fraction of the box size at which it lies.
        points = [
            (fraction, columns[name])
            for fraction, name in zip((0.0, 0.5, 1.0), coordinate_names, strict=True)
            if name in columns
        ]
        (first_fraction, first), (last_fraction, last) = points[0], points[-1]
        size = columns.get(size_name)
        if size is None:
            size = (last - first) / (last_fraction - first_fraction)
        boxes[:, axis] = first - first_fraction * size - 1
        boxes[:, axis + 2] = boxes[:, axis] + size
    return boxes

"""The rows of YOLO label files: boxes, polygons, oriented boxes and poses.

Rows do not say what their columns mean, so that is inferred from many rows at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.tables import Table

BOX_FIELD_COUNT = 5  # class, centre x, centre y, width, height
MIN_POLYGON_FIELD_COUNT = 7  # class and three points
MAX_COORDINATE = 2  # as a fraction of the image's size; larger values are pixels
ROUNDING_TOLERANCE = 0.01  # as a fraction of the image's size
# With fewer rows than this, polygons can have the statistics of keypoints by chance.
MIN_POSE_ROW_COUNT = 5
_EXPECTED_FIELDS = "expected a class and then x, y, width and height, or a polygon's points"


class Rows(NamedTuple):
    """The N parsed rows of a table."""

    class_numbers: NDArray[np.int64]
    boxes: NDArray[np.float64]  # x1 y1 x2 y2, as fractions of the image's size
    scores: NDArray[np.float64]  # NaN for labels
    is_duplicate: NDArray[np.bool_]  # of an earlier row in its file


class RowParser:
    """Parses the tables of one directory, using the column layout inferred from the first.

    Args:
        keypoint_shape: `kpt_shape` of the data.yaml: keypoints per row, and values per keypoint.
        has_polygons: The data.yaml's `task` is segment or obb.
    """

    def __init__(self, keypoint_shape: Sequence[int] = (), has_polygons: bool = False) -> None:
        # The number of fields between a box and its score or track id. None means polygons.
        self._keypoint_field_count = int(np.prod(keypoint_shape)) if keypoint_shape else None
        self._is_shape_known = bool(keypoint_shape) or has_polygons
        self._has_scores: bool | None = None

    def parse_table(self, table: Table) -> Rows:
        """Return the table's rows, or raise a UserError that names the first ambiguous line."""
        table.require_rows(table.widths >= BOX_FIELD_COUNT, _EXPECTED_FIELDS)
        fields = table.parse_all_fields()
        values = fields[table.starts[:, None] + np.arange(1, BOX_FIELD_COUNT)]
        boxes = np.hstack([values[:, :2] - values[:, 2:] / 2, values[:, :2] + values[:, 2:] / 2])
        is_long = table.widths >= MIN_POLYGON_FIELD_COUNT
        if not self._is_shape_known and is_long.any():
            self._keypoint_field_count = _infer_keypoint_field_count(table, fields, boxes)
            self._is_shape_known = True
        shape_widths = np.full(len(table), BOX_FIELD_COUNT)
        if self._keypoint_field_count is None:
            shape_widths[is_long] = table.widths[is_long] - 1 + table.widths[is_long] % 2
            # Among boxes, a longer row with an unpaired value is damaged, and has no track id.
            table.require_rows(is_long.all() | ~is_long | (table.widths % 2 == 1), _EXPECTED_FIELDS)
            for row in np.flatnonzero(is_long):
                points = fields[table.starts[row] + 1 :][: shape_widths[row] - 1].reshape(-1, 2)
                boxes[row] = *points.min(0), *points.max(0)
        else:
            shape_widths[is_long] += self._keypoint_field_count
            table.require_rows(
                np.isin(table.widths - shape_widths, (0, 1, 2)),
                f"expected a class, a box and {self._keypoint_field_count} keypoint values",
            )
        table.require_rows(
            (np.abs(boxes) <= MAX_COORDINATE).all(1),
            "expected fractions of the image size, from 0 to 1",
        )
        has_extra = table.widths > shape_widths
        extras = np.full(len(table), np.nan)
        extras[has_extra] = fields[(table.starts + shape_widths)[has_extra]]
        class_numbers = table.parse_integers(0, "the class", range(2**31))
        keys = np.column_stack([table.file_indices, class_numbers, boxes, np.nan_to_num(extras)])
        return Rows(class_numbers, boxes, self._parse_scores(table, extras), _find_duplicates(keys))

    def _parse_scores(self, table: Table, extras: NDArray[np.float64]) -> NDArray[np.float64]:
        """Whole numbers after the shape are track ids. Fractions are scores."""
        is_absent = np.isnan(extras)
        is_track_id = (extras % 1 == 0) & (extras >= -1)
        if self._has_scores is None and not is_absent.all():
            # No tool writes the track id 1 as 1.0.
            last_fields = table.get_strings(
                -1
            )  # each precedes a row's start, so it ends the row before
            is_decimal = "." in last_fields[(is_absent.argmin() + 1) % len(table)]
            all_ones = (is_absent | (extras == 1)).all()
            self._has_scores = not (is_absent | is_track_id).all() or bool(all_ones and is_decimal)
        is_valid = (extras >= 0) & (extras <= 1) if self._has_scores else is_track_id
        table.require_rows(
            is_absent | is_valid,
            "the value after the coordinates must be a score from 0 to 1 in every row, or a whole "
            "track id in every row",
        )
        return extras if self._has_scores else np.full(len(table), np.nan)


def _infer_keypoint_field_count(
    table: Table, fields: NDArray[np.float64], boxes: NDArray[np.float64]
) -> int | None:
    """Return how many keypoint values follow the box in the long rows, or None for polygons."""
    is_long = table.widths >= MIN_POLYGON_FIELD_COUNT
    width, boxes = table.widths.max(), boxes[is_long]
    is_inside = (boxes >= -ROUNDING_TOLERANCE) & (boxes <= 1 + ROUNDING_TOLERANCE)
    if (table.widths[is_long] != width).any():
        return None
    rows = fields[table.starts[is_long, None] + np.arange(1, width)]
    tails = rows[:, BOX_FIELD_COUNT - 1 :]
    if (boxes[:, 2:] <= boxes[:, :2]).all(0).any():
        return None
    # Ultralytics' tracker writes a score and a track id. A triangle's last y is at most 1.
    is_tracked = tails.shape[1] == 2 and (tails[:, 1] % 1 == 0).all() and (tails[:, 0] % 1).any()
    if is_tracked and (is_inside.all() or (tails[:, 1] > 1).any()):
        return 0
    keypoint_field_count = tails.shape[1] // 3 * 3
    flags = tails[:, 2:keypoint_field_count:3]  # 0 is unlabelled, 1 occluded and 2 visible
    has_flags = flags.size and tails.shape[1] % 3 < 2 and np.isin(flags, (0, 1, 2)).all()
    if has_flags and (is_inside.all() or (flags == 2).any()):
        return keypoint_field_count
    points = tails[:, : tails.shape[1] // 2 * 2].reshape(len(rows), -1, 2)
    lower, upper = boxes[:, None, :2] - ROUNDING_TOLERANCE, boxes[:, None, 2:] + ROUNDING_TOLERANCE
    is_keypoint = ((points >= lower) & (points <= upper)).all(2) | (points == 0).all(2)
    is_parallelogram = points.shape[1] == 2 and np.allclose(
        rows[:, :2] + points[:, 0], rows[:, 2:4] + points[:, 1], atol=ROUNDING_TOLERANCE
    )
    is_plausible = is_inside.all() and is_keypoint.all()
    if len(rows) >= MIN_POSE_ROW_COUNT and is_plausible and not is_parallelogram:
        table.require_rows(
            ~is_long,
            "this could be a box with keypoints or a polygon. Set kpt_shape, or task: segment, in "
            "data.yaml",
        )
    return None


def _find_duplicates(keys: NDArray[Any]) -> NDArray[np.bool_]:
    order = np.lexsort(keys.T)
    is_duplicate = np.zeros(len(keys), bool)
    is_duplicate[order[1:]] = (keys[order[1:]] == keys[order[:-1]]).all(1)
    return is_duplicate

"""Frame timestamps, and the CSV files that store them beside a detections.txt.

The timestamps file has a row `frame,seconds,frame_rate` for each frame whose timestamp does not
follow from the row before, so a recording at a constant rate takes one row. The clock file of a
live run has wall-clock times in the same way, and at least one row a second.
"""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vda.data.numeric_table import NumericTable
from vda.data.rotation import RotatingWriter
from vda.data.rows import RowWriter
from vda.data.segments import DECOMPRESSION_ERRORS, has_rows_file, read_blocks_reversed
from vda.errors import convert_to_user_error

TIME_TOLERANCE = 1e-3  # seconds: Matroska rounds timestamps to this
COLUMNS = ["frame", "seconds", "frame_rate"]
CLOCK_COLUMNS = ["frame", "unix_time", "frame_rate", "utc"]
CLOCK_TOLERANCE = 0.1  # seconds: above the usual jitter of a frame's arrival
CLOCK_INTERVAL = 1.0  # seconds: the longest time between rows while frames arrive


class Timestamps(NamedTuple):
    """Segments of constant frame rate, sorted by first frame. All have shape (segment_count,)."""

    frames: NDArray[np.int64]
    seconds: NDArray[np.float64]
    rates: NDArray[np.float64]

    def get_seconds(self, frames: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the timestamp of each of `frames`, which may lie outside the segments."""
        indices = (np.searchsorted(self.frames, frames, "right") - 1).clip(0)
        seconds = self.seconds[indices] + (frames - self.frames[indices]) / self.rates[indices]
        return np.minimum(seconds, np.append(self.seconds[1:], np.inf)[indices])


def get_timestamps_path(rows_path: Path) -> Path:
    """Return the path of the timestamps of the MOTChallenge rows in `rows_path`."""
    return rows_path.with_suffix(".timestamps.csv")


def get_clock_path(rows_path: Path) -> Path:
    """Return the path of the wall-clock times of the MOTChallenge rows in `rows_path`."""
    return rows_path.with_suffix(".clock.csv")


def read_timestamps(path: Path) -> Timestamps | None:
    """Return what a `TimestampWriter` wrote to `path`, or None if it is absent or has no rows."""
    if not has_rows_file(path) or not len(table := NumericTable(path)):
        return None
    table.require(table.widths == len(COLUMNS), f"expected {', '.join(COLUMNS)}")
    frames, seconds, rates = table.values.T
    table.require(rates > 0, "the frame rate must be above 0")
    is_ordered = (np.diff(frames, prepend=0) > 0) & (np.diff(seconds, prepend=-np.inf) >= 0)
    table.require(is_ordered, "frames and seconds must rise")
    return Timestamps(frames.astype(np.int64), seconds, rates)


class _PiecewiseWriter:
    """Writes rows of `columns` that start with a frame and its time, and then its frame rate."""

    def __init__(self, path: Path, columns: list[str], append: bool, is_live: bool) -> None:
        header = ",".join(columns) + "\n"
        self._last_row = _read_last_row(path) if append else None
        if is_live:
            self._writer: RowWriter = RotatingWriter(path, append, header, is_hourly=False)
        else:
            self._writer = RowWriter(path, append, header)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def extrapolate(self, frame: int) -> float | None:
        """Return the time of `frame` that follows from the last row, or None if there is none."""
        if self._last_row is None:
            return None
        first_frame, first_time, rate = self._last_row
        return first_time + (frame - first_frame) / rate


class TimestampWriter(_PiecewiseWriter):
    """Writes the timestamps file for `rows_path` incrementally, or continues it if `append`."""

    def __init__(self, rows_path: Path, append: bool = False, is_live: bool = False) -> None:
        super().__init__(get_timestamps_path(rows_path), COLUMNS, append, is_live)

    def write_timestamp(self, frame: int, seconds: float, frame_rate: float) -> None:
        """Record that `frame` is at `seconds`, in a source whose typical rate is `frame_rate`."""
        if self._last_row and (expected_seconds := self.extrapolate(frame)) is not None:
            first_frame, first_seconds, _ = self._last_row
            # A resumed run may repeat a frame.
            if abs(expected_seconds - seconds) <= TIME_TOLERANCE or frame <= first_frame:
                return
            seconds = max(seconds, first_seconds)
        self._last_row = frame, seconds, frame_rate
        self._writer.write_text(f"{frame},{seconds:.6f},{frame_rate}\n")


class ClockWriter(_PiecewiseWriter):
    """Writes the wall-clock times for the live `rows_path`, or continues them if `append`."""

    def __init__(self, rows_path: Path, append: bool = False) -> None:
        super().__init__(get_clock_path(rows_path), CLOCK_COLUMNS, append, is_live=True)

    def write_time(self, frame: int, unix_time: float, frame_rate: float) -> None:
        """Record that `frame` arrived at `unix_time`, from a source with `frame_rate`."""
        if self._last_row and (expected_time := self.extrapolate(frame)) is not None:
            is_recent = unix_time < self._last_row[1] + CLOCK_INTERVAL
            if is_recent and abs(expected_time - unix_time) <= CLOCK_TOLERANCE:
                return
        self._last_row = frame, unix_time, frame_rate
        utc = datetime.fromtimestamp(round(unix_time, 3), UTC).isoformat(timespec="milliseconds")
        row = f"{frame},{unix_time:.3f},{frame_rate:.6g},{utc.removesuffix('+00:00')}Z\n"
        self._writer.write_text(row)


def _read_last_row(path: Path) -> tuple[int, float, float] | None:
    """Return the frame, time and frame rate in the last row of `path`, if it has one."""
    with (
        convert_to_user_error(path, "cannot resume from it", ValueError, *DECOMPRESSION_ERRORS),
        closing(read_blocks_reversed(path)) as blocks,
    ):
        for lines in blocks:
            if not lines[-1].startswith(b"frame"):
                frame, time, rate = map(float, lines[-1].split(b",")[:3])
                if not rate > 0:
                    raise ValueError("the frame rate must be above 0")
                return int(frame), time, rate
    return None

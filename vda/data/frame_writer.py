"""Writing each frame's detections, tracks and timestamps, for a recording or a live camera."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vda.data.rotation import RotatingWriter
from vda.data.rows import RowWriter, format_compact_rows
from vda.data.segments import DECOMPRESSION_ERRORS, list_segment_files, read_blocks_reversed
from vda.data.timestamps import (
    ClockWriter,
    TimestampWriter,
    get_clock_path,
    get_timestamps_path,
)
from vda.errors import UserError, convert_to_user_error
from vda.outputs import remove_outputs

DEFAULT_LIVE_MIN_SCORE = 0.25  # for a model that recommends no threshold


class FrameWriter:
    """A context manager that writes MOTChallenge rows and their timestamps, frame by frame.

    Args:
        detections_path: The detections.txt. Timestamps are written beside it.
        tracks_path: The tracks.txt, or None to write none.
        is_live: Also write wall-clock times, round the rows, and rotate the files.
        append: Continue existing files instead of replacing them.
    """

    def __init__(
        self, detections_path: Path, tracks_path: Path | None, is_live: bool, append: bool
    ) -> None:
        paths = [detections_path, *filter(None, [tracks_path])]
        if not append:  # an earlier run's segments would be read as the start of the new rows
            files = [file for path in paths for file in list_row_files(path)]
            remove_outputs([file for file in files if file not in paths])
        writer_type = RotatingWriter if is_live else RowWriter
        with ExitStack() as stack:
            self._timestamps = stack.enter_context(
                TimestampWriter(detections_path, append, is_live)
            )
            self._clock = None
            if is_live:
                self._clock = stack.enter_context(ClockWriter(detections_path, append))
            self._detections = stack.enter_context(writer_type(detections_path, append))
            self._tracks = tracks_path and stack.enter_context(writer_type(tracks_path, append))
            self._stack = stack.pop_all()
        self._seconds_offset: float | None = None if is_live else 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write_frame(
        self,
        number: int,
        seconds: float,
        frame_rate: float,
        unix_time: float | None,
        boxes: NDArray[Any],
        labels: NDArray[Any],
        scores: NDArray[Any],
        ids: NDArray[Any] | None = None,
        min_score: float = 0.0,
    ) -> int:
        """Write one frame. Call it for every processed frame, also one without boxes.

        Args:
            number: The frame number, from 1.
            seconds: The frame's timestamp in its source.
            frame_rate: The source's typical frames per second.
            unix_time: When a live frame arrived, or None for now. A recording ignores it.
            boxes: (N, 4) zero-based x1 y1 x2 y2.
            labels: (N,) zero-based class indices.
            scores: (N,) confidence scores.
            ids: (N,) track ids, which are -1 for boxes without a track.
            min_score: The lowest score in detections.txt. It does not apply to tracks.txt.

        Returns:
            The number of rows added to detections.txt.
        """
        if self._clock:
            unix_time = time.time() if unix_time is None else unix_time
            if self._seconds_offset is None:
                # A resumed source's timestamps restart, so they are shifted past the downtime.
                expected_seconds = self._timestamps.extrapolate(number)
                delay = unix_time - (self._clock.extrapolate(number) or unix_time)
                self._seconds_offset = (
                    0.0 if expected_seconds is None else expected_seconds + max(0, delay) - seconds
                )
            seconds += self._seconds_offset
            self._clock.write_time(number, unix_time, frame_rate)
        self._timestamps.write_timestamp(number, seconds, frame_rate)

        mask = select_scores(scores, min_score)
        columns = number, boxes[mask], scores[mask], labels[mask]
        if self._clock:
            self._detections.write_text(format_compact_rows(*columns, min_score=min_score))
        else:
            self._detections.write(*columns)
        if self._tracks and ids is not None:
            rows = ids >= 0
            self._tracks.write(number, boxes[rows], scores[rows], labels[rows], ids[rows])
        return int(np.count_nonzero(mask))


def select_scores(scores: NDArray[Any], min_score: float) -> NDArray[np.bool_]:
    """Return a mask of the `scores` from `min_score` up. 0 also selects negative scores."""
    return scores >= (min_score or -math.inf)


def resolve_min_score(
    min_score: float | None, score_threshold: float | None, is_live: bool
) -> float:
    """Return the lowest score to write.

    Args:
        min_score: The user's value, which takes precedence.
        score_threshold: The model's recommended threshold, which is the default for a live source.
        is_live: Whether the source is live. Otherwise the default is 0, as AP needs low scores.
    """
    if min_score is not None:
        if not 0 <= min_score <= 1:
            raise UserError(f"--min-score must be from 0 to 1, not {min_score:g}")
        return min_score
    if not is_live:
        return 0.0
    return DEFAULT_LIVE_MIN_SCORE if score_threshold is None else score_threshold


def list_row_files(rows_path: Path) -> list[Path]:
    """Return the existing files of `rows_path`: itself, its timestamps, and their segments."""
    paths = rows_path, get_timestamps_path(rows_path), get_clock_path(rows_path)
    return [file for path in paths for file in (*list_segment_files(path), path) if file.exists()]


def read_last_written(
    detections_path: Path, tracks_path: Path | None, after_frame: int
) -> tuple[set[int], int]:
    """Return what a killed run wrote after it last saved its state, at `after_frame`.

    Only the ends of the files are read.

    Returns:
        The numbers above `after_frame` of the frames that have rows, or for a live run a recorded
        time. And the highest track id, or 0, in the rows from shortly before `after_frame` on;
        the saved tracker knows all earlier ids.
    """
    paths = [detections_path]
    if (clock_path := get_clock_path(detections_path)).exists():
        paths += [clock_path, get_timestamps_path(detections_path)]
    frames = {frame for path in paths for frame, _ in _read_last_rows(path, after_frame)}
    max_id = 0
    if tracks_path:
        with convert_to_user_error(tracks_path, "cannot resume from it", ValueError):
            for frame, track_id in _read_last_rows(tracks_path, after_frame):
                frames.add(frame)
                max_id = max(max_id, int(track_id))
    return {frame for frame in frames if frame > after_frame}, max_id


def _read_last_rows(path: Path, after_frame: int) -> Iterator[tuple[int, bytes]]:
    """Yield the frame and second field of the rows in the blocks back to `after_frame`."""
    errors = ValueError, IndexError, *DECOMPRESSION_ERRORS
    with (
        convert_to_user_error(path, "cannot resume from it", *errors),
        closing(read_blocks_reversed(path)) as blocks,
    ):
        for lines in blocks:
            rows = [line.split(b",", 2) for line in lines if not line.startswith(b"frame")]
            yield from ((int(row[0]), row[1]) for row in rows)
            if rows and int(rows[0][0]) <= after_frame:
                return

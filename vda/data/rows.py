"""Writing detections or tracks as MOTChallenge rows, frame by frame."""

import math
import os
from pathlib import Path
from typing import Self

import numpy as np

from vda.data.segments import find_line_start
from vda.errors import convert_to_user_error
from vda.outputs import register_writes

MAX_COMPACT_SCORE = 0.99  # a file whose scores are all 1 would be read as one without scores


class RowWriter:
    """Writes rows to `path`, after its existing content if `append`.

    The rows of a frame are written in one system call, so the file has only complete frames after
    the process is killed or the disk fills up. A new file starts with `header`.
    """

    def __init__(self, path: Path, append: bool = False, header: str = "") -> None:
        self.path, self._header = path, header
        register_writes([path])
        self._open_file(append)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def write(
        self,
        frame: int | np.ndarray,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        tracks: np.ndarray | None = None,
    ) -> None:
        """Append one row per box. The arguments are those of `format_rows`."""
        self.write_text(format_rows(frame, boxes, scores, labels, tracks))

    def write_text(self, rows: str) -> None:
        """Append all of `rows`, or none if writing fails."""
        if rows:
            self._write_bytes(rows.encode())

    def _open_file(self, append: bool) -> None:
        with convert_to_user_error(self.path, "cannot write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab+" if append else "wb+", buffering=0)
            size = self._file.seek(0, os.SEEK_END)
            # A power failure, or SIGKILL during a long write, can leave part of a row.
            if (complete_size := find_line_start(self._file, size)) < size:
                self._file.truncate(complete_size)
            if not self._file.seek(complete_size):
                self._write_bytes(self._header.encode())

    def _write_bytes(self, content: bytes) -> None:
        with convert_to_user_error(self.path, "cannot write"):
            initial_size = self._file.tell()
            try:
                while content:
                    content = content[self._file.write(content) :]
            except OSError:
                self._file.seek(self._file.truncate(initial_size))
                raise


def format_rows(
    frame: int | np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tracks: np.ndarray | None = None,
) -> str:
    """Return one row per box. Coordinates and labels become one-based.

    Args:
        frame: The frame number of all boxes, or (N,) frame numbers.
        boxes: (N, 4) zero-based x1 y1 x2 y2.
        scores: (N,) confidence scores.
        labels: (N,) zero-based class indices.
        tracks: (N,) track ids, or None to write -1 for detections.
    """
    frames = np.broadcast_to(frame, len(boxes)).tolist()
    track_ids = [-1] * len(boxes) if tracks is None else tracks.tolist()
    columns = frames, track_ids, boxes.tolist(), scores.tolist(), labels.tolist()
    return "".join(
        f"{number},{track},{x1 + 1:.2f},{y1 + 1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},{score:.6f},"
        f"{label + 1},-1,-1\n"
        for number, track, (x1, y1, x2, y2), score, label in zip(*columns, strict=True)
    )


def format_compact_rows(
    frame: int | np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tracks: np.ndarray | None = None,
    min_score: float = 0.0,
) -> str:
    """Return `format_rows` of one frame in whole pixels, with two significant digits of score.

    No score is rounded to below `min_score`, and no side to 0.
    """
    scale = 10.0 ** (1 - math.floor(math.log10(min_score))) if min_score > 0 else 1
    floor = math.ceil(round(min_score * scale, 6)) / scale
    track_ids = [-1] * len(boxes) if tracks is None else tracks.tolist()
    corners = np.rint(boxes).astype(np.int64).tolist()
    return "".join(
        f"{frame},{track},{x1 + 1},{y1 + 1},{x2 - x1 or 1},{y2 - y1 or 1},"
        f"{max(min(score, MAX_COMPACT_SCORE), floor):.2g},{label + 1},-1,-1\n"
        for track, (x1, y1, x2, y2), score, label in zip(
            track_ids, corners, scores.tolist(), labels.tolist(), strict=True
        )
    )

"""A writer of rows that moves its file into a compressed segment when it is large or old."""

import bz2
import logging
import shutil
import threading
import time
from pathlib import Path

import numpy as np

from vda.data.rows import RowWriter, format_compact_rows
from vda.data.segments import get_compressed_path, get_segment_path, list_segments
from vda.errors import UserError, convert_to_user_error
from vda.files import write_atomically
from vda.outputs import register_writes, remove_outputs

log = logging.getLogger(__name__)

MAX_SEGMENT_BYTES = 32 * 2**20  # before compression
ROTATION_PERIOD_SECONDS = 3600
RETRY_SECONDS = 60  # after a failed rotation
POLL_SECONDS = 0.1
THREAD_NAME = "vda-rotation"

# All cameras rotate on the hour, but their compression occupies only one core.
_compression_lock = threading.Lock()


class RotatingWriter(RowWriter):
    """A `RowWriter` whose file is rotated by a background thread. See `vda.data.segments`.

    Args:
        path: The active file.
        append: Whether to continue it.
        header: The first line of every file, with its line break, or "".
        is_hourly: Rotate at each full hour, and not only at MAX_SEGMENT_BYTES.
    """

    def __init__(self, path: Path, append: bool, header: str = "", is_hourly: bool = True) -> None:
        super().__init__(path, append, header)
        self._is_hourly = is_hourly
        self._file_lock, self._closing = threading.Lock(), threading.Event()
        self._last_write_time = path.stat().st_mtime if append else time.time()
        self._retry_time = 0.0  # on the monotonic clock
        self._start_maintenance("")

    def close(self) -> None:
        self._closing.set()
        try:
            self._thread.join()
        finally:
            with self._file_lock:
                super().close()

    def write(
        self,
        frame: int | np.ndarray,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        tracks: np.ndarray | None = None,
    ) -> None:
        """Append one row per box of one frame, rounded as by `format_compact_rows`."""
        self.write_text(format_compact_rows(frame, boxes, scores, labels, tracks))

    def write_text(self, rows: str) -> None:
        now = time.time()
        with self._file_lock:
            if self._file.closed:  # a rotation could not create the next file
                self._open_file(append=True)
            super().write_text(rows)
            size = self._file.tell()
        period = ROTATION_PERIOD_SECONDS
        is_old = self._is_hourly and now // period != self._last_write_time // period
        if size <= len(self._header) or not (is_old or size >= MAX_SEGMENT_BYTES):
            self._last_write_time = now
        elif not self._thread.is_alive() and time.monotonic() >= self._retry_time:
            hour = time.strftime("%Y-%m-%dT%HZ", time.gmtime(self._last_write_time))
            self._last_write_time = now
            self._start_maintenance(hour)

    def _start_maintenance(self, hour: str) -> None:
        self._thread = threading.Thread(
            target=self._maintain_segments, args=[hour], name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    def _maintain_segments(self, hour: str) -> None:
        """Rotate the file if its `hour` is given, and compress every uncompressed segment."""
        try:
            with convert_to_user_error(self.path, "cannot rotate"):
                if hour:
                    self._rotate_file(hour)
                for segment in filter(Path.exists, list_segments(self.path).values()):
                    self._compress_when_idle(segment)
        except UserError as error:  # the rows are intact, and the next rotation tries again
            self._retry_time = time.monotonic() + RETRY_SECONDS
            log.warning("%s", error)

    def _rotate_file(self, hour: str) -> None:
        segment = get_segment_path(self.path, max(list_segments(self.path), default=0) + 1, hour)
        register_writes([segment])  # it waits for the disk, so it is outside the lock
        segment.parent.mkdir(exist_ok=True)
        with self._file_lock:
            self._file.close()  # Windows cannot rename an open file
            try:
                self.path.rename(segment)
            finally:
                self._open_file(append=True)

    def _compress_when_idle(self, segment: Path) -> None:
        """Compress `segment`, unless the writer is closed while another one is compressing."""
        while not _compression_lock.acquire(timeout=POLL_SECONDS):
            if self._closing.is_set():
                return
        try:
            with (
                write_atomically(get_compressed_path(segment)) as partial_path,
                segment.open("rb") as source,
                bz2.open(partial_path, "wb") as destination,
            ):
                shutil.copyfileobj(source, destination, 2**20)
            remove_outputs([segment])
        finally:
            _compression_lock.release()

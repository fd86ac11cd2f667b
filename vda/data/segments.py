"""Reading a file of rows together with the segments that were rotated out of it.

The earlier rows of `DIR/detections.txt` are in `DIR/segments/detections.NUMBER.HOUR.txt`, which is
later replaced by a compressed copy. Each is complete whenever it exists, and a killed run may leave
both. The active file is absent for an instant during a rotation.
"""

import bz2
import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

SEGMENTS_DIRECTORY_NAME = "segments"
COMPRESSED_SUFFIX = ".bz2"  # 30% smaller than gzip on rows, and almost as fast
DECOMPRESSION_ERRORS = (EOFError,)  # in addition to OSError
BLOCK_BYTES = 2**18

# Group 1 is the uncompressed name.
_SEGMENT_PATTERN = re.compile(
    rf"((?P<stem>.+)\.(?P<number>\d+)\.[\d-]+T\d\dZ(?P<suffix>\.\w+))(?:\{COMPRESSED_SUFFIX})?"
)


def get_segment_path(path: Path, number: int, hour: str) -> Path:
    """Return the uncompressed segment `number` of `path`, whose last row is from `hour`."""
    return path.parent / SEGMENTS_DIRECTORY_NAME / f"{path.stem}.{number:06}.{hour}{path.suffix}"


def get_compressed_path(segment: Path) -> Path:
    """Return the path of the compressed copy of `segment`."""
    return segment.with_name(segment.name + COMPRESSED_SUFFIX)


def get_active_path(file: Path) -> Path:
    """Return the path from which `file` was rotated, or `file` itself if it is not a segment."""
    match = _SEGMENT_PATTERN.fullmatch(file.name)
    if match and file.parent.name == SEGMENTS_DIRECTORY_NAME:
        return file.parents[1] / (match["stem"] + match["suffix"])
    return file


def list_segments(path: Path) -> dict[int, Path]:
    """Return the uncompressed path of each segment of `path` by number, oldest first."""
    directory = path.parent / SEGMENTS_DIRECTORY_NAME
    with suppress(FileNotFoundError, NotADirectoryError):
        entries = filter(None, map(_SEGMENT_PATTERN.fullmatch, os.listdir(directory)))  # noqa: PTH208
        matches = (match for match in entries if match["stem"] + match["suffix"] == path.name)
        return dict(sorted((int(match["number"]), directory / match[1]) for match in matches))
    return {}


def list_segment_files(path: Path) -> list[Path]:
    """Return the existing files of the segments of `path`, compressed or not."""
    segments = list_segments(path).values()
    files = (file for segment in segments for file in (segment, get_compressed_path(segment)))
    return list(filter(Path.exists, files))


def has_rows_file(path: Path) -> bool:
    """Return whether `path` is a file or has segments."""
    return path.is_file() or bool(list_segments(path))


def open_parts(path: Path, reverse: bool = False) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield each segment of `path` and then `path`, with a stream of its uncompressed bytes.

    A writer may rotate and compress the files meanwhile. Each stream is closed when the next is
    requested.

    Args:
        path: The active file.
        reverse: Start with `path`, and end with the oldest segment.

    Raises:
        FileNotFoundError: If there is neither `path` nor a segment.
    """
    while True:
        segments = list_segments(path)
        try:
            active_stream = _open_file(path)
        except FileNotFoundError:
            if not list_segments(path):
                raise
            active_stream = io.BytesIO()
        with active_stream:
            if list_segments(path) != segments:
                continue  # the open file may have become a segment
            if reverse:
                yield path, active_stream
            for file in [*segments.values()][:: -1 if reverse else 1]:
                try:
                    stream = _open_file(file)
                except FileNotFoundError:
                    stream = _open_file(file := get_compressed_path(file))
                with stream:
                    yield file, stream
            if not reverse:
                yield path, active_stream
            return


def read_blocks_reversed(path: Path) -> Generator[list[bytes], None, None]:
    """Yield the complete lines of `path` and its segments in blocks, the last block first."""
    with suppress(FileNotFoundError):
        for file, stream in open_parts(path, reverse=True):
            if file.suffix == COMPRESSED_SUFFIX:
                stream = io.BytesIO(stream.read())  # a backward seek would decompress it again
            stop = find_line_start(stream, stream.seek(0, os.SEEK_END))
            while stop:
                start = stream.seek(find_line_start(stream, max(0, stop - BLOCK_BYTES)))
                yield stream.read(stop - start).splitlines()
                stop = start


def find_line_start(stream: BinaryIO, offset: int) -> int:
    """Return the offset after the last line break before `offset` in `stream`, or 0."""
    while offset:
        start = stream.seek(max(0, offset - io.DEFAULT_BUFFER_SIZE))
        if (index := stream.read(offset - start).rfind(b"\n")) >= 0:
            return start + index + 1
        offset = start
    return 0


def _open_file(file: Path) -> BinaryIO:
    return cast(BinaryIO, bz2.open(file) if file.suffix == COMPRESSED_SUFFIX else file.open("rb"))

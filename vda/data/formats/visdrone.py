"""VisDrone DET, VID and MOT: comma-separated rows. Pixels count from 0, and frames from 1.

A DET row is left, top, width, height, score, category, truncation, occlusion. A VID or MOT row
has the frame and the track before those.
"""

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import ANY_CLASS, DatasetBuilder
from vda.data.documents import read_lines
from vda.data.formats.base import (
    MAX_FRAMES,
    Format,
    Part,
    add_frames,
    find_text_file,
    pair_images_with_labels,
)
from vda.data.formats.discovery import (
    MAX_ENTRIES,
    MAX_HEADERS,
    has_other_labels,
    list_directory,
    read_header,
)
from vda.data.images import IMAGE_SUFFIXES, find_files, index_files_by_stem, read_size_or_unknown
from vda.data.selection import Selection
from vda.data.splits import find_split_word
from vda.data.tables import Table

# Categories 1 to 10. The benchmark scores nothing in 0 (ignored regions) or 11 (others).
CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van", "truck"),
    *("tricycle", "awning-tricycle", "bus", "motor"),
)
TASKS = "DET", "VID", "MOT"
IMAGE_COLUMN_COUNT = 8
VIDEO_COLUMN_COUNT = 10
FRAME_NAME = "{:07}.jpg"
SAMPLE_ROW_COUNT = 32  # that decide whether a file is in this format
FILES_PER_TABLE = 128  # bounds the memory of the rows' strings

_SEQUENCE_NAME = re.compile(r"uav\d{7}_\d{5}_v")


def _parse_header_rows(file: Path) -> list[list[float]]:
    """Return the numbers in the first rows of `file`, and one NaN for a row with text.

    Any separator is accepted here, so that the reader can name a wrong one.
    """
    lines = read_header(file).split("\n")
    rows = []
    for line in islice(filter(None, lines), SAMPLE_ROW_COUNT):
        try:
            rows.append([float(field) for field in re.findall(r'[^\s,;"]+', line)])
        except ValueError:
            rows.append([math.nan])
    return list(filter(None, rows))


def _is_object_row(values: list[float]) -> bool:
    """Return whether `values` are a DET row. MOTChallenge has a box's size in columns 4 and 5."""
    if not IMAGE_COLUMN_COUNT - 1 <= len(values) <= IMAGE_COLUMN_COUNT or min(values[2:4]) < 1:
        return False
    score, category, *levels = values[4:]
    is_category = category in range(len(CLASSES) + 2)
    return 0 <= score <= 1 and is_category and all(level in (-1, 0, 1, 2) for level in levels)


def _count_columns(file: Path) -> int | None:
    """Return the column count of a VisDrone `file`, 0 for another file, or None if it is empty."""
    if not (rows := _parse_header_rows(file)):
        return None
    # A majority decides, so that a damaged row is named by this reader and not misread by another.
    if 2 * sum(map(_is_object_row, rows)) >= len(rows):
        return IMAGE_COLUMN_COUNT
    video_rows = [row for row in rows if len(row) == VIDEO_COLUMN_COUNT and _is_object_row(row[2:])]
    if 2 * len(video_rows) < len(rows):
        return 0
    # A result row is also a row of vda's detections.txt, so only a name or layout tells them apart.
    sequence = file.parent.parent / "sequences" / file.stem
    if _SEQUENCE_NAME.fullmatch(file.stem) or sequence.is_dir():
        return VIDEO_COLUMN_COUNT
    # MOT15 has ten columns too, and fills the last three with one placeholder or with metres.
    is_ground_truth = all(
        row[1] >= 0 and row[6] in (0, 1) and min(row[8:]) >= 0 for row in video_rows
    )
    has_categories = any(len(set(row[7:])) > 1 for row in video_rows)
    return (
        VIDEO_COLUMN_COUNT
        if is_ground_truth and has_categories and file.stem.lower() != "gt"
        else 0
    )


def _detect_column_count(path: Path) -> int:
    """Return the column count of a file or of a directory's files, or 0 if it is not VisDrone's."""
    if path.is_file():
        return (_count_columns(path) or 0) if path.suffix.lower() == ".txt" else 0
    names, _ = list_directory(path, {".txt"}, MAX_ENTRIES)
    counts = (_count_columns(path / name) for name in names)
    return max(islice((count for count in counts if count is not None), MAX_HEADERS), default=0)


def _get_label_directory(root: Path) -> Path:
    return root / ("Annotations" if (root / "Annotations").is_dir() else "annotations")


def _find_split_roots(path: Path) -> Iterator[Path]:
    """Yield the directories, up to two levels below `path`, that are named as VisDrone's splits."""
    _, names = list_directory(path, set(), MAX_ENTRIES)
    for name in names:
        if "visdrone" in name.lower() or _get_split_name(name):
            child = path / name
            if any((child / kind).is_dir() for kind in ("annotations", "images", "sequences")):
                yield child
            elif (child / name).is_dir():  # as an archive unpacks into a directory of its name
                yield child / name


def _get_split_name(name: str) -> str | None:
    match = re.search("test[-_](dev|challenge)", name.lower())
    return f"test-{match[1]}" if match else find_split_word(name)


def _find_parts(path: Path) -> list[Part]:
    if column_count := _detect_column_count(path):  # a label file, or a directory of them
        if path.is_file():
            return _create_parts(path.parent.parent, path, column_count, {})
        is_sidecar = column_count == VIDEO_COLUMN_COUNT and find_files(path, IMAGE_SUFFIXES)
        if not is_sidecar and not has_other_labels(path):
            return _create_parts(path.parent, path, column_count, {})
    if not path.is_dir():
        return []
    root = path.parent if path.name in ("images", "sequences") else path
    root = path.parents[1] if path.parent.name == "sequences" else root
    if column_count := _detect_column_count(labels := _get_label_directory(root)):
        parts = _create_parts(root, labels, column_count, {})
        # Ultralytics adds YOLO labels without class names to each of the original directories.
        is_original = "visdrone" in root.name.lower() and not (root / "data.yaml").exists()
        if not is_original and has_other_labels(root):
            return []
        return [part for part in parts if part.images.is_relative_to(path)]
    counts = {
        root: _detect_column_count(_get_label_directory(root)) for root in _find_split_roots(path)
    }
    if not any(counts.values()) or has_other_labels(path):
        return []
    parts = []
    for root, column_count in counts.items():
        has_sequences = (root / "sequences").is_dir()
        column_count = column_count or (VIDEO_COLUMN_COUNT if has_sequences else IMAGE_COLUMN_COUNT)
        task = "DET" if column_count == IMAGE_COLUMN_COUNT else "VID"
        tags = {
            "task": "MOT" if "-MOT" in root.name.upper() else task,
            "split": _get_split_name(root.name) or root.name,
        }
        parts += _create_parts(root, _get_label_directory(root), column_count, tags)
    return parts


def _create_parts(root: Path, labels: Path, column_count: int, tags: dict[str, str]) -> list[Part]:
    """Return one part for DET's `labels`, a file or a directory, or else one for each sequence."""
    directory = labels.parent if labels.is_file() else labels
    if column_count == IMAGE_COLUMN_COUNT:
        has_images = find_files(directory, IMAGE_SUFFIXES)
        return [Part(directory if has_images else root / "images", labels, tags)]
    names = {labels.stem}
    if not labels.is_file():
        files, _ = list_directory(labels, {".txt"}, None)
        _, sequences = list_directory(root / "sequences", set(), None)
        names = {*(Path(file).stem for file in files), *sequences}
    return [
        Part(root / "sequences" / name, find_text_file(directory, name), {**tags, "sequence": name})
        for name in sorted(names)
    ]


def _read_table(files: list[str], column_count: int) -> Table:
    table = Table(files, [read_lines(file) for file in files], ",")
    table.require_widths([column_count], f"VisDrone's {column_count} comma-separated fields")
    return table


def _add_rows(builder: DatasetBuilder, table: Table, images: NDArray[np.int64], start: int) -> None:
    """Add the rows of `table`, whose box starts at column `start`, to their `images`."""
    values = table.parse_floats(*range(start, start + IMAGE_COLUMN_COUNT))
    categories = table.parse_integers(start + 5, "the category", range(len(CLASSES) + 2))
    labels = np.array([ANY_CLASS, *builder.register_classes(CLASSES), ANY_CLASS])[categories]
    boxes = np.hstack([values[:, :2], values[:, :2] + values[:, 2:4]])
    scores, is_result = values[:, 4], values[:, 6] == -1
    if is_result.any():
        table.require_rows(is_result, "expected a truncation of -1, as in the other results")
        rows = np.flatnonzero(labels != ANY_CLASS)
        others = [table.get_location(row) for row in np.flatnonzero(labels == ANY_CLASS)]
        builder.report("left out {} results of category 0 or 11, which are not scored", others)
        builder.add_boxes(
            images[rows],
            labels[rows],
            boxes[rows],
            scores=scores[rows],
            where=lambda row: table.get_location(rows[row]),
        )
    else:
        table.require_rows(
            np.isin(scores, (0, 1)), "expected a score of 0 or 1, or a truncation of -1"
        )
        builder.add_boxes(images, labels, boxes, scores == 0, where=table.get_location)


def _find_label_files(part: Part) -> dict[str, str]:
    if part.labels.is_file():
        return {part.labels.stem: part.labels.as_posix()}
    return index_files_by_stem(part.labels, {".txt"})


def _find_images(part: Part) -> dict[str, str]:
    images = index_files_by_stem(part.images, IMAGE_SUFFIXES)
    if part.labels.is_file() and "sequence" not in part.tags:
        return {stem: file for stem, file in images.items() if stem == part.labels.stem}
    return images


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    if "sequence" in part.tags:
        table = _read_table([part.labels.as_posix()], VIDEO_COLUMN_COUNT)
        frames = table.parse_integers(0, "the frame", range(1, MAX_FRAMES))
        images = add_frames(builder, part.images, FRAME_NAME, frames, range(1, 1))
        _add_rows(builder, table, images, VIDEO_COLUMN_COUNT - IMAGE_COLUMN_COUNT)
        return
    missing_name = f"{part.images.as_posix()}/{{}}.jpg"
    pairs = pair_images_with_labels(
        builder, _find_images(part), _find_label_files(part), missing_name
    )
    for start in range(0, len(pairs), FILES_PER_TABLE):
        batch = pairs[start : start + FILES_PER_TABLE]
        images = np.array(
            [builder.add_image(image, read_size_or_unknown(image)) for image, _ in batch]
        )
        table = _read_table([file for _, file in batch], IMAGE_COLUMN_COUNT)
        _add_rows(builder, table, images[table.file_indices], 0)


def _list_images(part: Part, selection: Selection) -> list[str]:
    return list(_find_images(part).values())


FORMAT = Format("VisDrone", _find_parts, _read_part, _list_images, {"task": TASKS})

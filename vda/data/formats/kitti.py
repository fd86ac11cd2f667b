"""KITTI object and tracking labels. A tracking row is a frame, a track id and an object row."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import NO_LEVEL, DatasetBuilder
from vda.data.formats.base import (
    MAX_FRAMES,
    Format,
    Part,
    add_frames,
    filter_parts_by_path,
    find_dataset_root,
    find_text_file,
    glob_visible,
    pair_images_with_labels,
)
from vda.data.images import IMAGE_SUFFIXES, index_files_by_stem, read_size_or_unknown
from vda.data.selection import Selection
from vda.data.splits import find_split_directories
from vda.data.tables import Table, read_table, read_tables
from vda.errors import UserError

# The benchmark's limits for the easy, moderate and hard levels.
MAX_OCCLUSION = 0, 1, 2
MAX_TRUNCATION = 0.15, 0.3, 0.5

# Columns of an object row, whose column 0 is the class.
_TRUNCATION_COLUMN = 1
_OCCLUSION_COLUMN = 2
_BOX_COLUMNS = 4, 5, 6, 7
_LOCATION_COLUMNS = 11, 12, 13  # in 3D
_SCORE_COLUMN = 15  # optional


def compute_difficulty_levels(
    occlusion: NDArray[np.float64], truncation: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Compute the easiest level that allows each object's (N,) `occlusion` and `truncation`.

    Returns:
        (N,) levels: 0 for easy, 1 for moderate, 2 for hard, and 3 if no level allows the object.
    """
    exceeds_limit = (occlusion[:, None] > MAX_OCCLUSION) | (truncation[:, None] > MAX_TRUNCATION)
    return exceeds_limit.sum(1)


def read_object_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    """Add to `builder` a `part` that has one label file per image, as KITTI object does."""
    label_files = index_files_by_stem(part.labels, {".txt"})
    if not label_files:
        raise UserError(f"{part.labels}: contains no .txt files")
    image_files = index_files_by_stem(part.images, IMAGE_SUFFIXES)
    pairs = pair_images_with_labels(builder, image_files, label_files, f"{part.images}/{{}}.png")
    image_indices = [builder.add_image(file, read_size_or_unknown(file)) for file, _ in pairs]
    for table, row_images in read_tables([file for _, file in pairs], image_indices):
        table.require_widths((15, 16), "KITTI's 15 fields, or 16 with a score")
        _add_rows(builder, table, row_images, class_column=0, class_aliases={})


def _read_tracking_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    table = read_table(part.labels)
    table.require_widths((17, 18), "KITTI tracking's 17 fields, or 18 with a score")
    frame_numbers = table.parse_integers(0, "the frame", range(MAX_FRAMES))
    row_images = add_frames(builder, part.images, "{:06}.png", frame_numbers)
    # Truncation is 0, 1 or 2 here, so any truncation fails every level, as in the benchmark.
    aliases = {"person": "Person_sitting"}
    _add_rows(builder, table, row_images, class_column=2, class_aliases=aliases)


def _add_rows(
    builder: DatasetBuilder,
    table: Table,
    image_indices: NDArray[np.int64],
    class_column: int,
    class_aliases: dict[str, str],
) -> None:
    """Add the object rows that start at `class_column`. `class_aliases` has lower-case keys."""

    def parse_columns(*columns: int) -> NDArray[np.float64]:
        return table.parse_floats(*(class_column + column for column in columns))

    aliases = {"dontcare": None, **class_aliases}
    names = table.get_strings(class_column)
    labels = builder.register_classes(aliases.get(name.lower(), name) for name in names)
    values = parse_columns(_TRUNCATION_COLUMN, _OCCLUSION_COLUMN, *_BOX_COLUMNS, _SCORE_COLUMN)
    truncation, occlusion, boxes, scores = values[:, 0], values[:, 1], values[:, 2:6], values[:, 6]
    if (scores == 1).any():
        # CVAT and Datumaro write ground truth with a score of 1, and -1 for the location.
        has_no_location = (parse_columns(*_LOCATION_COLUMNS) == -1).all(1)
        if ((scores == 1) & has_no_location).all():
            scores[:] = np.nan
    levels = np.where(labels < 0, NO_LEVEL, compute_difficulty_levels(occlusion, truncation))
    builder.add_boxes(
        image_indices, labels, boxes, scores=scores, levels=levels, where=table.get_location
    )


def _find_splits(path: Path, camera: str) -> list[tuple[str, Path, Path]]:
    """Return each split's name, image directory and label directory.

    Args:
        path: The dataset's root, or a path in it. The archives may be merged or side by side.
        camera: The suffix of image_* and label_*: "2" for object and "02" for tracking.
    """
    root = find_dataset_root(path, f"(image|label)_{camera}")
    if root.name in ("training", "testing"):
        root = root.parent
    if root.name.startswith(("data_object_", "data_tracking_")):
        root = root.parent
    archive_roots = [root, *glob_visible(root, "data_*/")]

    def find_existing_path(relative_path: Path) -> Path | None:
        return next(filter(Path.exists, (base / relative_path for base in archive_roots)), None)

    splits = []
    subdirectories = (directory.name for directory in find_split_directories(root))
    for split in dict.fromkeys(["", "training", "testing", "default", *subdirectories]):
        image_path, label_path = Path(split, f"image_{camera}"), Path(split, f"label_{camera}")
        images, labels = find_existing_path(image_path), find_existing_path(label_path)
        if images or labels:
            splits.append((split, images or root / image_path, labels or root / label_path))
    return splits


def _find_object_parts(path: Path) -> list[Part]:
    parts = [
        Part(images, labels, _create_split_tags(split))
        for split, images, labels in _find_splits(path, camera="2")
    ]
    return filter_parts_by_path(path, parts)


def _find_tracking_parts(path: Path) -> list[Part]:
    parts = []
    for split, images, labels in _find_splits(path, camera="02"):
        sequences = {child.name for child in glob_visible(images, "*") if child.is_dir()}
        sequences |= index_files_by_stem(labels, {".txt"}).keys()
        for sequence in sorted(sequences):
            tags = {**_create_split_tags(split), "sequence": sequence}
            parts.append(Part(images / sequence, find_text_file(labels, sequence), tags))
    return filter_parts_by_path(path, parts)


def _create_split_tags(split: str) -> dict[str, str]:
    return {} if split in ("", "default") else {"split": split}  # "default" is CVAT's only subset


_DEFAULTS = {"split": ("training",)}  # the labels of `testing` are not public
OBJECT = Format("KITTI object", _find_object_parts, read_object_part, defaults=_DEFAULTS)
TRACKING = Format("KITTI tracking", _find_tracking_parts, _read_tracking_part, defaults=_DEFAULTS)

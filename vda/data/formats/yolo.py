"""YOLO (darknet, Ultralytics, Roboflow): one text file per image, in normalized coordinates.

`Part.images` is an image directory or a list file, and `Part.description` is the config or class
file that names the classes.
"""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import UNIT_SIZE, UNKNOWN_SIZE, DatasetBuilder
from vda.data.documents import read_nonblank_lines, read_text_prefix
from vda.data.formats.base import Format, NoLabelsError, Part, locate_images
from vda.data.formats.class_files import CLASS_FILE_STEMS, find_class_files
from vda.data.formats.yolo_config import (
    CONFIG_SUFFIXES,
    find_description_files,
    read_class_names,
    read_config,
    read_split_paths,
)
from vda.data.formats.yolo_rows import RowParser, Rows
from vda.data.images import (
    IMAGE_SUFFIXES,
    UnreadableImageError,
    find_files,
    index_files_by_stem,
    read_image_size,
)
from vda.data.selection import Selection
from vda.data.splits import HELD_OUT, find_split_directories
from vda.data.tables import Table, read_tables
from vda.errors import UserError

_NON_LABEL_STEMS = {*CLASS_FILE_STEMS, "train", "val", "valid", "validation", "test", "trainval"}


def _find_parts(path: Path) -> list[Part]:
    suffix = path.suffix.lower()
    if path.is_file() and suffix != ".txt":
        if suffix not in CONFIG_SUFFIXES:
            return []
        if not (parts := _read_config_parts(path)):
            raise UserError(f"{path}: not a YOLO dataset: it has no train, val or test entry")
        return parts
    description, *alternatives = find_description_files(path)
    if path.is_file():
        parts = _find_list_parts(path, description)
    else:
        parts = _find_directory_parts(path, description)
    for other in alternatives if parts else ():
        if read_config(other).names != read_config(description).names:
            raise UserError(f"{description} and {other} name different classes. Give one of them.")
    return parts


def _read_config_parts(config_file: Path) -> list[Part]:
    split_paths = read_split_paths(config_file)
    return [_create_part(path, config_file, split=split) for split, path in split_paths]


def _find_list_parts(file: Path, description: Path | None) -> list[Part]:
    """Return one part if the text `file` is a list of images."""
    first_line = read_text_prefix(file).partition("\n")[0].strip()
    is_image_list = Path(first_line).suffix.lower() in IMAGE_SUFFIXES
    return [Part(file, file, {}, description)] if is_image_list else []


def _find_directory_parts(path: Path, description: Path | None) -> list[Part]:
    if description and description.parent == path and (parts := _read_config_parts(description)):
        if any(part.tags["split"] in HELD_OUT for part in parts):
            return parts
        layout_parts = _find_split_parts(path, description)
        return parts + [part for part in layout_parts if part.tags["split"] in HELD_OUT]
    if "labels" in path.parts[-2:]:
        path = _replace_last_component(path, "labels", "images")
    parts = _find_split_parts(path, description) or [_create_part(path, description)]
    # Text files beside images could be anything, such as captions, unless a file names the classes.
    candidates = (part for part in parts if part.description or part.labels != part.images)
    return parts if any(_index_label_files(part.labels) for part in candidates) else []


def _find_split_parts(root: Path, description: Path | None) -> list[Part]:
    """Return a part for each images/SPLIT and SPLIT/images in `root`."""
    directories = find_split_directories(root / "images") | {
        directory: split
        for directory, split in find_split_directories(root).items()
        if (directory / "images").is_dir()
    }
    return [_create_part(path, description, split=split) for path, split in directories.items()]


def _create_part(image_path: Path, description: Path | None, **tags: str) -> Part:
    if (image_path / "images").is_dir():
        image_path = image_path / "images"
    if image_path.is_file():
        return Part(image_path, image_path, tags, description)
    directory = _find_label_directory(image_path)
    if not description or description.suffix.lower() not in CONFIG_SUFFIXES:
        # labelImg writes a classes.txt beside the labels, and each split's may differ.
        class_files = [*find_class_files(directory), *find_class_files(directory.parent)]
        description = next(iter(class_files), description)
    return Part(image_path, directory, tags, description)


def _replace_last_component(path: Path, old: str, new: str) -> Path:
    return Path(f"/{new}/".join(f"{path.as_posix()}/".rsplit(f"/{old}/", 1)))


def _find_label_directory(image_directory: Path) -> Path:
    """Return the labels/ counterpart of `image_directory`, or else that directory itself."""
    for name in "images", "JPEGImages":
        directory = _replace_last_component(image_directory, name, "labels")
        if directory != image_directory and directory.is_dir():
            return directory
    return image_directory


def _index_label_files(directory: Path, deep: bool = True) -> dict[str, str]:
    files = index_files_by_stem(directory, {".txt"}, deep)
    return {stem: file for stem, file in files.items() if stem.lower() not in _NON_LABEL_STEMS}


def _list_images(part: Part, selection: Selection) -> list[str]:
    if part.images.is_file():
        return _read_image_list(part.images)
    return find_files(part.images, IMAGE_SUFFIXES)


def _read_image_list(list_file: Path) -> list[str]:
    """Return the paths in `list_file`, dropping leading directories until the images are found."""
    lines = read_nonblank_lines(list_file).values()
    names = [line.replace("\\", "/").removeprefix("./") for line in lines]
    split_names = [name.split("/") for name in names]
    name_variants = [names]
    for depth in range(max(map(len, split_names), default=0), 0, -1):
        name_variants.append(["/".join(components[-depth:]) for components in split_names])
    root = list_file.parent

    def is_directory_missing(variant: list[str]) -> bool:
        return bool(variant) and not (root / variant[0]).parent.is_dir()

    # If every image is missing, a variant whose directory exists still leads to the labels.
    name_variants.sort(key=is_directory_missing)
    return list(dict.fromkeys(locate_images([root, root.parent], *name_variants)))


def _match_label_files(
    builder: DatasetBuilder, part: Part, image_files: list[str]
) -> dict[str, str | None]:
    """Return the label file of each image, or None where it has none."""
    label_files_by_directory: dict[str, dict[str, str]] = {}
    matches = {}
    for image_file in image_files:
        directory, _, name = image_file.rpartition("/")
        if directory not in label_files_by_directory:
            label_directory = _find_label_directory(Path(directory))
            label_files_by_directory[directory] = _index_label_files(label_directory, deep=False)
        matches[image_file] = label_files_by_directory[directory].get(name[: name.rfind(".")])
    if part.labels.is_dir():
        label_files = _index_label_files(part.labels)
        if not image_files:
            return {f"{part.images}/{stem}.jpg": file for stem, file in label_files.items()}
        unmatched_files = sorted(set(label_files.values()) - set(matches.values()))
        builder.report("left out {} label files that have no image", unmatched_files)
    return matches


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    config = read_config(part.description)
    class_names = read_class_names(part.description, config)
    builder.register_classes(class_names[number] for number in sorted(class_names))
    matches = _match_label_files(builder, part, _list_images(part, selection))
    if not any(matches.values()):
        if not builder.files:
            raise NoLabelsError(
                f"{builder.source}: found no labels for the images in {part.images}"
            )
        builder.report("left out {} directories that have no labels", [part.images])
        return
    label_files, image_indices = _add_images(builder, matches)
    parser = RowParser(config.kpt_shape or (), has_polygons=config.task in ("segment", "obb"))
    for table, row_images in read_tables(label_files, image_indices):
        rows = parser.parse_table(table)
        if class_names:
            has_name = np.isin(rows.class_numbers, list(class_names))
            table.require_rows(has_name, f"{part.description} lacks its class")
        _add_rows(builder, table, rows, row_images, class_names)


def _add_images(
    builder: DatasetBuilder, matches: dict[str, str | None]
) -> tuple[list[str], list[int]]:
    """Add the images in `matches`. Return the label files, and the index of each one's image."""
    label_files, image_indices = [], []
    for image_file, label_file in matches.items():
        try:
            size = read_image_size(image_file)
        except UnreadableImageError as error:
            if os.path.exists(image_file):  # noqa: PTH110 (a Path raises if the name is long)
                builder.skip_image(image_file, error)
                continue
            size = UNKNOWN_SIZE
        if label_file and size == UNKNOWN_SIZE:
            size = UNIT_SIZE  # its boxes stay normalized
        image_index = builder.add_image(image_file, size)
        if label_file:
            label_files.append(label_file)
            image_indices.append(image_index)
        else:
            builder.report("took {} images without a label file to be empty", [image_file])
    return label_files, image_indices


def _add_rows(
    builder: DatasetBuilder,
    table: Table,
    rows: Rows,
    image_indices: NDArray[np.int64],
    class_names: dict[int, str],
) -> None:
    """Scale the parsed `rows` of `table` to pixels, and add those that are not duplicates."""
    if duplicates := np.flatnonzero(rows.is_duplicate).tolist():
        location = table.get_location(duplicates[0])
        builder.report("dropped {} duplicate rows", [location], len(duplicates))
    keep_indices = np.flatnonzero(~rows.is_duplicate)
    class_numbers = rows.class_numbers[keep_indices].tolist()
    boxes = rows.boxes * np.tile(builder.get_image_sizes(image_indices), 2)
    builder.add_boxes(
        image_indices[keep_indices],
        builder.register_classes(
            class_names.get(number) or f"class {number}" for number in class_numbers
        ),
        boxes[keep_indices],
        scores=rows.scores[keep_indices],
        where=lambda row: table.get_location(keep_indices[row]),
    )


FORMAT = Format("YOLO", _find_parts, _read_part, _list_images)

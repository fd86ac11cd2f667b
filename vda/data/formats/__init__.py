"""Locating a dataset, detecting its format from its layout, and reading it.

A `Format` divides a path into `Part`s, such as splits or sequences. The `Selection` in the
dataset's name filters those, and the format reads the rest into a `DatasetBuilder`.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

from vda.data.dataset import Dataset, DatasetBuilder
from vda.data.formats import (
    bdd100k,
    catalog,
    cityscapes,
    coco,
    cvat,
    kitti,
    label_studio,
    labelme,
    mot,
    synthia,
    virtual_kitti,
    visdrone,
    voc,
    yolo,
)
from vda.data.formats.base import (
    Format,
    NoLabelsError,
    Part,
    get_data_root,
    glob_visible,
    list_part_images,
)
from vda.data.image_headers import describe_unread_pages
from vda.data.images import UnreadableImageError, list_images, read_image_size
from vda.data.label_rules import ignore_dont_care, refuse_normalized_boxes
from vda.data.orientation import CorrectingBuilder, find_corrections
from vda.data.selection import Selection
from vda.data.splits import HELD_OUT, find_split_directories, normalize_split
from vda.errors import UserError, refuse_url

# The first format that finds a part reads the path, so the least specific layouts come last.
FORMATS = (
    cvat.FORMAT,
    label_studio.FORMAT,
    labelme.FORMAT,
    visdrone.FORMAT,
    bdd100k.FORMAT,
    coco.FORMAT,
    cityscapes.FORMAT,
    virtual_kitti.VERSION_1,
    virtual_kitti.VERSION_2,
    synthia.MASKS,
    synthia.AL,
    kitti.OBJECT,
    kitti.TRACKING,
    mot.FORMAT,
    voc.FORMAT,
    yolo.FORMAT,
)

# Default splits in order of preference, for a selection that names none.
TRAINING_SPLITS = "train", "trainval"
TEST_SPLITS = HELD_OUT


class Location(NamedTuple):
    """A resolved dataset name."""

    path: Path
    query: str = ""  # the selection after "?"
    registered: bool = False  # `path` is a name in detectron2's catalog

    def __str__(self) -> str:
        return f"{self.path}?{self.query}" if self.query else str(self.path)


DatasetName = str | Path | Location


def locate_dataset(name: DatasetName, in_config: bool = True) -> Location:
    """Resolve a dataset's name.

    Args:
        name: A path or a name in detectron2's catalog, with an optional ?selection.
        in_config: Try a relative path under $VDA_DATASETS before the working directory, as a
            config does. A command-line argument uses the opposite order.

    Raises:
        UserError: If `name` is a URL, or neither exists nor is registered.
    """
    if isinstance(name, Location):
        return name
    refuse_url(name, "a file, directory or dataset")
    root = get_data_root()
    base_name, _, query = str(name).partition("?")
    # The whole name is tried first, since a file name may contain "?".
    for path_text, path_query in (str(name), ""), (base_name, query):
        path = Path(path_text).expanduser()
        for candidate in (root / path, path) if in_config else (path, root / path):
            if path_text and os.path.exists(candidate):  # noqa: PTH110 (Path raises on long names)
                return Location(Path(os.path.normpath(candidate.absolute())), path_query)
    hint = ""
    if not path.is_absolute():
        if catalog.is_registered(base_name):
            return Location(Path(base_name), query, registered=True)
        catalog_hint = catalog.explain_missing_name(base_name)
        hint = f" Set VDA_DATASETS to the directory that contains your data. {catalog_hint}"
    if in_config:
        raise UserError(f"{(root / path).absolute()}: no such dataset.{hint}")
    raise UserError(f"{base_name}: no such file, directory or dataset.{hint}")


def read_labelled(
    name: DatasetName,
    splits: Sequence[str] = (),
    quiet: bool = False,
    check_all_images: bool = False,
) -> Dataset:
    """Read a dataset's images and boxes.

    Args:
        name: A path or a registered name, with an optional ?selection.
        splits: Default splits in order of preference, used if the selection names none. Without
            defaults, all splits are read.
        quiet: Do not log the dataset's `problems`.
        check_all_images: Check every image for an EXIF rotation, instead of a sample.

    Raises:
        NoLabelsError: If the selected parts have no labels.
    """
    location, format, parts, selection = open_parts(name, splits)
    labelled_parts = [part for part in parts if part.labelled]
    if not labelled_parts:
        reason = "are withheld" if parts[0].withheld else f"should be in {parts[0].labels}"
        raise NoLabelsError(f"{location}: found no labels. In {format.name} they {reason}.")

    def read_parts(builder: DatasetBuilder) -> Dataset:
        unlabelled_directories = [part.images for part in parts if not part.labelled]
        builder.report("left out {} directories that have no labels", unlabelled_directories)
        for part in labelled_parts:
            format.read_part(builder, part, selection)
        _report_skipped_files(builder, labelled_parts)
        return _filter_images(builder.build(quiet=True), selection, location)

    builder = DatasetBuilder(str(location))
    dataset = read_parts(builder)
    if corrections := find_corrections(dataset, builder, check_all_images):
        dataset = read_parts(CorrectingBuilder(str(location), corrections))
    dataset = replace(dataset, format=format.name, choices=selection.choices)
    refuse_normalized_boxes(dataset)
    if not quiet:
        dataset.log_problems()
    return ignore_dont_care(dataset)


def read_unlabelled(name: DatasetName, splits: Sequence[str] = ()) -> Dataset:
    """Read the images of a directory or of a labelled dataset, without any boxes.

    `name` and `splits` are as in `read_labelled`. An image whose header is unreadable is reported,
    and listed in `unreadable_files`.
    """
    location, format, parts, selection = open_parts(name, splits, needs_labels=False)
    builder = DatasetBuilder(str(location))
    files_per_part = [format.list_images(part, selection) for part in parts]
    if any(files_per_part):
        empty_directories = [
            part.images for part, files in zip(parts, files_per_part, strict=True) if not files
        ]
        builder.report("found no images in {} of its directories", empty_directories)
    _report_skipped_files(builder, parts)
    files = list(dict.fromkeys(chain.from_iterable(files_per_part)))
    for file in compress(files, selection.select_images(files, location.path)):
        try:
            builder.add_image(file, read_image_size(file))
        except UnreadableImageError as error:
            builder.skip_image(file, error)
    dataset = builder.build(quiet=True)
    # An animated PNG is rare, and checking for one would open every PNG a second time.
    multipage_candidates = [file for file in builder.files if not file.lower().endswith(".png")]
    problems = *dataset.problems, *describe_unread_pages(multipage_candidates)
    dataset = replace(dataset, format=format.name, choices=selection.choices, problems=problems)
    dataset.log_problems()
    return dataset


def read_dataset(name: DatasetName, splits: Sequence[str] = ()) -> Dataset:
    """Return `read_labelled(name, splits)`, or only the images if there are no labels."""
    try:
        return read_labelled(name, splits)
    except NoLabelsError:
        return read_unlabelled(name, splits)


def open_parts(
    name: DatasetName, splits: Sequence[str], needs_labels: bool = True
) -> tuple[Location, Format, list[Part], Selection]:
    """Detect a dataset's format and select its parts, without reading them.

    Args:
        name: A path or a registered name, with an optional ?selection.
        splits: Default splits in order of preference, used if the selection names none.
        needs_labels: Prefer a labelled format even if it covers only some split directories.

    Returns:
        The location, the format, the selected parts, and the selection. The caller still has to
        apply `Selection.select_images` to the parts' images.
    """
    location = locate_dataset(name, in_config=False)
    path, query = location.path, location.query
    if path.parent.name == "ImageSets" and path.is_file():
        path, query = path.parents[1], f"list=ImageSets/{path.name}&{query}"
    if location.registered:
        format, parts = catalog.FORMAT, catalog.FORMAT.find_parts(path)
    else:
        format, parts = _detect_format(path, needs_labels)
    selection = Selection(str(location), query)
    parts = _select_parts(format, parts, selection, splits)
    if not parts:
        raise UserError(f"{location}: this selection leaves no images")
    return location, format, _deduplicate_parts(parts), selection


def _select_parts(
    format: Format, all_parts: list[Part], selection: Selection, default_splits: Sequence[str]
) -> list[Part]:
    """Return the parts whose tags satisfy `selection`, or the defaults where it is silent."""
    keys = list(dict.fromkeys(key for part in all_parts for key in part.tags))
    selection.require_keys([*keys, *format.keys, "list", "split"])
    preferred_splits = () if selection.has_image_list else default_splits
    defaults = {"split": preferred_splits, **format.defaults}
    if any(map(_is_held_out, all_parts)):
        defaults["split"] = preferred_splits
    elif "split" not in keys or ("split" in format.defaults and "split" not in selection):
        selection.defer_split(default_splits)  # list files may subdivide KITTI's `training`
    # Explicit conditions are applied first, so that each default comes from the remaining parts.
    parts = all_parts
    for key in sorted(keys, key=lambda key: key not in selection):
        candidates = all_parts if key in selection else parts
        values = [part.tags[key] for part in candidates if key in part.tags]
        selected = selection.choose(key, values, defaults.get(key, ()))
        parts = [part for part in parts if key not in part.tags or part.tags[key] in selected]
    return parts


def _deduplicate_parts(parts: list[Part]) -> list[Part]:
    """Merge parts that differ only in their split, since two splits may name one directory."""
    unique_parts = {}
    for part in parts:
        other_tags = (value for key, value in part.tags.items() if key != "split")
        unique_parts[part.images, part.labels, *other_tags] = part
    return list(unique_parts.values())


def _is_held_out(part: Part) -> bool:
    """Return whether `part` is a validation or test split, other than KITTI's unlabelled one."""
    split = part.tags.get("split", "")
    return normalize_split(split) in HELD_OUT and (part.labelled or split != "testing")


def _filter_images(dataset: Dataset, selection: Selection, location: Location) -> Dataset:
    """Apply the per-image conditions of `selection` to readable and unreadable images alike."""
    files = [*dataset.files.tolist(), *dataset.unreadable_files]
    keep_mask = selection.select_images(files, location.path)
    readable_mask, unreadable_mask = keep_mask[: len(dataset)], keep_mask[len(dataset) :]
    if not readable_mask.any():
        raise UserError(f"{location}: this selection leaves no images")
    if keep_mask.all():
        return dataset
    unreadable_files = tuple(compress(dataset.unreadable_files, unreadable_mask))
    return replace(dataset.select_images(readable_mask), unreadable_files=unreadable_files)


def _report_skipped_files(builder: DatasetBuilder, parts: Sequence[Part]) -> None:
    # The directory of a label file that lists its images, such as COCO's, may contain anything.
    directories = [
        part.images
        for part in parts
        if part.images.is_dir()
        and not (part.labels.parent == part.images and part.labels.is_file())
    ]
    skipped = (list_images(directory).skipped for directory in dict.fromkeys(directories))
    files = list(dict.fromkeys(chain.from_iterable(skipped)))
    builder.report("skipped {} files that are not in a supported image format", files)


def _detect_format(path: Path, needs_labels: bool) -> tuple[Format, list[Part]]:
    """Return the format of `path`, or else that of its split directories, with the parts."""
    for format in FORMATS:
        if parts := format.find_parts(path):
            return format, parts
    directories = find_split_directories(path)
    for format in FORMATS if directories else ():
        parts_by_directory = {directory: format.find_parts(directory) for directory in directories}
        # An unlabelled split has no parts, so its images are listed by _IMAGES_FORMAT instead.
        if (any if needs_labels else all)(parts_by_directory.values()):
            return format, [
                replace(part, tags={**part.tags, "split": directories[directory]})
                for directory, parts in parts_by_directory.items()
                for part in parts or [Part(directory, directory / "*")]  # labels do not exist
            ]
    if needs_labels and (parts := coco.find_split_parts(path)):
        return coco.FORMAT, parts
    return _IMAGES_FORMAT, _IMAGES_FORMAT.find_parts(path)


def _raise_no_labels(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    if json_files := glob_visible(part.images, "*.json", "annotations/*.json"):
        hint = f"To read a COCO file such as {json_files[0]}, name it"
    else:
        hint = "vda reads " + ", ".join(dict.fromkeys(format.name for format in FORMATS))
    raise NoLabelsError(f"{builder.source}: found no labels. {hint}.")


def _list_unlabelled_images(part: Part, selection: Selection) -> list[str]:
    return list_part_images(part, selection) if part.images.is_dir() else [str(part.images)]


# The fallback: a directory of images, or one image file, without labels.
_IMAGES_FORMAT = Format(
    "images", lambda path: [Part(path, path)], _raise_no_labels, _list_unlabelled_images
)

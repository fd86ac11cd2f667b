"""Locating the images of a COCO file, which does not state their directory."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from vda.data.formats.base import IMAGE_SAMPLE_SIZE, get_data_root, locate_images
from vda.data.splits import classify_split_names, find_split_word
from vda.errors import UserError

# Limits on the search, for a file whose images are absent and whose directory may contain anything.
MAX_SEARCH_DEPTH = 4  # that of images/leftImg8bit/SPLIT/CITY
MAX_SEARCH_DIRECTORIES = 2000


def locate_coco_images(path: Path, names: Sequence[str], directory: str | None) -> list[str]:
    """Return the path of each image. That of an image that is not found does not exist.

    Args:
        path: The COCO file.
        names: Its `file_name` values, with forward slashes.
        directory: The selection's `images` value, or None to search near `path`.
    """
    # Bare names come last: they resolve paths that were written on another machine.
    bare_names = [name.rpartition("/")[2] for name in names]
    if directory:
        root = _resolve_directory(path, directory)
        # An absolute name may exist, but `directory` overrides it.
        relative_names = [name.lstrip("/").replace(":/", "/") for name in names]
        files = locate_images([root], relative_names, bare_names)
    else:
        is_nested = path.parent.name.lower().startswith(("ann", "label", "coco", "json"))
        root = path.parent.parent if is_nested else path.parent
        files = locate_images(_list_standard_directories(path), names, bare_names)
    if not names or any(map(os.path.isfile, files[:: len(files) // IMAGE_SAMPLE_SIZE + 1])):
        return files
    split = None if directory else find_split_word(path.stem)
    matches = _search_images(path, root, names, split)
    if directory and not matches:
        raise UserError(f"{root}: contains none of the images of {path}, such as {names[0]}")
    return [matches.get(name, file) for name, file in zip(names, files, strict=True)]


def _resolve_directory(path: Path, directory: str) -> Path:
    requested = Path(directory.replace("\\", "/")).expanduser()
    bases = [*path.parents[:3], get_data_root(), Path.cwd()]
    for base in bases:
        if os.path.isdir(base / requested):  # noqa: PTH112 (a Path raises if the name is long)
            return Path(os.path.normpath(base / requested))
    raise UserError(
        f"{path}: images={directory} is no directory beside it, in the two directories above, "
        "under VDA_DATASETS or in the working directory"
    )


def _list_standard_directories(path: Path) -> list[Path]:
    splits = dict.fromkeys([path.stem.removeprefix("instances_"), path.stem.rpartition("_")[2]])
    subdirectories = [f"{parent}{split}" for split in splits for parent in ("", "images/")]
    return [
        base / subdirectory
        for base in path.parents[:2]
        for subdirectory in ("", *subdirectories, "images", "data")
    ]


def _search_images(
    path: Path, root: Path, names: Sequence[str], split: str | None
) -> dict[str, str]:
    """Return the file below `root` for each name that has one, outside the other splits."""
    bare_names = {name.rpartition("/")[2] for name in names}
    candidates = defaultdict(list)
    split_candidates: set[str] = set()
    for parent, subdirectories, file_names in islice(
        os.walk(root, followlinks=True), MAX_SEARCH_DIRECTORIES
    ):
        components = Path(parent).relative_to(root).parts
        splits = classify_split_names(subdirectories)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if len(components) < MAX_SEARCH_DEPTH and not name.startswith(".")
            if split in (None, "trainval") or splits.get(name, split) in (split, "trainval")
        )
        files = {name: f"{Path(parent).as_posix()}/{name}" for name in bare_names & {*file_names}}
        for name, file in files.items():
            candidates[name].append(file)
        if split and split in map(find_split_word, components):
            split_candidates.update(files.values())
    matches = {}
    for name in names:
        files_with_name = candidates.get(name.rpartition("/")[2], [])
        options = [file for file in files_with_name if file.endswith(f"/{name}")]
        if not options and len(bare_names) == len(set(names)):
            stated_split = find_split_word(name.rpartition("/")[0])
            options = [
                file
                for file in files_with_name
                if stated_split in (None, find_split_word(file.rpartition("/")[0]))
            ]
        options = [file for file in options if file in split_candidates] or options
        if len(options) > 1:
            raise UserError(
                f"{path}: {name} could be {options[0]} or {options[1]}. Name the directory of the "
                f"images, as in {path.name}?images=DIRECTORY"
            )
        if options:
            matches[name] = options[0]
    return matches

"""Utilities for CVAT and Label Studio, in which one exported file describes many images."""

from collections.abc import Callable, Sequence
from pathlib import Path

from vda.data.dataset import DatasetBuilder
from vda.data.formats.base import Part
from vda.data.formats.discovery import DEFAULT_SPLIT, get_split
from vda.data.formats.image_locator import ImageLocator
from vda.data.images import IMAGE_SUFFIXES, find_files
from vda.data.selection import Selection
from vda.data.splits import find_split_word
from vda.errors import UserError


def create_parts(
    path: Path, files: Sequence[Path], read_subsets: Callable[[Path], list[str]] = lambda _: []
) -> list[Part]:
    """Return a part for each subset of each export.

    Args:
        path: the file or directory that the user named. A directory becomes `Part.description`
            if it has no splits, since all of its images then belong to the dataset.
        files: the exports in `path`. If there are several, the tag `export` selects among them.
        read_subsets: returns the subsets that an export names. Unless there are several, a split
            in the export's own path takes precedence.
    """
    entries: list[tuple[Path, str, dict[str, str]]] = []
    names = [file.relative_to(path).as_posix().rpartition(".")[0] for file in files]
    # A longer name, such as train_station, denotes a split only beside one of another split.
    has_split_words = len({*map(find_split_word, names)} - {None}) > 1
    for file, name in zip(files, names, strict=True):
        path_split = get_split(name.split("/"))
        path_split = path_split or (find_split_word(name) if has_split_words else None)
        subsets = read_subsets(file) or [DEFAULT_SPLIT]
        for subset in subsets:
            split = subset if len(subsets) > 1 else path_split or subset
            tags = {"export": name} if len(files) > 1 else {}
            entries.append((file, split, tags))
    has_splits = len({split for _, split, _ in entries}) > 1
    return [
        # `images` only has to be distinct: the export's content determines the real directories.
        Part(file / split, file, {"split": split, **tags})
        if has_splits
        else Part(file, file, tags, path if path.is_dir() else None)
        for file, split, tags in entries
    ]


def list_directory_images(part: Part, selection: Selection) -> list[str]:
    """Return every image in the directory that the user named, if `part` stands for all of it."""
    if part.description is None or "export" in selection:
        return []
    return find_files(part.description, IMAGE_SUFFIXES)


def check_image_coverage(
    builder: DatasetBuilder, part: Part, locator: ImageLocator, files: Sequence[str]
) -> None:
    """Refuse `files` that `builder` already has, and count the images that the export omits."""
    if repeated := set(files).intersection(builder.files):
        raise UserError(
            f"{part.labels}: {min(repeated)} is also labelled by another export or subset in "
            f"{builder.source}. Name one file or split."
        )
    # Where parts share a directory, its other images may belong to another part.
    omitted = [
        file
        for file in locator.find_unreferenced(files)
        if not part.tags
        or get_split(Path(file).relative_to(locator.root).parts[:-1])
        or (locator.root == part.labels.parent and get_split([locator.root.name]))
    ]
    builder.report("left out {} images that are not in the export", omitted)

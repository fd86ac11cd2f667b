"""The interface of a dataset format, and the layout utilities that several readers use."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import UNKNOWN_SIZE, DatasetBuilder
from vda.data.images import IMAGE_SUFFIXES, find_files, index_files_by_stem, read_size_or_unknown
from vda.data.selection import Selection
from vda.errors import UserError

MAX_FRAMES = 2_000_000  # bounds the memory, since every frame up to the last labelled one is added
MAX_ROOT_DISTANCE = 5  # directory levels, as in Scene01/clone/frames/rgb/Camera_0
IMAGE_SAMPLE_SIZE = 20  # about this many paths are tested to locate an image directory


class NoLabelsError(UserError):
    """The dataset has no labels. It may still have images."""


@dataclass(frozen=True)
class Part:
    """The smallest unit that a selection includes or excludes, such as one split or sequence.

    Attributes:
        images: The image directory or list file. It may not exist.
        labels: The label file or directory. It may not exist.
        tags: The values of the selection keys, such as {"split": "train", "city": "ulm"}.
        description: A metadata file that the reader needs, such as a data.yaml or a seqinfo.ini.
        withheld: The labels exist but are placeholders, as in Cityscapes' test split.
    """

    images: Path
    labels: Path
    tags: Mapping[str, str] = field(default_factory=dict)
    description: Path | None = None
    withheld: bool = False

    @property
    def labelled(self) -> bool:
        """Whether the part has usable labels."""
        return self.labels.exists() and not self.withheld


def list_part_images(part: Part, selection: Selection) -> list[str]:
    """Return every image below the directory `part.images`."""
    return find_files(part.images, IMAGE_SUFFIXES)


@dataclass(frozen=True)
class Format:
    """A dataset format. Add an instance to `vda.data.formats.FORMATS` to register it.

    Attributes:
        name: The name shown in messages and by `vda data inspect`.
        find_parts: Returns the parts at a path, or an empty list if it is not in this format.
        read_part: Adds one part's images and boxes to a builder.
        list_images: Returns one part's image paths, independently of its boxes.
        defaults: For a tag that the selection does not mention, the values to select, in order of
            preference. Other tags default to all values.
        keys: Selection keys that the reader interprets itself, such as "min_height".
    """

    name: str
    find_parts: Callable[[Path], list[Part]]
    read_part: Callable[[DatasetBuilder, Part, Selection], None]
    list_images: Callable[[Part, Selection], list[str]] = list_part_images
    defaults: Mapping[str, Sequence[str]] = field(default_factory=dict)
    keys: Sequence[str] = ()


def get_data_root() -> Path:
    """Return the base directory of relative dataset paths: $VDA_DATASETS, or else datasets/."""
    return Path(os.environ.get("VDA_DATASETS") or "datasets").expanduser().absolute()


def find_dataset_root(path: Path, pattern: str) -> Path:
    """Return the root of the dataset that `path` points into.

    That is the parent of the nearest of `path` and its ancestors whose name matches the regular
    expression `pattern`, or `path` itself if none does.
    """
    for ancestor in path, *path.parents[:MAX_ROOT_DISTANCE]:
        if re.fullmatch(pattern, ancestor.name):
            return ancestor.parent
    return path


def glob_visible(root: Path, *patterns: str) -> list[Path]:
    """Return the sorted paths below `root` that match any of `patterns`, except hidden ones."""
    paths = {path for pattern in patterns for path in root.glob(pattern)}
    return sorted(path for path in paths if "/." not in f"/{path.relative_to(root).as_posix()}")


def filter_parts_by_path(path: Path, parts: Iterable[Part]) -> list[Part]:
    """Return the `parts` whose images or labels are at or below `path`."""
    return [
        part
        for part in parts
        if part.images.is_relative_to(path) or part.labels.is_relative_to(path)
    ]


def find_text_file(directory: Path, stem: str) -> Path:
    """Return `stem`.TXT in `directory` if it exists, and otherwise `stem`.txt."""
    uppercase_path = directory / f"{stem}.TXT"
    return uppercase_path if uppercase_path.is_file() else directory / f"{stem}.txt"


def pair_images_with_labels(
    builder: DatasetBuilder,
    image_files: Mapping[str, str],
    label_files: Mapping[str, str],
    missing_image_template: str,
) -> list[tuple[str, str]]:
    """Match images to label files by stem.

    Args:
        builder: Receives a warning about images that have no label file.
        image_files: Image paths by stem.
        label_files: Label file paths by stem.
        missing_image_template: The path to record for a missing image. Its last {} is the stem.

    Returns:
        An (image path, label path) pair for each label file.
    """
    unlabelled = [file for stem, file in image_files.items() if stem not in label_files]
    builder.report("left out {} images that have no label file", unlabelled)
    prefix, _, suffix = missing_image_template.rpartition("{}")
    return [
        (image_files.get(stem) or prefix + stem + suffix, label_file)
        for stem, label_file in label_files.items()
    ]


def parse_frame_number(stem: str) -> int | None:
    """Return the number at the end of the file name `stem`, or None if it has none."""
    digits = re.search(r"\d+$", stem)
    return int(digits[0]) if digits else None


def add_frames(
    builder: DatasetBuilder,
    directory: Path,
    name_template: str,
    frame_numbers: NDArray[np.int64],
    expected_frames: range = range(0),
    size: tuple[int, int] | None = None,
    default_size: tuple[int, int] = UNKNOWN_SIZE,
) -> NDArray[np.int64]:
    """Add every image of a sequence to `builder`, including frames without objects.

    If a labelled frame has no image, the missing frames are added under their expected paths, so
    that the labels can still be scored.

    Args:
        builder: The dataset under construction.
        directory: The sequence's image directory, which may not exist.
        name_template: Formats a frame number as a file name, such as "{:06}.png".
        frame_numbers: (N,) frame number of each label row.
        expected_frames: The frames that the sequence is known to have, starting at its first.
        size: The (width, height) of all frames, or None to read it from the first image.
        default_size: The size if `size` is None and there are no images.

    Returns:
        The (N,) image index of each of `frame_numbers`.
    """
    files: dict[int, str] = {}
    for stem, file in index_files_by_stem(directory, IMAGE_SUFFIXES).items():
        number = parse_frame_number(stem)
        if number is None or number in files:
            raise UserError(f"{file}: expected a unique frame number at the end of its name")
        files[number] = file
    size = size or (read_size_or_unknown(files[min(files)]) if files else default_size)
    if not files or not files.keys() >= set(frame_numbers.tolist()):
        stop = max(expected_frames.stop, int(frame_numbers.max(initial=-1)) + 1)
        expected_files = {
            number: f"{directory.as_posix()}/{name_template.format(number)}"
            for number in range(expected_frames.start, stop)
        }
        files = expected_files | files
    image_indices = {number: builder.add_image(file, size) for number, file in files.items()}
    return np.array([image_indices[number] for number in frame_numbers.tolist()], np.int64)


def locate_images(directories: Sequence[Path], *name_variants: Sequence[str]) -> list[str]:
    """Resolve image names against the directory that contains most of a sample of them.

    Args:
        directories: Candidate directories. The first is used if no image is found.
        name_variants: Alternative lists of names for the same images, such as relative paths and
            bare file names. The first list of which any image exists is used. A list in which
            distinct images collide is skipped.

    Returns:
        The path of each image. Absolute names are returned unchanged.
    """
    best_directory, best_names = directories[0], name_variants[0]
    for names in name_variants:
        if len(set(names)) != len(set(name_variants[0])):
            continue
        sample = names[:: len(names) // IMAGE_SAMPLE_SIZE + 1]
        match_counts = [
            sum((directory / name).is_file() for name in sample) for directory in directories
        ]
        if any(match_counts):
            best_directory, best_names = directories[match_counts.index(max(match_counts))], names
            break
    prefix = f"{best_directory.as_posix()}/"
    return [name if _is_absolute(name) else prefix + name for name in best_names]


def _is_absolute(name: str) -> bool:
    return name[:1] == "/" or name[1:3] == ":/"  # POSIX, or a Windows drive

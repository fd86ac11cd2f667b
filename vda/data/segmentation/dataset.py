"""A dataset of images with class masks, and reading one in any layout."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np

from vda.core.subsampling import get_uniform_indices
from vda.data.classes import deduplicate_classes, find_missing_classes, map_class_names
from vda.data.dataset import Dataset, DatasetBuilder
from vda.data.formats import DatasetName, locate_dataset
from vda.data.formats.base import NoLabelsError, Part
from vda.data.images import IMAGE_SUFFIXES, index_files_by_stem, read_image_size
from vda.data.segmentation.encoding import MAX_CLASS_COUNT, LabelMap, MaskEncoding
from vda.data.segmentation.label_sets import VOID_NAMES
from vda.data.segmentation.layouts import ENCODINGS, LAYOUTS, Layout
from vda.data.selection import Selection
from vda.errors import UserError
from vda.files import compute_digest
from vda.fingerprints import compute_content_digest

log = logging.getLogger(__name__)

# The parts of a file's stem that say whether it is an image or a mask.
_ROLE_PATTERN = re.compile(
    r"^(rgb|classgt|image|img|mask|label)_"
    r"|(_leftImg8bit.*|_gtFine_labelIds|_L|[_-](image|img|mask|label|labels|seg|gt))$",
    re.IGNORECASE,
)


class MaskedImage(NamedTuple):
    """The paths of an image, which need not exist, and of its mask."""

    image: str
    mask: str
    encoding: MaskEncoding


@dataclass(frozen=True)
class MaskDataset:
    """Images with class masks.

    Attributes:
        source: The path or name that the dataset was read from, for messages.
        items: The images and masks, sorted by path.
        classes: The names that `read_labels` returns indices into.
        class_map: New names for the classes of the masks.
        problems: Warnings from reading.
        format: The name of the directory layout.
    """

    source: str
    items: tuple[MaskedImage, ...]
    classes: tuple[str, ...] = ()
    class_map: Mapping[str, str] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    format: str = ""

    def __len__(self) -> int:
        return len(self.items)

    def read_labels(self, index: int) -> LabelMap:
        """Return the mask of the item at `index`. Pixels of other classes are IGNORE_INDEX."""
        _, file, encoding = self.items[index]
        return encoding.read_labels(file, self.classes, self.class_map)

    def list_classes(self, defaults_only: bool = False) -> tuple[str, ...]:
        """Return the mapped names of the masks' classes.

        With `defaults_only`, omit void classes and those that the benchmark does not evaluate.
        """
        names = [
            name
            for encoding in self._list_encodings()
            for name in (defaults_only and encoding.default_classes) or encoding.names
        ]
        classes = deduplicate_classes(map_class_names(names, self.class_map))
        return tuple(find_missing_classes(classes, VOID_NAMES)) if defaults_only else classes

    def select_classes(self, classes: Sequence[str]) -> Self:
        """Return a copy whose labels index `classes`."""
        if len(classes) > MAX_CLASS_COUNT:
            raise UserError(
                f"{self.source}: {len(classes)} classes exceed the limit of {MAX_CLASS_COUNT}"
            )
        return replace(self, classes=tuple(classes))

    def subsample(self, count: int) -> Self:
        """Return a copy with at most `count` uniformly spaced items."""
        return replace(
            self, items=tuple(self.items[i] for i in get_uniform_indices(len(self), count))
        )

    def get_images(self) -> Dataset:
        """Return the images alone, which must be readable, in the order of `items`."""
        builder = DatasetBuilder(self.source)
        for item in self.items:
            builder.add_image(item.image, read_image_size(item.image))
        return replace(builder.build(quiet=True), problems=self.problems)

    def list_files(self) -> list[str]:
        """Return the image path and then the mask path of each item."""
        return [file for item in self.items for file in (item.image, item.mask)]

    def compute_digest(self) -> str:
        """Return a digest of the images, the masks and their meaning. Paths do not affect it."""
        encodings = [replace(encoding, origin="") for encoding in self._list_encodings()]
        return compute_digest(
            compute_content_digest(self.list_files()), encodings, self.classes, self.class_map
        )

    def _list_encodings(self) -> list[MaskEncoding]:
        return [*{id(item.encoding): item.encoding for item in self.items}.values()]


def read_mask_dataset(
    name: DatasetName, splits: Sequence[str] = (), class_map: Mapping[str, str] = {}
) -> MaskDataset:
    """List the images and masks of a dataset, without decoding them.

    Args:
        name: A path, with an optional ?selection.
        splits: Default splits in order of preference, used if the selection names none.
        class_map: New names for classes.

    Returns:
        The dataset, with its default classes.

    Raises:
        NoLabelsError: If there are no masks.
    """
    location = locate_dataset(name, in_config=False)
    selection = Selection(str(location), location.query)
    layout, parts = _detect_layout(location.path)
    items: list[MaskedImage] = []
    unpaired_images: list[str] = []
    parts = _select_parts(layout, parts, selection, splits)
    for part in parts:
        if part.labelled:
            items += _pair_files(layout, part, selection, unpaired_images)
    if not items:
        reason = "are withheld" if parts[0].withheld else f"should be in {parts[0].labels}"
        raise NoLabelsError(f"{location}: found no masks. In {layout.name} they {reason}.")
    items.sort(key=lambda item: item.image)
    keep_mask = selection.select_images([item.image for item in items], location.path)
    if not np.any(keep_mask):
        raise UserError(f"{location}: this selection leaves no images")
    problems: tuple[str, ...] = ()
    if unpaired_images:
        count, example = len(unpaired_images), unpaired_images[0]
        problems = (f"left out {count} images that have no mask, such as {example}",)
        log.warning("%s: %s", location, problems[0])
    dataset = MaskDataset(str(location), tuple(compress(items, keep_mask)), (), class_map, problems)
    return replace(dataset, classes=dataset.list_classes(defaults_only=True), format=layout.name)


def strip_role(stem: str) -> str:
    """Return the relative path `stem` without affixes such as _mask or _leftImg8bit."""
    directory, separator, name = stem.rpartition("/")
    return directory + separator + _ROLE_PATTERN.sub("", name)


def _detect_layout(path: Path) -> tuple[Layout, list[Part]]:
    for layout in LAYOUTS if path.is_dir() else ():
        if parts := layout.find_parts(path):
            return layout, parts
    raise NoLabelsError(
        f"{path}: found no masks. Expected images/ and masks/ in it, or Cityscapes, GTA5, CamVid, "
        "SYNTHIA or Virtual KITTI."
    )


def _select_parts(
    layout: Layout, parts: list[Part], selection: Selection, splits: Sequence[str]
) -> list[Part]:
    """Return the `parts` whose tags satisfy `selection`, or the defaults where it is silent."""
    keys = list(dict.fromkeys(key for part in parts for key in part.tags))
    selection.require_keys([*keys, "labels", "list", "split"])
    if "split" not in keys:
        selection.defer_split(splits)
    defaults = {"split": () if selection.has_image_list else splits, **layout.defaults}
    for key in sorted(keys, key=lambda key: key not in selection):
        values = [part.tags[key] for part in parts if key in part.tags]
        selected = selection.choose(key, values, defaults.get(key, ()))
        parts = [part for part in parts if key not in part.tags or part.tags[key] in selected]
    if not parts:
        raise UserError(f"{selection.subject}: this selection leaves no images")
    return list({(part.images, part.labels, str(part.tags)): part for part in parts}.values())


def _pair_files(
    layout: Layout, part: Part, selection: Selection, unpaired_images: list[str]
) -> list[MaskedImage]:
    """Return an item for each mask of `part`, and append other images to `unpaired_images`."""
    masks = {
        stem: file
        for stem, file in index_files_by_stem(part.labels, IMAGE_SUFFIXES).items()
        if re.search(layout.mask_pattern, file)
    }
    if not masks:
        return []
    encoding = _choose_encoding(layout, part, selection)
    images: dict[str, str] = {}
    for file in layout.list_images(part, selection):
        stem = PurePosixPath(file).relative_to(part.images.as_posix()).with_suffix("").as_posix()
        if images.setdefault(stem, file) != file:
            raise UserError(f"{images[stem]} and {file} share a name, so their mask is ambiguous")
    if images.keys().isdisjoint(masks):
        images, masks = _strip_roles(images), _strip_roles(masks)
    unpaired_images += [file for stem, file in images.items() if stem not in masks]
    return [
        MaskedImage(images.get(stem, f"{part.images.as_posix()}/{stem}.png"), file, encoding)
        for stem, file in masks.items()
    ]


def _strip_roles(files_by_stem: Mapping[str, str]) -> dict[str, str]:
    files: dict[str, str] = {}
    for stem, file in files_by_stem.items():
        if (other_file := files.setdefault(strip_role(stem), file)) != file:
            raise UserError(f"{other_file} and {file} belong to the same image. Remove one.")
    return files


def _choose_encoding(layout: Layout, part: Part, selection: Selection) -> MaskEncoding:
    name = selection.get_text("labels")
    if name is None:
        return layout.get_encoding(part)
    if name not in ENCODINGS:
        raise UserError(f"{selection.subject}: expected labels= with one of {', '.join(ENCODINGS)}")
    return ENCODINGS[name]

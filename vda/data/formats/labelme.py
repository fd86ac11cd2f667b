"""LabelMe: one JSON or XML file for each image, in any tree of directories."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from vda.data.dataset import UNKNOWN_SIZE, DatasetBuilder
from vda.data.documents import read_bytes
from vda.data.formats.base import Format, Part
from vda.data.formats.discovery import DEFAULT_SPLIT, find_first_label_file, get_split, read_header
from vda.data.formats.image_locator import ImageLocator, remove_image_suffix, split_path
from vda.data.formats.labelme_files import LabelFile, has_signature, read_label_file
from vda.data.formats.shapes import add_shapes, report_shape_without_box
from vda.data.images import IMAGE_SUFFIXES, find_files, read_size_or_unknown
from vda.data.selection import Selection
from vda.errors import UserError, convert_to_user_error
from vda.files import compute_digest, get_cache_directory, write_atomically

LABEL_SUFFIXES = {".json", ".xml"}
MASK_DIRECTORIES = "Masks", "Scribbles"  # MIT LabelMe's, which contain labels as PNG files


def _get_file_split(file: str, root: Path) -> str:
    return get_split(file[len(root.as_posix()) :].split("/")[:-1]) or DEFAULT_SPLIT


def _find_files(root: Path, suffixes: set[str]) -> list[str]:
    excluded = tuple(f"{root.as_posix()}/{name}/" for name in MASK_DIRECTORIES)
    return [file for file in find_files(root, suffixes) if not file.startswith(excluded)]


def _find_parts(path: Path) -> list[Part]:
    """`Part.description` is the first label file, whose suffix all the others have."""
    if not (first := find_first_label_file(path, LABEL_SUFFIXES, has_signature)):
        return []
    if not path.is_dir():
        return [Part(path, path, {}, first)]
    label_splits, image_splits = (
        {_get_file_split(file, path) for file in _find_files(path, suffixes)}
        for suffixes in ({first.suffix.lower()}, IMAGE_SUFFIXES)
    )
    if len(splits := label_splits | image_splits) == 1:
        return [Part(path, path, {}, first)]
    absent_labels = f"*{first.suffix}"  # for the message about a split without labels
    return [
        Part(
            path / split,
            path if split in label_splits else path / split / absent_labels,
            {"split": split},
            first,
        )
        for split in sorted(splits)
    ]


def _find_part_files(part: Part, suffixes: set[str]) -> list[str]:
    split = part.tags.get("split")
    root = part.images.parent if split else part.images
    return [
        file
        for file in _find_files(root, suffixes)
        if not split or _get_file_split(file, root) == split
    ]


def _find_label_files(part: Part) -> list[str]:
    assert part.description
    if part.labels.is_file():
        return [part.labels.as_posix()]
    return _find_part_files(part, {part.description.suffix.lower()})


class _ImageResolver:
    """Finds the image of each of `label_files`, the label files of `part`."""

    def __init__(self, part: Part, label_files: Iterable[str]) -> None:
        self._part = part
        self._directory_names = {file.split("/")[-2] for file in label_files}
        is_file = part.labels.is_file()
        self.images = [] if is_file else _find_part_files(part, IMAGE_SUFFIXES)
        self._root = part.images.parent if is_file or part.tags else part.images
        self._images_by_stem: dict[str, list[str]] = {}
        for image in find_files(self._root, IMAGE_SUFFIXES, False) if is_file else self.images:
            self._images_by_stem.setdefault(remove_image_suffix(image), []).append(image)

    @cached_property
    def _locator(self) -> ImageLocator:
        return ImageLocator(self._root, self._part.tags.get("split"))

    def get_siblings(self, file: str) -> list[str]:
        """Return the images that have the directory and stem of the label `file`."""
        return self._images_by_stem.get(remove_image_suffix(file.rpartition(".")[0]), [])

    def resolve_image(self, file: str, content: LabelFile) -> str:
        """Return the path of the image that `file` describes, which may be missing."""
        directory, _, label_name = file.rpartition("/")
        stated_path = Path(os.path.normpath(Path(directory, content.image_path))).as_posix()
        label_stem = label_name.rpartition(".")[0]
        name = (split_path(content.image_path) or [f"{label_stem}.jpg"])[-1]
        siblings = self.get_siblings(file)
        if stated_path != file and os.path.isfile(stated_path):  # noqa: PTH113 (a Path can raise)
            if siblings and remove_image_suffix(name) != remove_image_suffix(label_stem):
                raise UserError(
                    f"{file}: its image is ambiguous: it names {stated_path}, but has the name of "
                    f"{siblings[0]}. Correct the name in the file."
                )
            return stated_path
        # The stated path is stale if the files were renamed or come from another computer.
        siblings = [image for image in siblings if image == f"{directory}/{name}"] or siblings
        if len(siblings) > 1:
            raise UserError(f"{file}: its image is ambiguous: {siblings[0]} or {siblings[1]}")
        if siblings:
            return siblings[0]
        with convert_to_user_error(file, "cannot find its image", UserError):
            image = self._locator.find_image(f"{directory}/{name}", self._directory_names)
        # An image elsewhere may share only its name with the one that is embedded.
        if image and (not content.image_data or self._is_in_image_directory(image)):
            return image
        if content.image_data:
            return _extract_image(content.image_data, directory, label_stem, name)
        return f"{directory}/{name}"

    def _is_in_image_directory(self, image: str) -> bool:
        directories = Path(image).relative_to(self._locator.root).parts[:-1]
        return any(name.lower() in ("images", "imgs", "img") for name in directories)


def _extract_image(data: bytes, directory: str, stem: str, name: str) -> str:
    """Write an embedded image to the cache, since the dataset may be read-only."""
    suffix = name.removeprefix(remove_image_suffix(name)) or ".png"  # decoders ignore it
    path = (
        get_cache_directory()
        / "labelme"
        / compute_digest(directory)
        / Path(directory).name
        / (stem + suffix)
    )
    if not path.is_file() or read_bytes(path) != data:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    return path.as_posix()


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    files = _find_label_files(part)
    resolver = _ImageResolver(part, files)
    label_files: dict[str, str] = {}
    for file in files:
        if not has_signature(read_header(file)):
            builder.report("left out {} files that are not LabelMe's", [file])
            continue
        content = read_label_file(file)
        image = resolver.resolve_image(file, content)
        if label_files.setdefault(image, file) != file:
            raise UserError(f"{label_files[image]} and {file} both label {image}")
        size = read_size_or_unknown(image) if content.size == UNKNOWN_SIZE else content.size
        add_shapes(builder, builder.add_image(image, size), content.shapes)
        for kind in content.omitted:
            report_shape_without_box(builder, kind, file)
    unlabelled = [image for image in resolver.images if image not in label_files]
    builder.report("left out {} images that have no label file", unlabelled)


def _list_images(part: Part, selection: Selection) -> list[str]:
    files = _find_label_files(part)
    resolver = _ImageResolver(part, files)
    others = [
        resolver.resolve_image(file, read_label_file(file, with_shapes=False))
        for file in files
        if not (resolver.images and resolver.get_siblings(file))
        and has_signature(read_header(file))
    ]
    # A directory stands for the images that it has, so a label without one is not an error.
    return [*resolver.images, *(filter(os.path.isfile, others) if resolver.images else others)]


FORMAT = Format("LabelMe", _find_parts, _read_part, _list_images)

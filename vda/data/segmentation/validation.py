"""Decoding every image and mask of a dataset once before a run, to count its classes' pixels."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from vda.data.documents import read_json
from vda.data.image_decoding import check_complete
from vda.data.images import UnreadableImageError, read_image_size
from vda.data.segmentation.dataset import MaskDataset
from vda.data.validation import MAX_UNREADABLE_FRACTION
from vda.errors import UserError
from vda.files import compute_digest, get_cache_directory, write_atomically
from vda.logs import create_progress_bar
from vda.threads import map_in_threads

log = logging.getLogger(__name__)

CACHE_VERSION = 1


class CheckedDataset(NamedTuple):
    """A dataset whose files are all usable, and the (images, classes) counts of its pixels."""

    dataset: MaskDataset
    pixel_counts: NDArray[np.int64]


def check_mask_dataset(dataset: MaskDataset) -> CheckedDataset:
    """Drop the items whose image or mask is unreadable, or whose sizes differ, and report them.

    Raises:
        UserError: If most items are unusable, or a mask has a value that its encoding lacks.
    """
    results = _count_all_pixels(dataset)
    is_usable = [not isinstance(result, str) for result in results]
    if errors := [result for result in results if isinstance(result, str)]:
        summary = f"{len(errors)} of {len(dataset)} images"
        if len(errors) > MAX_UNREADABLE_FRACTION * len(dataset):
            raise UserError(f"{dataset.source}: {summary} are unusable. {errors[0]}")
        problem = f"skipped {summary} as unusable, such as {errors[0]}"
        log.warning("%s: %s", dataset.source, problem)
        items = tuple(compress(dataset.items, is_usable))
        dataset = replace(dataset, items=items, problems=(*dataset.problems, problem))
    return CheckedDataset(dataset, np.array([*compress(results, is_usable)], np.int64))


def _count_all_pixels(dataset: MaskDataset) -> list[list[int] | str]:
    """Return `_count_pixels` of each item, from the cache if no file has changed."""
    files = dataset.list_files()
    encodings = {id(item.encoding): item.encoding for item in dataset.items}.values()
    settings = [*encodings], dataset.classes, dataset.class_map
    key = compute_digest(files, [*map(_read_signature, files)], settings)
    cache_file = get_cache_directory() / f"class-counts-{CACHE_VERSION}" / f"{key}.json"
    with suppress(UserError):  # a missing or corrupt cache is rebuilt
        return read_json(cache_file, list[list[int] | str], "a cache")
    with create_progress_bar("checking masks", "mask", len(dataset)) as progress_bar:

        def count_pixels(index: int) -> list[int] | str:
            progress_bar.update()
            return _count_pixels(dataset, index)

        results = map_in_threads(count_pixels, range(len(dataset)))
    # The cache is optional, and cannot hold an undecodable file name.
    with suppress(UserError, UnicodeError), write_atomically(cache_file) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(results))
    return results


def _count_pixels(dataset: MaskDataset, index: int) -> list[int] | str:
    """Return the pixel count of each class in the item at `index`, or why it is unusable."""
    image_file, mask_file, _ = dataset.items[index]
    try:
        width, height = read_image_size(image_file)
        check_complete(image_file)
        labels = dataset.read_labels(index)
    except UnreadableImageError as error:
        return str(error)
    if labels.shape != (height, width):
        return f"{mask_file} is {labels.shape[1]}x{len(labels)}, but its image is {width}x{height}"
    class_count = len(dataset.classes)
    return np.bincount(labels.ravel(), minlength=class_count)[:class_count].tolist()


def _read_signature(file: str) -> tuple[int, ...]:
    with suppress(OSError):
        status = Path(file).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()

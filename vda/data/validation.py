"""Checking a dataset for undecodable images before a run."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from vda.data.dataset import Dataset
from vda.data.images import (
    UnreadableImageError,
    check_images,
    decode_with_flags,
    read_image,
    read_image_size,
)
from vda.errors import UserError
from vda.threads import map_in_threads

log = logging.getLogger(__name__)

# Above this fraction, the cause is a wrong path or format, and not a few damaged files.
MAX_UNREADABLE_FRACTION = 0.5


def drop_unreadable_images(dataset: Dataset) -> Dataset:
    """Return `dataset` without its missing and corrupt images, which are counted in `problems`.

    Raises:
        UserError: If most images are unreadable, or one differs in size from its labels.
    """
    errors = map_in_threads(_find_decoding_error, dataset.files.tolist())
    if messages := list(filter(None, errors)):
        summary = f"{len(messages)} of {len(dataset)} images"
        if len(messages) > MAX_UNREADABLE_FRACTION * len(dataset):
            raise UserError(f"{dataset.source}: {summary} are unreadable. {messages[0]}")
        problem = f"skipped {summary} as unreadable, such as {messages[0]}"
        log.warning("%s: %s", dataset.source, problem)
        is_readable = np.array([not error for error in errors])
        dataset = replace(
            dataset.select_images(is_readable),
            problems=(*dataset.problems, problem),
            unreadable_files=(*dataset.unreadable_files, *dataset.files[~is_readable].tolist()),
        )
    check_images(dataset)
    return dataset


def _find_decoding_error(file: str) -> str:
    """Return why the image cannot be decoded, or "". Common formats skip a full decode."""
    suffix = file[file.rfind(".") :].lower()
    try:
        if suffix in (".jpg", ".jpeg"):
            decode_with_flags(file, cv2.IMREAD_REDUCED_GRAYSCALE_8)
        elif not (suffix == ".png" and _has_valid_checksums(file)):
            read_image(Path(file))
    except UnreadableImageError as error:
        return str(error)
    return ""


def _has_valid_checksums(png_file: str) -> bool:
    read_image_size(png_file)  # which enforces the pixel limit
    with suppress(OSError, SyntaxError, ValueError, IndexError), Image.open(png_file) as image:
        image.verify()
        return image.format == "PNG"
    return False

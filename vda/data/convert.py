"""Converting a dataset in any supported format to COCO JSON."""

import logging
import os
from itertools import filterfalse
from pathlib import Path

import numpy as np

from vda.data.dataset import UNKNOWN_SIZE, Dataset
from vda.data.formats import Location, coco, locate_dataset, mot, open_parts, read_labelled
from vda.errors import UserError, refuse_url
from vda.outputs import check_output_file

log = logging.getLogger(__name__)


def convert(path: str | Path, output: str | Path, overwrite: bool = False) -> Path:
    """Write a dataset's labels as a COCO file, without copying its images.

    Image paths are stored relative to the output's directory if all images are below it, and
    otherwise as absolute paths.

    Args:
        path: The dataset's path or registered name, with an optional ?selection.
        output: The .json file to write.
        overwrite: Replace `output` if it exists.

    Returns:
        The absolute path of the written file.
    """
    location = locate_dataset(path, in_config=False)
    file = Path(output).expanduser().absolute()
    if file.suffix.lower() != ".json" or file.is_dir():
        raise UserError(f"{output}: the output must be a .json file")
    if file.exists() and _is_label_file(file, location):
        raise UserError(f"{output}: the output would replace the labels that it is made from")
    refuse_url(output, "a local file as --output")
    check_output_file(file, overwrite)
    dataset = read_labelled(location, check_all_images=True)
    dataset.require_pixels()
    _check_image_sizes(dataset)
    image_files = dataset.files.tolist()  # strings, since 100,000 Path objects would take seconds
    if missing := list(filterfalse(os.path.isfile, image_files)):
        log.warning("%s: %d images are missing, such as %s", location, len(missing), missing[0])
    image_directories = map(Path, set(map(os.path.dirname, image_files)))
    is_relative = all(directory.is_relative_to(file.parent) for directory in image_directories)
    coco.write_dataset(dataset, file, file.parent if is_relative else None)
    return file


def _is_label_file(file: Path, location: Location) -> bool:
    """Return whether `file` is among the labels that `location` is read from."""
    _, format, parts, _ = open_parts(location, ())
    label_paths = [part.labels.resolve() for part in parts if part.labelled]
    file = file.resolve()
    if file in (location.path.resolve(), *label_paths):
        return True
    # A directory of JSON label files may also hold an earlier conversion.
    in_label_directory = any(map(file.is_relative_to, label_paths))
    return in_label_directory and bool(format.find_parts(file))


def _check_image_sizes(dataset: Dataset) -> None:
    """Warn about images of unknown size, and reject MOTChallenge rows that have no images."""
    is_unsized = np.all(dataset.sizes == UNKNOWN_SIZE, axis=1)
    # The image names of such rows are placeholders, which must not be written.
    if is_unsized.all() and dataset.format == mot.FORMAT.name:
        raise UserError(
            f"{dataset.source}: has frame numbers, but no images or image size. Put it beside its "
            "video, or in a sequence with img1/ or seqinfo.ini."
        )
    if count := is_unsized.sum():
        log.warning("%s: %d images are written without a width and height", dataset.source, count)

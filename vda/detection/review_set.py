"""A review set: images with pseudo-labels, for correction in an annotation tool."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import DatasetBuilder
from vda.data.formats import coco
from vda.data.images import ImageArray, read_image_size, write_image
from vda.files import write_atomically, write_json

IMAGE_DIRECTORY_NAME = "images"
LABELS_FILE_NAME = "labels.json"


class ReviewImage(NamedTuple):
    """One image of a review set.

    Attributes:
        name: Its relative path in `images/`.
        content: The (H, W, 3) pixels, or an image file to copy.
        boxes: (N, 4) pseudo-labels, in the image's pixels.
        labels: (N,) class indices.
    """

    name: str
    content: ImageArray | Path
    boxes: NDArray[np.floating]
    labels: NDArray[np.int64]


def format_frame_name(frame_number: int) -> str:
    """Return the file name of a video's frame in a review set."""
    return f"{frame_number:06}.jpg"


def get_relative_names(files: Sequence[str]) -> list[str]:
    """Return the paths of `files` relative to their common directory, so that none collide."""
    paths = [Path(file).absolute() for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root).as_posix() for path in paths]


def write_review_set(
    directory: Path, images: Sequence[ReviewImage], classes: Sequence[str]
) -> None:
    """Write `images/` and a COCO `labels.json` with relative paths into `directory`."""
    builder = DatasetBuilder(directory, classes)
    for name, image, boxes, labels in images:
        path = directory / IMAGE_DIRECTORY_NAME / name
        if isinstance(image, Path):
            with write_atomically(path) as temporary_path:
                shutil.copyfile(image, temporary_path)
        else:
            write_image(path, image)
        image_index = builder.add_image(path, read_image_size(str(path)))
        builder.add_boxes(image_index, labels, boxes.astype(float).round(1))
    content = json.loads(coco.serialize_dataset(builder.build(quiet=True), directory))
    for annotation in content["annotations"]:
        annotation["segmentation"] = []  # CVAT's importer requires the key
    write_json(directory / LABELS_FILE_NAME, content)

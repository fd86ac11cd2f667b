"""Rules that hold for the labels of every format, applied after its reader."""

import re
from dataclasses import replace

import numpy as np

from vda.data.classes import select_classes
from vda.data.dataset import ANY_CLASS, UNIT_SIZE, Dataset
from vda.errors import UserError

_DONT_CARE = re.compile(r"do(n'?t|[ _-]?not)[ _-]?care", re.IGNORECASE)


def refuse_normalized_boxes(dataset: Dataset) -> None:
    """Raise a UserError if the boxes are normalized to [0, 1] in a format that takes pixels."""
    boxes = dataset.boxes
    if len(boxes) and boxes.max() <= 1 and (boxes % 1).any() and (dataset.sizes != UNIT_SIZE).all():
        raise UserError(
            f"{dataset.source}: all coordinates are from 0 to 1, but in {dataset.format} they must "
            "be pixels. Multiply them by the image's width and height."
        )


def ignore_dont_care(dataset: Dataset) -> Dataset:
    """Return `dataset` with the boxes of a DontCare class as ignore regions of all classes."""
    labels = [label for label, name in enumerate(dataset.classes) if _DONT_CARE.fullmatch(name)]
    if not labels or not np.isnan(dataset.scores).all():
        return dataset
    is_region = np.isin(dataset.labels, labels)
    classes = [name for label, name in enumerate(dataset.classes) if label not in labels]
    regions = replace(
        dataset,
        labels=np.where(is_region, ANY_CLASS, dataset.labels),
        ignored=dataset.ignored | is_region,
    )
    return select_classes(regions, classes)

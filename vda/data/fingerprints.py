"""Digests of the content of datasets."""

import hashlib

from vda.data.dataset import Dataset
from vda.files import compute_digest
from vda.fingerprints import compute_content_digest


def compute_dataset_digest(*datasets: Dataset) -> str:
    """Return one digest of the image bytes and labels of `datasets`. Paths do not affect it."""
    image_digests = [compute_content_digest(dataset.files.tolist()) for dataset in datasets]
    return compute_digest(image_digests, [*map(compute_labels_digest, datasets)])


def compute_labels_digest(dataset: Dataset) -> str:
    """Return a digest of the classes and boxes of `dataset`. The images need not exist."""
    hasher = hashlib.sha256()
    columns = dataset.image_indices, dataset.boxes, dataset.labels, dataset.ignored, dataset.levels
    for column in columns:
        hasher.update(column.tobytes())
    return compute_digest(len(dataset), dataset.classes, hasher.hexdigest())

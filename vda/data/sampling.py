"""Deterministic, infinite samplers of shuffled and augmented training images."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vda.core.subsampling import get_low_discrepancy_value
from vda.data.augmentation.geometric import GeometricAugmentation
from vda.data.batches import IGNORE_LABEL, ImageBatch, Targets, batch_images, batch_targets
from vda.data.dataset import Dataset
from vda.data.images import ImageArray, read_image
from vda.data.resize import Resize

# Appended to a sampler's seed, to make its random streams independent.
_ORDER_SEED_KEY, _AUGMENTATION_SEED_KEY = 0, 1


class _SharedMemoryDataset:
    """A dataset stored as tensors, which torch passes to spawned workers without copying."""

    def __init__(self, dataset: Dataset) -> None:
        paths = [os.fsencode(file) for file in dataset.files]
        self.path_bytes = torch.frombuffer(bytearray().join(paths), dtype=torch.uint8)
        self.path_offsets = torch.from_numpy(np.cumsum([0, *map(len, paths)]))
        self.box_offsets = torch.from_numpy(
            np.searchsorted(dataset.image_indices, range(len(paths) + 1))
        )
        self.boxes = torch.tensor(dataset.boxes)
        self.labels = torch.from_numpy(np.where(dataset.ignored, IGNORE_LABEL, dataset.labels))

    def __getitem__(self, index: int) -> tuple[Path, NDArray[np.float64], NDArray[np.int64]]:
        """Return the path, (G, 4) boxes and (G,) labels of the image at `index`."""
        path_slice = slice(*self.path_offsets[index : index + 2].tolist())
        box_slice = slice(*self.box_offsets[index : index + 2].tolist())
        path = Path(os.fsdecode(self.path_bytes[path_slice].numpy().tobytes()))
        return path, self.boxes[box_slice].numpy(), self.labels[box_slice].numpy()


class BatchSampler(ABC):
    """An infinite sequence of training samples, each determined by the seed and its index alone.

    A resumed run, or one with a different number of workers or processes, therefore gets the same
    samples.
    """

    @abstractmethod
    def sample(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (3, H, W) uint8 image, (G, 4) boxes and (G,) labels of sample `index`."""

    def batch(self, first_index: int, batch_size: int) -> tuple[ImageBatch, Targets]:
        """Return `batch_size` consecutive samples from `first_index` as a padded batch."""
        samples = map(self.sample, range(first_index, first_index + batch_size))
        images, boxes, labels = zip(*samples, strict=True)
        return batch_images(images), batch_targets(boxes, labels)


class ImageSampler(BatchSampler):
    """Samples images from one or more datasets, and applies geometric augmentation.

    Args:
        datasets: Datasets with the same classes.
        resize: The detector's resize rule.
        augmentation: The geometric augmentation.
        seed: The prefix of every random seed.
        weights: The relative sampling frequency of each dataset, whose images are then drawn with
            replacement. If empty, each epoch is a permutation of all images.
    """

    def __init__(
        self,
        datasets: Sequence[Dataset],
        resize: Resize,
        augmentation: GeometricAugmentation,
        seed: tuple[int, ...],
        weights: Sequence[float] = (),
    ) -> None:
        self.datasets = [_SharedMemoryDataset(dataset) for dataset in datasets]
        self.starts = np.cumsum([0, *map(len, datasets)])  # offsets in the concatenated datasets
        self.cumulative_weights = np.cumsum(weights) / np.sum(weights) if weights else None
        self.resize = resize
        self.augmentation = augmentation
        self.seed = seed

    def sample(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        rng = np.random.default_rng((*self.seed, _AUGMENTATION_SEED_KEY, index))
        return self.augmentation.apply(*self.read_sample(index), self.resize, rng)

    def scale_zoom(self, factor: float) -> "ImageSampler":
        """Return a copy of this sampler whose zoom range is multiplied by `factor`."""
        low, high = self.augmentation.zoom
        sampler = copy.copy(self)
        sampler.augmentation = self.augmentation.model_copy(
            update={"zoom": (low * factor, high * factor)}
        )
        return sampler

    def read_sample(self, index: int) -> tuple[ImageArray, NDArray[np.float64], NDArray[np.int64]]:
        """Return the (H, W, 3) image, boxes and labels of sample `index`, before augmentation."""
        if self.cumulative_weights is None:
            image_count = int(self.starts[-1])
            epoch, position = divmod(index, image_count)
            permutation = _make_permutation(image_count, (*self.seed, _ORDER_SEED_KEY, epoch))
            dataset_index = np.searchsorted(self.starts, permutation[position], side="right") - 1
            image_index = permutation[position] - self.starts[dataset_index]
        else:
            quantile = get_low_discrepancy_value(index)
            dataset_index = np.searchsorted(self.cumulative_weights, quantile)
            rng = np.random.default_rng((*self.seed, _ORDER_SEED_KEY, index))
            image_index = rng.integers(self.starts[dataset_index + 1] - self.starts[dataset_index])
        path, boxes, labels = self.datasets[dataset_index][image_index]
        return read_image(path), boxes, labels


@lru_cache(maxsize=8)
def _make_permutation(length: int, seed: tuple[int, ...]) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(length)

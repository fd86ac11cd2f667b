"""Deterministic, infinite samplers of square training crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor

from vda.core.subsampling import get_low_discrepancy_value
from vda.data.classes import find_class_indices
from vda.data.images import read_image
from vda.data.resize import Resize
from vda.data.segmentation.dataset import MaskDataset
from vda.data.segmentation.encoding import IGNORE_INDEX, LabelMap
from vda.segmentation.config import InputOptions
from vda.segmentation.models.base import resize_image

# The remaining values are empirical.
IMAGE_WEIGHT_EXPONENT = 0.7  # of a class's pixel count, in choosing an image for that class
ANCHOR_RANGE = 0.2, 0.8  # where in a crop the chosen pixel of a rare class lies
PADDING_GREY = 114
MAX_MEMORIZED_BYTES = 2**30  # of the views that one sampler keeps decoded


class Crops(NamedTuple):
    """A batch on the CPU."""

    images: Tensor  # (N, S, S, 3) uint8
    labels: Tensor  # (N, S, S) uint8, with IGNORE_INDEX for padding


@dataclass
class CropSampler:
    """Samples crops of one dataset. Each depends only on `seed` and on its index.

    With `options.views`, crops are drawn from that many fixed views, which do not depend on
    `seed`, so that every run can reuse their cached features.

    Attributes:
        files: The images.
        masks: Their labels. Without them, every pixel within the image is labelled 0.
        pixel_counts: The (images, classes) counts of `masks`, to sample rare classes more often.
        options: The INPUT section. Its `zoom` and `fill_holes` are those of this dataset's domain.
        resize: The model's resize rule, to which the zoom is relative.
        size: The side of a crop.
        seed: The prefix of every random seed.
    """

    files: Sequence[str]
    masks: MaskDataset | None
    pixel_counts: NDArray[np.int64] | None
    options: InputOptions
    resize: Resize
    size: int
    seed: tuple[int, ...]
    _views: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def sample(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the (S, S, 3) image and the (S, S) labels of sample `index`."""
        if not self.options.views:
            return self._create_crop(np.random.default_rng((*self.seed, index)))
        epoch, position = divmod(index, self.options.views)
        order = np.random.default_rng((*self.seed, epoch)).permutation(self.options.views)
        return self.get_view(int(order[position]))

    def get_view(self, view_index: int) -> tuple[Tensor, Tensor]:
        """Return the crop that `view_index` alone determines."""
        view = self._views.get(view_index) or self._create_crop(np.random.default_rng(view_index))
        view_bytes = view[0].numel() + view[1].numel()
        if self.options.views and len(self._views) * view_bytes < MAX_MEMORIZED_BYTES:
            self._views[view_index] = view
        return view

    def _create_crop(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        image_index, class_index = self._choose_image(rng)
        image = read_image(Path(self.files[image_index]))
        image_size = np.array(image.shape[:2])
        labels = (
            self.masks.read_labels(image_index) if self.masks else np.zeros(image_size, np.uint8)
        )
        zoom = math.exp(rng.uniform(*np.log(self.options.zoom)))
        scale = zoom * self.resize.compute_output_size(image.shape[1], len(image))[1] / len(image)
        window_size = np.clip(round(self.size / scale), 1, image_size)
        if class_index is None:
            origin = rng.integers(image_size - window_size + 1)
        else:
            anchor = divmod(rng.choice(np.flatnonzero(labels == class_index)), image.shape[1])
            origin = (anchor - window_size * rng.uniform(*ANCHOR_RANGE, 2)).astype(int)
            origin = origin.clip(0, image_size - window_size)
        if self.masks:
            labels = fill_holes(labels, self.masks.classes, self.options)
        window = tuple(map(slice, origin, origin + window_size))
        image, labels = image[window], labels[window]
        if rng.random() < self.options.flip:
            image, labels = image[:, ::-1], labels[:, ::-1]

        # The window is smaller than the crop where the zoomed image is.
        height, width = np.clip(np.ceil(image_size * scale), 1, self.size).astype(int).tolist()
        crop = torch.full((self.size, self.size, 3), PADDING_GREY, dtype=torch.uint8)
        crop_labels = torch.full((self.size, self.size), IGNORE_INDEX, dtype=torch.uint8)
        crop[:height, :width] = resize_image(image, width, height)
        crop_labels[:height, :width] = torch.from_numpy(
            cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        )
        return crop, crop_labels

    def _choose_image(self, rng: np.random.Generator) -> tuple[int, int | None]:
        """Return an image's index, and the class that its crop must contain, if any."""
        temperature = self.options.rare_class_temperature
        if self.pixel_counts is None or temperature is None:
            return int(rng.integers(len(self.files))), None
        probabilities = compute_class_probabilities(self.pixel_counts.sum(0), temperature)
        class_index = int(rng.choice(len(probabilities), p=probabilities))
        weights = self.pixel_counts[:, class_index] ** IMAGE_WEIGHT_EXPONENT
        return int(rng.choice(len(weights), p=weights / weights.sum())), class_index


@dataclass(frozen=True)
class SamplerMixture:
    """Draws from `samplers` in proportion to `weights`, nearly exactly in every batch."""

    samplers: Sequence[CropSampler]
    weights: Sequence[float]

    def choose_sampler(self, index: int) -> CropSampler:
        """Return the sampler of sample `index`."""
        boundaries = np.cumsum(self.weights) / np.sum(self.weights)
        return self.samplers[int(np.searchsorted(boundaries, get_low_discrepancy_value(index)))]

    def load_batch(self, first_index: int, count: int) -> Crops:
        """Return `count` consecutive samples from `first_index`."""
        indices = range(first_index, first_index + count)
        samples = [self.choose_sampler(index).sample(index) for index in indices]
        return Crops(*map(torch.stack, zip(*samples, strict=True)))


def compute_class_probabilities(
    pixel_counts: NDArray[np.int64], temperature: float
) -> NDArray[np.float64]:
    """Return softmax((1 - frequency) / `temperature`) over the classes that have pixels.

    This is the rare-class sampling of DAFormer (Hoyer et al. 2022), for (C,) `pixel_counts`.
    """
    scores = (1 - pixel_counts / pixel_counts.sum()) / temperature
    return softmax(np.where(pixel_counts > 0, scores, -np.inf))


def fill_holes(labels: LabelMap, classes: Sequence[str], options: InputOptions) -> LabelMap:
    """Return `labels` after a morphological closing of each class in `options.fill_holes`.

    A renderer labels the sky between leaves as sky, where a person outlines the whole tree.
    """
    if not options.fill_holes:
        return labels
    labels = labels.copy()
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (options.hole_size | 1,) * 2)
    for name, covered_names in options.fill_holes.items():
        class_index, *covered_indices = find_class_indices([name, *covered_names], classes)
        if class_index < 0:
            continue
        closed = cv2.morphologyEx((labels == class_index).view(np.uint8), cv2.MORPH_CLOSE, kernel)
        labels[(closed > 0) & np.isin(labels, covered_indices)] = class_index
    return labels

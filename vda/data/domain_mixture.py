"""Cross-domain mixing: copy-paste and histogram matching between source and target images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vda.core.subsampling import get_low_discrepancy_value
from vda.data.augmentation.copy_paste import alpha_blend
from vda.data.batches import IGNORE_LABEL
from vda.data.images import ImageArray
from vda.data.sampling import BatchSampler, ImageSampler

# An (H, W, C) image, (N, 4) boxes and (N,) labels.
LabelledImage = tuple[NDArray[Any], NDArray[np.float64], NDArray[np.int64]]

HISTOGRAM_STRIDE = 4  # pixels between the samples of a histogram

# All values are empirical.
TARGET_DONOR_PROBABILITY = 0.5  # that a target sample gets objects of another target image
MAX_PASTED_OBJECTS = 3  # pasted objects per image
MAX_UPSCALE = 1.6  # of a pasted object; beyond it, blur would reveal that it was pasted
MAX_OCCLUDED_FRACTION = 0.85  # an object that pasting occludes this much loses its box
MAX_DONOR_OVERLAP = 0.2  # the fraction of a copied box that other boxes may cover
# The size and position of a pasted object, relative to the anchor box that it is put next to.
HEIGHT_RATIO_RANGE = 0.9, 1.5
HORIZONTAL_OFFSET_RANGE = 0.35, 1.1  # between the centres, in units of the mean width
VERTICAL_OFFSET_RANGE = -0.1, 0.2  # between the top edges, in units of the anchor's height
# The alpha mask is a superellipse, which fades from 1 to 0 over the last 1 / EDGE_SLOPE.
SUPERELLIPSE_EXPONENT, SUPERELLIPSE_EXTENT, EDGE_SLOPE = 4, 1.25, 2


@dataclass(frozen=True)
class DomainMixtureSampler(BatchSampler):
    """Samples from two domains, and mixes each sample with an image of the other domain.

    Attributes:
        source: The sampler of source images.
        target: The sampler of pseudo-labelled target images.
        target_share: The fraction of samples that come from `target`.
        paste: The probability of copy-paste.
        restyle: The probability of matching a source sample's histograms to a target image.
    """

    source: ImageSampler
    target: ImageSampler
    target_share: float
    paste: float
    restyle: float

    def sample(self, number: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (3, H, W) image, (N, 4) boxes and (N,) labels of sample `number`."""
        # A different irrational step decorrelates this from each sampler's choice of dataset.
        is_target = get_low_discrepancy_value(number, 2**0.5) < self.target_share
        sampler, donor_sampler = (
            (self.target, self.source) if is_target else (self.source, self.target)
        )
        image, boxes, labels = sampler.sample(number)
        rng = np.random.default_rng((*sampler.seed, 2, number))
        should_paste, should_restyle = rng.random(2) < (self.paste, self.restyle * (not is_target))
        if not (should_paste or should_restyle):
            return image, boxes, labels
        sample = np.ascontiguousarray(image.permute(1, 2, 0)), boxes.numpy(), labels.numpy()
        if is_target and rng.random() < TARGET_DONOR_PROBABILITY:
            donor = self.target.read_sample(number + 1)
        else:
            donor = donor_sampler.read_sample(number)
        if should_restyle:
            sample = match_histograms(sample[0], donor[0]), *sample[1:]
        if should_paste:
            sample = apply_copy_paste(sample, donor, rng)
        image, boxes, labels = map(torch.from_numpy, sample)
        return image.permute(2, 0, 1), boxes, labels


def match_histograms(image: ImageArray, reference: ImageArray) -> ImageArray:
    """Return the (H, W, 3) `image` with each channel's histogram matched to `reference`'s."""
    lookup_tables = []
    for channel in range(3):
        counts = _compute_histogram(image[..., channel])
        reference_counts = _compute_histogram(reference[..., channel])
        quantiles = (counts.cumsum() - counts / 2) / counts.sum()
        reference_cdf = reference_counts.cumsum() / reference_counts.sum()
        lookup_tables.append(np.searchsorted(reference_cdf, quantiles).clip(0, 255))
    return np.asarray(cv2.LUT(image, np.stack(lookup_tables, 1).astype(np.uint8)[None]), np.uint8)


def _compute_histogram(channel: NDArray[np.uint8]) -> NDArray[np.intp]:
    return np.bincount(channel[::HISTOGRAM_STRIDE, ::HISTOGRAM_STRIDE].ravel(), minlength=256)


def _blend_crop(
    region: ImageArray, crop: ImageArray, size: list[int], visible: tuple[slice, slice]
) -> None:
    resized_crop = np.asarray(cv2.resize(crop, size, interpolation=cv2.INTER_AREA), crop.dtype)
    alpha_blend(region, resized_crop[visible], _make_alpha_mask(*size)[visible])


def apply_copy_paste(
    sample: LabelledImage,
    donor: LabelledImage,
    rng: np.random.Generator,
    draw: Callable[..., None] = _blend_crop,
) -> LabelledImage:
    """Paste objects from `donor` so that they partly occlude objects of `sample`.

    Each pasted object takes a plausible size and position from a random anchor box. The anchor
    keeps its full box, which trains for the crowding that simulators seldom render.

    Args:
        sample: The image to paste into, with its boxes and labels. It is not modified.
        donor: The image to copy from, with its boxes and labels.
        rng: The source of randomness.
        draw: Called as `draw(region, crop, size, visible)`. It resizes `crop` to `size` (width,
            height), and writes the slices `visible` of the result into `region`.

    Returns:
        The new image, boxes and labels, without the objects that are now almost fully occluded.
    """
    image, boxes, labels = sample
    donor_image, donor_boxes, donor_labels = donor
    image, upper_bounds = image.copy(), np.tile(image.shape[1::-1], 2)
    donor_rows = _find_unoccluded_objects(donor_boxes, donor_labels)
    occluded_fractions = np.zeros(len(boxes))
    for _ in range(rng.integers(1, MAX_PASTED_OBJECTS + 1)):
        if not (len(donor_rows) and (labels >= 0).any()):
            break
        row, anchor = rng.choice(donor_rows), rng.choice(boxes[labels >= 0])
        crop_box = donor_boxes[row].round().astype(int)
        crop = donor_image[crop_box[1] : crop_box[3], crop_box[0] : crop_box[2]]
        scale = (anchor[3] - anchor[1]) * rng.uniform(*HEIGHT_RATIO_RANGE) / max(1, len(crop))
        size = (np.array(crop.shape[1::-1]) * scale).round().astype(int)
        if scale > MAX_UPSCALE or size.min() < 2:
            continue
        corner = _sample_corner(anchor, size[0], rng)
        origin = np.tile(corner, 2)
        window = np.concatenate([corner, corner + size]).clip(0, upper_bounds)
        box_in_crop = donor_boxes[row] - np.tile(crop_box[:2], 2)
        box = (box_in_crop * np.tile(size / crop.shape[1::-1], 2) + origin).clip(0, upper_bounds)
        is_mostly_outside = (box[2:] - box[:2]).prod() < size.prod() / 2
        if is_mostly_outside or (window[2:] == window[:2]).any():
            continue
        left, top, right, bottom = window - origin
        region = image[window[1] : window[3], window[0] : window[2]]
        draw(region, crop, size.tolist(), (slice(top, bottom), slice(left, right)))
        occluded_fractions = np.append(occluded_fractions + _compute_ioa(boxes, box[None])[:, 0], 0)
        boxes, labels = np.vstack([boxes, box]), np.append(labels, donor_labels[row])
    keep_mask = occluded_fractions < MAX_OCCLUDED_FRACTION
    return image, boxes[keep_mask], labels[keep_mask]


def _sample_corner(
    anchor: NDArray[np.float64], width: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return the top-left corner (x, y) of an object of `width` pixels next to the box `anchor`."""
    anchor_width, anchor_height = anchor[2:] - anchor[:2]
    direction = rng.choice([-1, 1])
    offset = direction * rng.uniform(*HORIZONTAL_OFFSET_RANGE) * (anchor_width + width) / 2
    left = anchor[0] + (anchor_width - width) / 2 + offset
    top = anchor[1] + rng.uniform(*VERTICAL_OFFSET_RANGE) * anchor_height
    return np.array([left, top]).round().astype(int)


def _find_unoccluded_objects(
    boxes: NDArray[np.float64], labels: NDArray[np.int64]
) -> NDArray[np.intp]:
    overlaps = _compute_ioa(boxes, boxes) * (labels != IGNORE_LABEL)
    np.fill_diagonal(overlaps, 0)
    return np.flatnonzero((labels >= 0) & (overlaps.sum(1) < MAX_DONOR_OVERLAP))


def _compute_ioa(boxes: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (N, M) intersections of `boxes` with `others`, over the area of `boxes`."""
    maxima, minima = np.maximum(boxes[:, None], others), np.minimum(boxes[:, None], others)
    intersections = (minima[..., 2:] - maxima[..., :2]).clip(0).prod(2)
    return intersections / (boxes[:, 2:] - boxes[:, :2]).prod(1)[:, None]


def _make_alpha_mask(width: int, height: int) -> NDArray[np.float32]:
    """Return a soft (height, width) mask without the corners, which are mostly background."""
    x, y = (
        np.abs(np.linspace(-1, 1, length, dtype=np.float32)) ** SUPERELLIPSE_EXPONENT
        for length in (width, height)
    )
    return ((SUPERELLIPSE_EXTENT - (x + y[:, None])) * EDGE_SLOPE).clip(0, 1)

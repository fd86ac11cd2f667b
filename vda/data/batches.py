"""Batches of images, targets and detections as padded tensors.

Padding makes every shape known on the CPU, so no operation has to synchronize with the GPU.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SIZE_MULTIPLE = 32  # the total stride of a ResNet; detectron2's `size_divisibility`
MIN_PADDED_TARGET_COUNT = 32  # rows per image on a GPU; empirical

# Labels of rows that are not objects.
PADDING_LABEL = -1
IGNORE_LABEL = -2  # a region that is neither foreground nor background


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, without waiting for a CUDA device.

    Only CUDA stages an asynchronous copy. MPS would read the source later, after it is freed.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def stack_on_device(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the host `tensors` stacked on `device`.

    CUDA copies on a side stream, so pinned `tensors` overlap with the kernels that are already
    queued. Later work on the current stream waits for the copies; the host does not.
    """
    if device.type != "cuda":
        return torch.stack(list(tensors)).to(device)
    compute_stream, copy_stream = torch.cuda.current_stream(device), _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        stacked = tensors[0].new_empty(len(tensors), *tensors[0].shape, device=device)
        for row, tensor in zip(stacked, tensors, strict=True):
            row.copy_(tensor, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    stacked.record_stream(compute_stream)  # or the next copy could reuse its memory too early
    return stacked


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch reuses streams within a priority, and a CUDA graph is captured on one of priority 0.
    return torch.cuda.Stream(device, priority=-1)


class ImageBatch(NamedTuple):
    """N images, padded at the right and bottom to a common size."""

    pixels: Tensor  # (N, 3, H, W) RGB: uint8 from the loader, floats from 0 to 1 for a detector
    sizes: Tensor  # (N, 2) width and height before padding

    def to(self, device: torch.device) -> "ImageBatch":
        """Return the batch on `device`, where uint8 pixels are converted to floats from 0 to 1."""
        pixels, sizes = (copy_to_device(tensor, device) for tensor in self)
        return ImageBatch(pixels if pixels.is_floating_point() else pixels / 255, sizes)


class Targets(NamedTuple):
    """The ground truth or pseudo-labels of an `ImageBatch`, padded to G rows per image."""

    boxes: Tensor  # (N, G, 4) x1 y1 x2 y2 in the pixels of the batch
    labels: Tensor  # (N, G) class index, PADDING_LABEL or IGNORE_LABEL
    weights: Tensor  # (N, G) loss weight

    def to(self, device: torch.device) -> "Targets":
        """Return the targets on `device`."""
        return Targets(*(copy_to_device(tensor, device) for tensor in self))

    def pad_to_power_of_two(self) -> "Targets":
        """Return CUDA targets with G padded to a power of two, so batches reuse a CUDA graph."""
        if not self.boxes.is_cuda:
            return self
        row_count = self.labels.shape[1]
        next_power_of_two = 1 << (row_count - 1).bit_length()
        padding = max(MIN_PADDED_TARGET_COUNT, next_power_of_two) - row_count
        return Targets(
            F.pad(self.boxes, (0, 0, 0, padding)),
            F.pad(self.labels, (0, padding), value=PADDING_LABEL),
            F.pad(self.weights, (0, padding)),
        )


class Detections(NamedTuple):
    """A detector's output for an `ImageBatch`, by descending score, padded to D rows per image."""

    boxes: Tensor  # (N, D, 4) x1 y1 x2 y2 in the pixels of the batch
    labels: Tensor  # (N, D) class index, or PADDING_LABEL
    scores: Tensor  # (N, D), 0 for padding


def round_up_to_multiple(value: int, multiple: int = SIZE_MULTIPLE) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return value + -value % multiple


def batch_images(images: Sequence[Tensor], multiple: int = SIZE_MULTIPLE) -> ImageBatch:
    """Zero-pad (C, H, W) `images` into a channels-last batch whose sides divide by `multiple`."""
    height = round_up_to_multiple(max(image.shape[1] for image in images), multiple)
    width = round_up_to_multiple(max(image.shape[2] for image in images), multiple)
    channel_count = len(images[0])
    pixels = images[0].new_zeros(len(images), height, width, channel_count).permute(0, 3, 1, 2)
    for padded_image, image in zip(pixels, images, strict=True):
        padded_image[:, : image.shape[1], : image.shape[2]] = image
    sizes = torch.tensor(
        [(image.shape[2], image.shape[1]) for image in images], dtype=torch.float32
    )
    return ImageBatch(pixels, copy_to_device(sizes, pixels.device))


def batch_targets(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> Targets:
    """Pad per-image `boxes` (G_i, 4) and `labels` (G_i,) into `Targets` with weights of 1."""
    shape = len(boxes), max(1, *map(len, boxes))
    targets = Targets(torch.zeros(*shape, 4), torch.full(shape, PADDING_LABEL), torch.ones(shape))
    for index, (image_boxes, image_labels) in enumerate(zip(boxes, labels, strict=True)):
        targets.boxes[index, : len(image_boxes)] = image_boxes
        targets.labels[index, : len(image_labels)] = image_labels
    return targets


def make_padding_mask(sizes: Tensor, height: int, width: int, stride: float = 1) -> Tensor:
    """Return an (N, height, width) mask that is True inside each image and False in its padding.

    Args:
        sizes: (N, 2) width and height of the images before padding, in pixels.
        height: The height of the feature map.
        width: The width of the feature map.
        stride: The number of pixels per cell of the feature map.
    """
    row_mask = torch.arange(height, device=sizes.device) * stride < sizes[:, 1:]
    column_mask = torch.arange(width, device=sizes.device) * stride < sizes[:, :1]
    return row_mask[:, :, None] & column_mask[:, None, :]

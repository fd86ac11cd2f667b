"""Ultralytics' letterbox: an image is centred in grey padding, up to a multiple of the stride."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from vda.data.batches import ImageBatch, round_up_to_multiple

PADDING_VALUE = 114 / 255
IDENTITY_NORMALIZATION = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)  # Ultralytics' mean and std


def compute_offsets(sizes: Tensor, multiple: int) -> Tensor:
    """Return the (N, 2) left and top padding of images of (N, 2) `sizes`, for a `multiple`."""
    return (((sizes / multiple).ceil() * multiple - sizes) / 2).floor()


def apply_letterbox(images: ImageBatch, offsets: Tensor) -> Tensor:
    """Return the (N, 3, H, W) pixels of `images`, shifted by the (N, 2) `offsets` and padded."""
    pixels, sizes = images
    if not pixels.is_cpu or torch.compiler.is_exporting():
        return _shift_without_synchronizing(pixels, sizes, offsets)
    canvas = torch.full_like(pixels, PADDING_VALUE, memory_format=torch.channels_last)
    regions = torch.cat([offsets, sizes], 1).long().tolist()
    for index, (left, top, width, height) in enumerate(regions):
        image = pixels[index, :, :height, :width]
        canvas[index, :, top : top + height, left : left + width] = image
    return canvas


def build_planar_letterbox(images: Sequence[Tensor], offsets: Tensor, multiple: int) -> Tensor:
    """Return `apply_letterbox` in one pass, in the contiguous layout that ONNX Runtime reads.

    Args:
        images: (3, H, W) CPU tensors from 0 to 255, with the same padded size.
        offsets: (N, 2) left and top padding.
        multiple: The padded sides are multiples of this.
    """
    padded_shape = [round_up_to_multiple(side, multiple) for side in images[0].shape[1:]]
    pixels = torch.empty(len(images), 3, *padded_shape)
    for canvas, image, (left, top) in zip(
        pixels.numpy(), images, offsets.long().tolist(), strict=True
    ):
        if image.shape != canvas.shape:
            canvas.fill(PADDING_VALUE)
        region = canvas[:, top : top + image.shape[1], left : left + image.shape[2]]
        for output, plane in zip(region, cv2.split(image.permute(1, 2, 0).numpy()), strict=True):
            np.divide(plane, np.float32(255), out=output)
    return pixels


def _shift_without_synchronizing(pixels: Tensor, sizes: Tensor, offsets: Tensor) -> Tensor:
    """Compute `apply_letterbox` without reading `sizes` or `offsets` on the host."""
    for axis, column, shape in (3, 0, (1, 1, 1, -1)), (2, 1, (1, 1, -1, 1)):
        offset, size = (values[:, column].long().view(-1, 1, 1, 1) for values in (offsets, sizes))
        source_indices = torch.arange(pixels.shape[axis], device=pixels.device).view(shape) - offset
        is_inside = (source_indices >= 0) & (source_indices < size)
        shifted = pixels.gather(axis, source_indices.clamp(min=0).expand_as(pixels))
        pixels = shifted.where(is_inside, PADDING_VALUE)
    return pixels.contiguous(memory_format=torch.channels_last)

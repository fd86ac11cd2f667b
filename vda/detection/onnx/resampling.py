"""Antialiased bilinear resizing, written in operators that every ONNX runtime implements.

ONNX's Resize has an `antialias` attribute, but OpenVINO ignores it and TensorRT rejects it.
"""

from typing import cast

import torch
from torch import Tensor

# The fixed-point format of the weights in torch's uint8 kernel.
INT16_LIMIT = 2**15
MAX_FRACTION_BITS = 22


def resize_antialiased(images: Tensor, width: int, height: int, quantize: bool) -> Tensor:
    """Resize (N, H, W, 3) `images` of float grey levels to (N, 3, `height`, `width`).

    Like Pillow and torch on uint8 images, it resizes rows before columns and rounds after each.
    The resized axis is moved first, so that each tap gathers one contiguous block.
    With `quantize`, the weights are rounded as in torch, whose result it then reproduces.
    """
    pixels = _resample_first_axis(images.permute(2, 3, 0, 1), width, quantize)  # (width, 3, N, H)
    pixels = _resample_first_axis(
        pixels.permute(3, 0, 1, 2), height, quantize
    )  # (height, width, 3, N)
    return pixels.permute(3, 2, 0, 1)


def compute_filter_taps(input_length: int, output_length: int) -> tuple[Tensor, Tensor]:
    """Return the (`output_length`, taps) input indices and weights of a triangle filter.

    Positions are integers, in units of 1 / (2 * `output_length`) input pixels, so the indices do
    not depend on a runtime's floating-point precision.
    """
    pixel_length = 2 * output_length
    radius = 2 * cast(int, torch.sym_max(input_length, output_length))
    centres = (2 * torch.arange(output_length)[:, None] + 1) * input_length
    first_indices = (centres - radius + output_length).clamp(min=0) // pixel_length
    indices = first_indices + torch.arange((2 * radius + pixel_length - 1) // pixel_length)
    distances = ((2 * indices + 1) * output_length - centres).abs()
    weights = (radius - distances).clamp(min=0).where(indices < input_length, 0).float()
    return indices.clamp(max=input_length - 1), weights / weights.sum(1, keepdim=True)


def _quantize_weights(weights: Tensor) -> Tensor:
    """Round `weights` to the finest power-of-two step at which all fit in an int16."""
    factors = torch.tensor([2.0**bits for bits in range(MAX_FRACTION_BITS + 1)])
    factor = factors.where(weights.max() * factors + 0.5 < INT16_LIMIT, 1).max()
    return (weights * factor + 0.5).floor() / factor


def _resample_first_axis(pixels: Tensor, length: int, quantize: bool) -> Tensor:
    indices, weights = compute_filter_taps(pixels.shape[0], length)
    if quantize:
        weights = _quantize_weights(weights)
    taps = torch.embedding(pixels.flatten(1), indices)  # (length, taps, other axes)
    # Round before reshaping, since ONNX Runtime broadcasts slowly over a last axis of length 1.
    rounded = (torch.bmm(weights[:, None], taps) + 0.5).floor()
    return rounded.view(length, *pixels.shape[1:])

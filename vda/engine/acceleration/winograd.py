"""3x3 convolution by Winograd's F(4x4, 3x3) algorithm (Lavin and Gray 2016), for float32 on CPUs.

A 4x4 output tile is A'[(G g G') * (B' d B)]A, for a 6x6 input tile d and a 3x3 filter g. That
needs a quarter of the direct method's multiplications, forward and backward, and PyTorch's CPU
kernels do not offer it. Results differ from the direct method's by about 1e-5 of their scale.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_SIZE = 4  # the side of an output tile
TRANSFORMED_SIZE = 36  # the elements of a 6x6 tile in the Winograd domain
# Element (1, 1) of a transformed tile, the only one that reaches all 16 outputs with weight 1.
BIAS_INDEX = 7
# Tiles times channels in one chunk, so that intermediate results stay in the CPU cache. Empirical.
CHUNK_SIZE = 60000

# The paper's B', G and A'.
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT_TRANSFORM = (
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)


def winograd_conv2d(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.conv2d(inputs, weight, bias, padding=1)`, differentiably.

    Args:
        inputs: (N, C, H, W) float32 feature maps on the CPU.
        weight: (K, C, 3, 3) filters.
        bias: (K,) bias, or None.

    Returns:
        (N, K, H, W) feature maps in channels-last memory format.
    """
    return _WinogradConv2d.apply(inputs, weight, bias)


class _WinogradConv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        outputs, _ = _cross_correlate(inputs, weight.permute(2, 3, 1, 0), bias)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        _, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        # The adjoint is a cross-correlation with flipped filters, so one transform of grad_output
        # serves both gradients.
        flipped_filters = weight.permute(2, 3, 0, 1).flip(0, 1)
        grad_inputs, grad_filters = _cross_correlate(
            grad_output, flipped_filters, cotangent=inputs if needs_weight_grad else None
        )
        grad_weight = None if grad_filters is None else grad_filters.flip(0, 1).permute(2, 3, 0, 1)
        grad_bias = grad_output.sum((0, 2, 3)) if needs_bias_grad else None
        return grad_inputs, grad_weight, grad_bias


def _cross_correlate(
    inputs: Tensor, filters: Tensor, bias: Tensor | None = None, cotangent: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Cross-correlate (N, C, H, W) `inputs` with (3, 3, C, K) `filters`, and add a (K,) `bias`.

    Returns:
        The (N, K, H, W) outputs and, given a `cotangent` of that shape, the gradient of
        `(outputs * cotangent).sum()` with respect to `filters`.
    """
    batch_size, _, height, width = inputs.shape
    out_channels = filters.shape[-1]
    input_transform = _build_2d_transform(_INPUT_TRANSFORM)
    filter_transform = _build_2d_transform(_FILTER_TRANSFORM)
    output_transform = _build_2d_transform(_OUTPUT_TRANSFORM)
    transformed_filters = filter_transform @ filters.reshape(3 * 3, -1)
    transformed_filters = transformed_filters.view(TRANSFORMED_SIZE, -1, out_channels)

    outputs = torch.empty(
        batch_size, out_channels, height, width, memory_format=torch.channels_last
    )
    grad_filters = None
    for images, rows in _iterate_chunks(inputs):
        transformed_inputs = _transform_tiles(input_transform, inputs, images, rows)
        product = torch.bmm(transformed_inputs, transformed_filters)
        if bias is not None:
            product[BIAS_INDEX] += bias
        output_tiles = _multiply_tiles(output_transform, product.transpose(0, 1))
        _write_tiles(output_tiles, destination=outputs[images, :, rows].permute(0, 2, 3, 1))
        if cotangent is not None:
            transformed_cotangent = _transform_tiles(output_transform.T, cotangent, images, rows)
            if grad_filters is None:
                grad_filters = torch.bmm(transformed_inputs.mT, transformed_cotangent)
            else:
                grad_filters.baddbmm_(transformed_inputs.mT, transformed_cotangent)
    if grad_filters is not None:
        grad_filters = filter_transform.T @ grad_filters.view(TRANSFORMED_SIZE, -1)
        grad_filters = grad_filters.view(filters.shape)
    return outputs, grad_filters


@cache
def _build_2d_transform(transform: tuple[tuple[float, ...], ...]) -> Tensor:
    """Return the matrix that applies a 1D `transform` to both axes of a flattened tile."""
    matrix = torch.tensor(transform, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


def _iterate_chunks(inputs: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the image and row slices of chunks of (N, C, H, W) `inputs`, of about PASS_SIZE.

    A chunk is several whole images, or whole rows of tiles from one image.
    """
    batch_size, channels, height, width = inputs.shape
    tile_columns = math.ceil(width / TILE_SIZE)
    max_chunk_height = TILE_SIZE * max(1, CHUNK_SIZE // (tile_columns * channels))
    images_per_chunk = max(1, max_chunk_height // height)
    chunks_per_image = math.ceil(height / max_chunk_height)
    chunk_height = TILE_SIZE * math.ceil(height / chunks_per_image / TILE_SIZE)
    for first_image in range(0, batch_size, images_per_chunk):
        images = slice(first_image, first_image + images_per_chunk)
        for first_row in range(0, height, chunk_height):
            yield images, slice(first_row, min(first_row + chunk_height, height))


def _transform_tiles(transform: Tensor, features: Tensor, images: slice, rows: slice) -> Tensor:
    """Return the (36, tiles, C) transformed tiles of one chunk of (N, C, H, W) `features`.

    A (36, 16) `transform` reads 4x4 tiles. A (36, 36) one reads them with a one-pixel border.
    """
    _, channels, height, width = features.shape
    window_size = math.isqrt(transform.shape[1])
    border = (window_size - TILE_SIZE) // 2
    # Extend the chunk to a whole number of tiles, plus the border.
    top, bottom = rows.start - border, rows.stop + border + -rows.stop % TILE_SIZE
    right_padding = border + -width % TILE_SIZE
    padding = 0, 0, border, right_padding, max(0, -top), max(0, bottom - height)
    chunk = features[images, :, max(0, top) : bottom].permute(0, 2, 3, 1)
    if any(padding):
        chunk = F.pad(chunk, padding)
    windows = chunk.unfold(1, window_size, TILE_SIZE).unfold(2, window_size, TILE_SIZE)
    tiles = windows.permute(0, 1, 2, 4, 5, 3).reshape(-1, window_size**2, channels)
    return _multiply_tiles(transform, tiles).transpose(0, 1)


def _multiply_tiles(transform: Tensor, tiles: Tensor) -> Tensor:
    """Return `transform @ tile` for each of the (tiles, elements, C) `tiles`."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _write_tiles(tiles: Tensor, destination: Tensor) -> None:
    """Copy (tiles, 16, C) `tiles` into (N, H, W, C) `destination`, cropping any excess."""
    batch_size, height, width, channels = destination.shape
    tile_rows, tile_columns = math.ceil(height / TILE_SIZE), math.ceil(width / TILE_SIZE)
    blocks = tiles.view(batch_size, tile_rows, tile_columns, TILE_SIZE, TILE_SIZE, channels)
    blocks = blocks.transpose(2, 3)
    if height % TILE_SIZE or width % TILE_SIZE:
        padded_shape = batch_size, TILE_SIZE * tile_rows, TILE_SIZE * tile_columns, channels
        destination.copy_(blocks.reshape(padded_shape)[:, :height, :width])
    else:
        destination.view(blocks.shape).copy_(blocks)

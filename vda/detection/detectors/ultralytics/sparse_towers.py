"""Evaluating a YOLO's box tower at a few cells of a feature map, on a CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

KERNEL_SIZE = 3
# Patches lie side by side in strips, on which oneDNN is twice as fast as on single ones. Empirical.
PATCHES_PER_STRIP = 12
MIN_STRIP_COUNT = 2  # torch convolves a small batch of one by another, slower method

_OFFSETS = np.arange(KERNEL_SIZE) - KERNEL_SIZE // 2


def compute_at_cells(layers: Sequence[Any], feature_map: Tensor, cells: NDArray[Any]) -> Tensor:
    """Return the (R, D) outputs of `layers` at R `cells`. Each cell of a layer is computed once.

    Args:
        layers: A chain of Ultralytics' `Conv` modules, with 3x3 kernels and zero padding.
        feature_map: The (C, H, W) input of the first layer.
        cells: (R,) row-major indices into the H x W grid.
    """
    if not layers:
        return feature_map.flatten(1).index_select(1, torch.from_numpy(cells)).T
    *earlier_layers, layer = layers
    height, width = feature_map.shape[1:]
    strip_count = max(MIN_STRIP_COUNT, -(-len(cells) // PATCHES_PER_STRIP))
    # Cells repeat to fill the strips. The axes are strip, kernel row, patch and kernel column.
    rows, columns = np.divmod(np.resize(cells, (strip_count, 1, PATCHES_PER_STRIP, 1)), width)
    rows, columns = rows + _OFFSETS[:, None, None], columns + _OFFSETS
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    neighbours = np.where(is_inside, rows * width + columns, -1).ravel()

    is_needed = np.zeros(height * width + 1, bool)  # the last entry, at -1, is the zero padding
    is_needed[neighbours] = is_needed[-1] = True
    inputs = compute_at_cells(earlier_layers, feature_map, np.flatnonzero(is_needed[:-1]))
    input_indices = torch.from_numpy((is_needed.cumsum() - 1)[neighbours])
    strips = F.pad(inputs, (0, 0, 0, 1)).contiguous().index_select(0, input_indices)
    strips = strips.view(strip_count, KERNEL_SIZE, -1, inputs.shape[1]).permute(0, 3, 1, 2)
    weight, bias = layer.conv.compute_folded_parameters()
    outputs = layer.act(layer.bn(F.conv2d(strips, weight, bias, KERNEL_SIZE)))
    return outputs.permute(0, 2, 3, 1).flatten(0, 2)[: len(cells)]

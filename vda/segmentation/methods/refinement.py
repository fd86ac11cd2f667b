"""Pixel-adaptive mask refinement (Araslanov and Roth 2020), which has no trained parameters."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

DILATIONS = 1, 2, 4, 8  # of the 3x3 neighbourhoods
TEMPERATURE = 0.1  # of the affinities, in local standard deviations; the paper's
MIN_DEVIATION = 1e-4


def refine_probabilities(probabilities: Tensor, pixels: Tensor, iteration_count: int) -> Tensor:
    """Replace each pixel's class probabilities by those of its neighbours of a similar colour.

    Args:
        probabilities: (C, H, W) class probabilities.
        pixels: The (3, H, W) image, from 0 to 1.
        iteration_count: The number of repetitions.
    """
    neighbours = torch.stack(_list_shifted_maps(pixels))
    deviations = MIN_DEVIATION + TEMPERATURE * neighbours.std(0)
    affinities = (-((neighbours - pixels).abs() / deviations).mean(1)).softmax(0)
    for _ in range(iteration_count):
        shifted_maps = _list_shifted_maps(probabilities)
        probabilities = torch.zeros_like(probabilities)
        for shifted_map, affinity in zip(shifted_maps, affinities, strict=True):
            probabilities.addcmul_(shifted_map, affinity)
    return probabilities


def _list_shifted_maps(maps: Tensor) -> list[Tensor]:
    """Return a view of the (C, H, W) `maps` for each neighbour's offset."""
    radius, (height, width) = max(DILATIONS), maps.shape[1:]
    padded = F.pad(maps, [radius] * 4, mode="replicate")
    return [
        padded.narrow(1, radius + y * dilation, height).narrow(2, radius + x * dilation, width)
        for dilation, y, x in product(DILATIONS, (-1, 0, 1), (-1, 0, 1))
        if y or x
    ]

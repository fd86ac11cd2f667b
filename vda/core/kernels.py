"""Differentiable kernel matrices whose bandwidth adapts to the scale of the features."""

import torch
from torch import Tensor

BANDWIDTH_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)  # multiples of the mean squared distance
MIN_BANDWIDTH = 1e-12  # avoids a division by zero if all features are equal


def compute_pairwise_squared_distances(features: Tensor) -> Tensor:
    """Return the (N, N) squared Euclidean distances between the rows of (N, D) `features`."""
    centred = features - features.mean(0)
    squared_norms = centred.square().sum(1)
    return (squared_norms[:, None] + squared_norms - 2 * centred @ centred.T).clamp(min=0)


def compute_gaussian_mixture_kernel(features: Tensor) -> Tensor:
    """Return the (N, N) multi-bandwidth Gaussian kernel matrix of (N, D) `features`.

    It is the mean of exp(-d^2 / (f m)) over f in BANDWIDTH_FACTORS, where d is the distance of a
    pair and m is the mean of d^2 over pairs of different rows. No gradient flows through m.
    """
    squared_distances = compute_pairwise_squared_distances(features)
    pair_count = len(features) * (len(features) - 1)
    bandwidth = (squared_distances.detach().sum() / pair_count).clamp(min=MIN_BANDWIDTH)
    kernels = [torch.exp(squared_distances / (-factor * bandwidth)) for factor in BANDWIDTH_FACTORS]
    return torch.stack(kernels).mean(0)

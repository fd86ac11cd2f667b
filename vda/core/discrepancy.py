"""Differentiable distances between a source and a target sample of feature vectors."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from vda.core.kernels import compute_gaussian_mixture_kernel


def compute_mmd(source: Tensor, target: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy (MMD) of (N, D) `source` and (M, D) `target`.

    This is the biased estimate of Gretton et al. 2012, with a mixture of Gaussian kernels.
    """
    return compute_joint_mmd([source], [target])


def compute_joint_mmd(source: Sequence[Tensor], target: Sequence[Tensor]) -> Tensor:
    """Return the squared MMD under the product of several layers' kernels (Long et al. 2017).

    Args:
        source: The (N, D_layer) source features of each layer.
        target: The (M, D_layer) target features of the same layers.
    """
    layer_kernels = [
        compute_gaussian_mixture_kernel(torch.cat(layer_features))
        for layer_features in zip(source, target, strict=True)
    ]
    kernel = reduce(torch.mul, layer_kernels)
    source_count = len(source[0])
    within_source = kernel[:source_count, :source_count].mean()
    within_target = kernel[source_count:, source_count:].mean()
    return within_source + within_target - 2 * kernel[:source_count, source_count:].mean()


def compute_coral_loss(source: Tensor, target: Tensor) -> Tensor:
    """Return the Deep CORAL loss of (N, D) `source` and (M, D) `target` (Sun and Saenko 2016).

    It is |C_source - C_target|^2 / (4 D^2), where C is a covariance matrix.
    """
    return (_compute_covariance(source) - _compute_covariance(target)).square().mean() / 4


def _compute_covariance(features: Tensor) -> Tensor:
    # torch.cov would synchronize with the device.
    centred = features - features.mean(0)
    return centred.T @ centred / (len(features) - 1)

"""Adapt the batch norm statistics of a detector's first layers (Schneider et al. 2020)."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from vda.data.batches import batch_images
from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.engine.acceleration.layers import FrozenNorm


class _StopForward(Exception):
    """Ends a forward pass at the first layer that is not adapted."""


@torch.no_grad()
def adapt_norm_statistics(
    detector: Detector, images: Sequence[ImageArray], max_stride: int, momentum: float
) -> int:
    """Move the statistics of `detector`'s early norm layers towards those of `images`, in place.

    Each layer is measured on the outputs of the layers that have already been adapted.

    Args:
        detector: The model to modify.
        images: (H, W, 3) images, which form one batch.
        max_stride: The largest output stride of an adapted layer.
        momentum: The weight of the statistics of `images`, from 0 to 1.

    Returns:
        The number of adapted layers, which is 0 for a backbone without batch norm.
    """
    resized = [detector.preprocessing.resize(image, detector.device) for image in images]
    # Crop to a common size, because padding would enter the statistics.
    multiple = detector.size_multiple
    height, width = (min(image.shape[axis] for image in resized) for axis in (1, 2))
    height, width = (side // multiple * multiple or side for side in (height, width))
    batch = batch_images([image[:, :height, :width] for image in resized], multiple)
    adapted: set[FrozenNorm] = set()

    def adapt_layer(norm: FrozenNorm, arguments: tuple[Tensor, ...]) -> Tensor:
        if arguments[0].shape[3] < width // max_stride or norm in adapted:
            raise _StopForward
        adapted.add(norm)
        return norm.update_statistics(arguments[0], momentum)

    with ExitStack() as hooks, suppress(_StopForward):
        for module in detector.modules():
            if isinstance(module, FrozenNorm):
                hooks.enter_context(module.register_forward_pre_hook(adapt_layer))
        detector.encode(batch)
    return len(adapted)

"""Losses between coarse logits and full-resolution labels.

Each equals the loss of the logits upsampled to the labels by repetition, but costs only one pass
over the labels: they are counted in each cell of the logits' grid, and never interpolated.
"""

import torch
from torch import Tensor

from vda.segmentation.models.base import resize_maps

MAX_LOSS_STRIDE = 4  # coarser logits are first upsampled bilinearly to this stride


def count_labels(
    labels: Tensor, class_count: int, size: tuple[int, int], weights: Tensor | None = None
) -> Tensor:
    """Return the (N, h, w, `class_count`) histogram of `labels` in each cell of a grid.

    Args:
        labels: (N, H, W) class indices. Larger values are ignored.
        class_count: The number of classes.
        size: The grid's (h, w).
        weights: The (N, H, W) weight of each pixel; by default, 1.
    """
    batch_size, height, width = labels.shape
    rows = torch.arange(height, device=labels.device) * size[0] // height
    columns = torch.arange(width, device=labels.device) * size[1] // width
    offsets = (rows[:, None] * size[1] + columns) * (class_count + 1)
    indices = (offsets + labels.clamp(max=class_count)).flatten(1)
    counts = torch.zeros(batch_size, size[0] * size[1] * (class_count + 1), device=labels.device)
    values = counts.new_ones(()).expand_as(indices) if weights is None else weights.flatten(1)
    return counts.scatter_add_(1, indices, values).view(batch_size, *size, -1)[..., :-1]


def compute_segmentation_loss(
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor,
    jaccard_weight: float = 0,
    pixel_weights: Tensor | None = None,
) -> Tensor:
    """Return the weighted cross-entropy per pixel, plus a multiple of the soft Jaccard loss.

    Args:
        logits: (N, C, h, w) logits.
        labels: (N, H, W) class indices. Larger values are ignored, but count as pixels.
        class_weights: The (C,) weights of the cross-entropy.
        jaccard_weight: The factor of one minus the mean soft IoU of the classes in `labels`.
        pixel_weights: The (N, H, W) weight of each pixel in both losses; by default, 1.
    """
    height, width = labels.shape[1:]
    size = (
        max(logits.shape[2], height // MAX_LOSS_STRIDE),
        max(logits.shape[3], width // MAX_LOSS_STRIDE),
    )
    log_probabilities = resize_maps(logits.float(), size).permute(0, 2, 3, 1).log_softmax(-1)
    counts = count_labels(labels, len(class_weights), size, pixel_weights)
    cell_axes = 0, 1, 2
    loss = -((log_probabilities * counts).sum(cell_axes) * class_weights).sum() / labels.numel()
    if jaccard_weight:
        probabilities = log_probabilities.exp()
        intersections = (probabilities * counts).sum(cell_axes)
        label_areas = counts.sum(cell_axes)
        predicted_areas = (probabilities * counts.sum(-1, keepdim=True)).sum(cell_axes)
        ious = intersections / (label_areas + predicted_areas - intersections).clamp(min=1)
        is_present = label_areas > 0
        loss = loss + jaccard_weight * ((1 - ious) * is_present).sum() / is_present.sum().clamp(
            min=1
        )
    return loss


def compute_class_weights(frequencies: Tensor, exponent: float) -> Tensor:
    """Return `frequencies ** -exponent`, scaled so that the mean weight of a pixel is 1."""
    weights = frequencies**-exponent
    return weights / (weights * frequencies).sum()

"""Converting coarse class scores to a label map at an image's full size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vda.data.segmentation.encoding import LabelMap

MAX_INTERPOLATED_VALUES = 2**22  # scores that are held at once


def convert_to_labels(scores: Tensor, width: int, height: int) -> LabelMap:
    """Return the argmax of (classes, h, w) `scores`, resized bilinearly to `width` and `height`.

    A pixel's scores are a weighted mean of four cells. If one class is highest in all four, it is
    highest in the mean too. So only the pixels at class boundaries are interpolated.
    """
    class_count, row_count, column_count = scores.shape
    cell_scores = F.pad(scores, (0, 1, 0, 1), "replicate").permute(1, 2, 0).contiguous()
    cell_labels = cell_scores.argmax(2).byte()
    corner_labels = cell_labels.unfold(0, 2, 1).unfold(1, 2, 1).flatten(2)
    is_boundary = (corner_labels != corner_labels[..., :1]).any(2)

    rows, y_weights = _locate_pixels(height, row_count, scores.device)
    columns, x_weights = _locate_pixels(width, column_count, scores.device)
    labels = cell_labels[:, columns].index_select(0, rows)
    boundary_pixels = is_boundary[:, columns].index_select(0, rows).nonzero()
    row_stride = column_count + 1
    corner_offsets = rows.new_tensor([0, 1, row_stride, row_stride + 1])
    for pixels in boundary_pixels.split(max(1, MAX_INTERPOLATED_VALUES // class_count)):
        y, x = pixels.T
        indices = (rows[y] * row_stride + columns[x])[:, None] + corner_offsets
        weights = (y_weights[y, :, None] * x_weights[x, None]).flatten(1)
        pixel_scores = F.embedding_bag(
            indices, cell_scores.flatten(0, 1), mode="sum", per_sample_weights=weights
        )
        labels[y, x] = pixel_scores.max(1).indices.byte()
    return labels.cpu().numpy()


def _locate_pixels(count: int, cell_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the first of two cells for each of `count` pixels, and their (count, 2) weights."""
    positions = ((torch.arange(count, device=device) + 0.5) * (cell_count / count) - 0.5).relu()
    fractions = positions.frac()
    return positions.long(), torch.stack([1 - fractions, fractions], 1)

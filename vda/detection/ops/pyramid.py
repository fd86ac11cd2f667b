"""RoIAlign and patch extraction on a feature pyramid that is flattened into one matrix."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vda.engine.acceleration.cuda_graphs import get_device_constant


class _RoIs(NamedTuple):
    """R boxes in the coordinates of their feature maps, and the layout of those maps."""

    top_left: Tensor  # (R, 2)
    sizes: Tensor  # (R, 2)
    row_offsets: Tensor  # (R,) the first row of each box's map in `FlatPyramid.rows`
    map_widths: Tensor  # (R,)
    map_heights: Tensor  # (R,)

    def compute_bin_taps(
        self, output_size: int, sample_counts: Sequence[int], merge_taps: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the (R * output_size ** 2, taps) row indices and weights that each bin sums.

        `sample_counts` are the samples per bin along x and y.
        """
        (x_indices, x_weights), (y_indices, y_weights) = (
            _compute_axis_taps(
                self.top_left[:, axis],
                self.sizes[:, axis],
                map_sizes,
                output_size,
                sample_counts[axis],
                merge_taps,
            )
            for axis, map_sizes in enumerate((self.map_widths, self.map_heights))
        )
        line_offsets = self.row_offsets[:, None, None] + y_indices * self.map_widths[:, None, None]
        # Outer products, with the axes (box, y bin, x bin, y tap, x tap).
        indices = line_offsets[:, :, None, :, None] + x_indices[:, None, :, None, :]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
        return indices.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2)


class FlatPyramid:
    """A feature pyramid as a matrix with one row per cell, ordered by level, image, y and x.

    Args:
        feature_maps: (N, C, H, W) for each level, finest first.
        strides: The stride of each level.
    """

    def __init__(self, feature_maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        image_count, channels = feature_maps[0].shape[:2]
        rows = torch.cat(
            [level.permute(0, 2, 3, 1).reshape(-1, channels) for level in feature_maps]
        )
        self.rows = rows.float() if rows.requires_grad else rows  # accumulate gradients in float32
        cell_counts = (level.shape[2] * level.shape[3] for level in feature_maps)
        cell_offsets = accumulate(cell_counts, initial=0)
        layout = tuple(
            (cell_offset, *level.shape[2:], stride)
            for cell_offset, level, stride in zip(cell_offsets, feature_maps, strides, strict=False)
        )
        layout_tensor = get_device_constant(layout, rows, torch.int64)
        # One entry per level. `cell_offsets` counts the cells of one image on the finer levels.
        self.cell_offsets, self.heights, self.widths, self.strides = layout_tensor.T.contiguous()
        self.image_indices = torch.arange(image_count, device=self.rows.device)[:, None]

    def roi_align(
        self, boxes: Tensor, levels: Tensor, output_size: int, sampling_ratio: int, aligned: bool
    ) -> Tensor:
        """Compute torchvision's `roi_align`, with each box pooled from its assigned level.

        Each bin is a weighted sum of rows, so one `embedding_bag` call serves all levels.

        Args:
            boxes: (N, R, 4) in image pixels.
            levels: (N, R) level indices.
            output_size: The number of bins along each axis.
            sampling_ratio: Samples per bin along each axis. 0 takes one per cell, which copies
                the box sizes to the host.
            aligned: Whether to shift the boxes by half a cell, as ROIAlignV2 does.

        Returns:
            (N * R, C, output_size, output_size) features.
        """
        boxes = (boxes / self.strides[levels][..., None] - aligned / 2).flatten(0, 1)
        rois = _RoIs(
            top_left=boxes[:, :2],
            sizes=(boxes[:, 2:] - boxes[:, :2]).clamp(min=0 if aligned else 1),
            row_offsets=self._compute_row_offsets(levels).flatten(),
            map_widths=self.widths[levels].flatten(),
            map_heights=self.heights[levels].flatten(),
        )
        if sampling_ratio:
            sample_counts = sampling_ratio, sampling_ratio
            indices, weights = rois.compute_bin_taps(output_size, sample_counts, merge_taps=False)
            bins = self._sum_rows(indices, weights)
        else:
            bins = self._pool_with_adaptive_sampling(rois, output_size)
        return bins.view(-1, output_size, output_size, self.rows.shape[1]).permute(0, 3, 1, 2)

    def extract_patches(self, cell_indices: Tensor, radius: int) -> tuple[Tensor, Tensor]:
        """Extract the square patch of side P = 2 * `radius` + 1 around each cell.

        Args:
            cell_indices: (N, S) indices into each image's cells, concatenated over the levels.
            radius: In cells.

        Returns:
            (N * S, P, P, C) features, and an (N * S, P, P, 1) mask that is false outside the map.
        """
        levels = torch.searchsorted(self.cell_offsets, cell_indices, right=True) - 1
        cell_indices = cell_indices - self.cell_offsets[levels]
        heights, widths = self.heights[levels][..., None], self.widths[levels][..., None]
        offsets = torch.arange(-radius, radius + 1, device=cell_indices.device)
        y = cell_indices[..., None] // widths + offsets
        x = cell_indices[..., None] % widths + offsets
        is_valid_y, is_valid_x = (y >= 0) & (y < heights), (x >= 0) & (x < widths)
        valid_mask = is_valid_y[..., None] & is_valid_x[..., None, :]
        line_offsets = self._compute_row_offsets(levels)[..., None] + y * widths
        row_indices = line_offsets[..., None] + x[..., None, :]
        patches = F.embedding((row_indices * valid_mask).flatten(0, 1), self.rows)
        return patches, valid_mask.flatten(0, 1)[..., None]

    def _pool_with_adaptive_sampling(self, rois: _RoIs, output_size: int) -> Tensor:
        """Pool with one sample per cell. Boxes are grouped by their (x, y) sample counts."""
        sample_counts = (rois.sizes / output_size).nan_to_num().ceil().long()
        unique_counts, group_ids, group_sizes = sample_counts.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        order = group_ids.argsort()
        groups = zip(order.split(group_sizes.tolist()), unique_counts.tolist(), strict=True)
        row_indices, row_weights, tap_counts = [], [], []
        for box_indices, counts in groups:
            group = _RoIs(*(field[box_indices] for field in rois))
            indices, weights = group.compute_bin_taps(output_size, counts, merge_taps=True)
            row_indices.append(indices.flatten())
            row_weights.append(weights.flatten())
            tap_counts.append(indices.new_full([len(indices)], indices.shape[1]))
        taps_per_bin = torch.cat(tap_counts)
        bin_offsets = taps_per_bin.cumsum(0) - taps_per_bin
        bins = self._sum_rows(torch.cat(row_indices), torch.cat(row_weights), bin_offsets)
        return bins.view(len(order), -1).index_select(0, order.argsort())

    def _sum_rows(self, indices: Tensor, weights: Tensor, offsets: Tensor | None = None) -> Tensor:
        weights = weights.to(self.rows.dtype)
        return F.embedding_bag(indices, self.rows, offsets, mode="sum", per_sample_weights=weights)

    def _compute_row_offsets(self, levels: Tensor) -> Tensor:
        """Return the first row of the feature map of each image at its (N, K) `levels`."""
        cells_per_map = (self.heights * self.widths)[levels]
        level_offsets = self.cell_offsets[levels] * len(self.image_indices)
        return level_offsets + self.image_indices * cells_per_map


def _compute_axis_taps(
    starts: Tensor,
    lengths: Tensor,
    map_sizes: Tensor,
    output_size: int,
    sample_count: int,
    merge_taps: bool,
) -> tuple[Tensor, Tensor]:
    """Compute the linear interpolation taps of RoIAlign along one axis.

    Args:
        starts: (R,) box starts, in cells.
        lengths: (R,) box lengths, in cells.
        map_sizes: (R,) lengths of the boxes' feature maps.
        output_size: The number of bins.
        sample_count: Samples per bin.
        merge_taps: Whether to merge taps on the same cell. It requires that adjacent samples are
            at most one cell apart, and leaves `sample_count` + 1 taps of 2 * `sample_count`.

    Returns:
        Cell indices and weights, each (R, output_size, taps).
    """
    point_count = output_size * sample_count
    fractions = (torch.arange(point_count, device=starts.device) + 0.5) / point_count
    points = starts[:, None] + fractions * lengths[:, None]
    last_cells = map_sizes[:, None] - 1
    valid_mask = (points >= -1) & (points <= last_cells + 1)
    points = points.nan_to_num().clamp(min=0).minimum(last_cells)

    lower_cells = points.long()
    upper_cells = (lower_cells + 1).minimum(last_cells)
    upper_weights = points - lower_cells
    shape = len(starts), output_size, 2 * sample_count
    cells = torch.stack([lower_cells, upper_cells], -1).view(shape)
    weights = torch.stack([1 - upper_weights, upper_weights], -1)
    weights = (weights * (valid_mask / sample_count)[..., None]).view(shape)
    if not merge_taps or sample_count < 2:
        return cells, weights

    first_cells = cells[..., :1]
    merged_weights = weights.new_zeros(len(starts), output_size, sample_count + 1)
    merged_weights.scatter_add_(2, (cells - first_cells).clamp(max=sample_count), weights)
    merged_cells = first_cells + torch.arange(sample_count + 1, device=starts.device)
    return merged_cells.minimum(last_cells[..., None]), merged_weights

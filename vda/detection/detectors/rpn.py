"""A region proposal network (RPN) that computes gradients only at the sampled anchors.

Proposals need the head's output at every anchor, but no gradient. The loss needs gradients, but
only at the sampled anchors, so the head runs a second time on the patches around those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.detection.ops.anchors import AnchorGenerator
from vda.detection.ops.boxes import (
    BoxCoder,
    apply_batched_nms,
    batched_gather,
    clip_boxes,
    compute_box_sizes,
    select_topk,
)
from vda.detection.ops.matching import BalancedSampler
from vda.detection.ops.pyramid import FlatPyramid

OUTPUTS_PER_ANCHOR = 5  # one objectness logit and four deltas


@dataclass(frozen=True)
class RegionProposalNetwork:
    """References to the layers of a framework's RPN, with its settings."""

    tower: nn.Module  # 3x3 convolutions, each followed by a ReLU
    objectness: Any  # a 1x1 convolution
    deltas: Any  # a 1x1 convolution
    anchor_generator: AnchorGenerator
    sampler: BalancedSampler
    box_coder: BoxCoder
    pre_nms_topk: tuple[int, int]  # per level: (in inference, in training)
    post_nms_topk: tuple[int, int]  # per image: (in inference, in training)
    nms_threshold: float
    min_box_size: float
    score_threshold: float = 0.0
    objectness_loss_weight: float = 1.0
    # Anchors that extend beyond the image by more pixels than this are not sampled.
    boundary_threshold: float | None = None

    def decode_top_anchors(
        self, feature_maps: list[Tensor], anchors: list[Tensor], image_sizes: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run the head densely, and decode the `pre_nms_topk` anchors of each level.

        Args:
            feature_maps: (N, C, H, W) for each level.
            anchors: (H * W * A, 4) for each level.
            image_sizes: (N, 2) widths and heights, to which the boxes are clipped.
            training: Selects the value of `pre_nms_topk`.

        Returns:
            (N, K, 4) boxes, and their (N, K) objectness logits, level indices and valid mask.
        """
        weight, bias = self._fuse_output_layers()
        per_level = []
        for level, (features, level_anchors) in enumerate(zip(feature_maps, anchors, strict=True)):
            outputs = F.conv2d(self.tower(features), weight[..., None, None], bias)
            outputs = outputs.permute(0, 2, 3, 1)
            outputs = outputs.reshape(image_sizes.shape[0], -1, OUTPUTS_PER_ANCHOR)
            logits, indices = select_topk(outputs[..., 0].float(), self.pre_nms_topk[training])
            deltas = batched_gather(outputs, indices)[..., 1:].float()
            boxes = self.box_coder.decode(deltas, level_anchors[indices])
            per_level.append((logits, boxes, torch.full_like(indices, level)))
        logits, boxes, levels = (torch.cat(field, 1) for field in zip(*per_level, strict=True))
        boxes = clip_boxes(boxes, image_sizes)
        is_large_enough = compute_box_sizes(boxes).amin(-1) >= self.min_box_size
        valid_mask = is_large_enough & (logits.sigmoid() >= self.score_threshold)
        return boxes, logits, levels, valid_mask

    def select_proposals(
        self, top_anchors: Sequence[Tensor], training: bool
    ) -> tuple[Tensor, Tensor]:
        """Apply per-level NMS to `top_anchors`, the result of `decode_top_anchors`.

        Returns:
            (N, P, 4) proposals by descending objectness, and their (N, P) valid mask. P is at most
            the value of `post_nms_topk` that `training` selects.
        """
        boxes, logits, levels, valid_mask = top_anchors
        keep_indices, keep_valid_mask = apply_batched_nms(
            boxes, logits, levels, valid_mask, self.nms_threshold, self.post_nms_topk[training]
        )
        return batched_gather(boxes, keep_indices), keep_valid_mask

    def find_valid_anchors(self, anchors: Tensor, image_sizes: Tensor) -> Tensor:
        """Return the (N, A) mask of the (N, A, 4) `anchors` that the loss may sample."""
        if self.boundary_threshold is None:
            return anchors.new_ones(anchors.shape[:2], dtype=torch.bool)
        top_left_inside = anchors[..., :2] >= -self.boundary_threshold
        bottom_right_inside = anchors[..., 2:] < image_sizes[:, None] + self.boundary_threshold
        return (top_left_inside & bottom_right_inside).all(-1)

    def score_anchors(self, pyramid: FlatPyramid, anchor_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, S) objectness logits and (N, S, 4) deltas for the (N, S) `anchor_indices`."""
        anchors_per_cell = self.objectness.out_channels
        convolutions = [layer for layer in self.tower.modules() if isinstance(layer, nn.Conv2d)]
        patches, valid_mask = pyramid.extract_patches(
            anchor_indices // anchors_per_cell, radius=len(convolutions)
        )
        # Each 3x3 convolution runs as im2col and a matrix product, and shrinks the patch by 2.
        for convolution in convolutions:
            patches = patches * valid_mask  # reproduces the dense head's zero padding
            windows = patches.unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3).flatten(3)
            weight = convolution.weight.permute(0, 2, 3, 1).flatten(1)
            patches = F.linear(windows, weight, convolution.bias).relu()
            valid_mask = valid_mask[:, 1:-1, 1:-1]
        outputs = F.linear(patches.flatten(1), *self._fuse_output_layers())
        outputs = outputs.view(*anchor_indices.shape, anchors_per_cell, OUTPUTS_PER_ANCHOR).float()
        indices_in_cell = anchor_indices % anchors_per_cell
        outputs = outputs.take_along_dim(indices_in_cell[..., None, None], 2)[:, :, 0]
        return outputs[..., 0], outputs[..., 1:]

    def _fuse_output_layers(self) -> tuple[Tensor, Tensor]:
        """Return one (A * 5, C) weight and (A * 5,) bias for `objectness` and `deltas` together."""
        anchors_per_cell = self.objectness.out_channels
        weights = (
            self.objectness.weight.reshape(anchors_per_cell, 1, -1),
            self.deltas.weight.reshape(anchors_per_cell, 4, -1),
        )
        biases = (
            self.objectness.bias.view(anchors_per_cell, 1),
            self.deltas.bias.view(anchors_per_cell, 4),
        )
        return torch.cat(weights, 1).flatten(0, 1), torch.cat(biases, 1).flatten()

"""Box arithmetic, box regression and NMS on padded (N, K, 4) batches of x1 y1 x2 y2 boxes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops
from torchvision.ops import batched_nms

from vda.data.batches import PADDING_LABEL, Detections
from vda.engine.acceleration.cuda_graphs import get_device_constant

# The limit on a decoded log scale: detectron2's `scale_clamp`, torchvision's `bbox_xform_clip`.
SCALE_CLAMP = math.log(1000 / 16)
# Above this many boxes, torchvision's `batched_nms` on a GPU falls back to one call per group.
MAX_BOXES_PER_NMS_CALL = 25_000
# Empirical lower bounds that keep the results finite for the empty boxes of padding rows.
MIN_ENCODED_SIZE = 1e-3
MIN_IOU_LOSS_SIZE = 1e-2
IOU_EPSILON = 1e-7  # as in torchvision's IoU losses


def compute_box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights of (..., 4) `boxes`."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_centres(boxes: Tensor) -> Tensor:
    """Return the (..., 2) centres of (..., 4) `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_box_areas(boxes: Tensor) -> Tensor:
    """Return the (...) areas of (..., 4) `boxes`."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_pairwise_intersections(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the (G, K) intersection areas of (G, 4) `boxes1` and (K, 4) `boxes2`."""
    rows = boxes1.T[:, :, None]  # (4, G, 1)
    columns = boxes2.T.contiguous()[:, None]  # (4, 1, K)
    widths = rows[2].minimum(columns[2]).sub_(rows[0].maximum(columns[0])).clamp_(min=0)
    heights = rows[3].minimum(columns[3]).sub_(rows[1].maximum(columns[1])).clamp_(min=0)
    return widths.mul_(heights)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip (N, K, 4) `boxes` to the (N, 2) widths and heights in `image_sizes`."""
    return boxes.clamp(min=0).minimum(image_sizes.repeat(1, 2)[:, None])


def batched_gather(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[n, indices[n, s]]` for (N, K, ...) `values` and (N, S) `indices`."""
    image_indices = torch.arange(values.shape[0], device=values.device)[:, None]
    return values[image_indices, indices]


@dataclass(frozen=True)
class BoxCoder:
    """R-CNN's box parameterization (dx, dy, dw, dh), with its regression loss.

    All tensors are (..., 4). Reference boxes are anchors or proposals.
    """

    weights: tuple[float, ...]  # of dx, dy, dw and dh
    loss_type: str = "smooth_l1"  # or a key of IOU_LOSSES
    smooth_l1_beta: float = 0.0
    loss_weight: float = 1.0

    def encode(self, boxes: Tensor, reference_boxes: Tensor) -> Tensor:
        """Return the deltas from `reference_boxes` to `boxes`, finite even for empty boxes."""
        sizes = compute_box_sizes(boxes).clamp(min=MIN_ENCODED_SIZE)
        reference_sizes = compute_box_sizes(reference_boxes).clamp(min=MIN_ENCODED_SIZE)
        centres = boxes[..., :2] + sizes / 2
        shifts = (centres - reference_boxes[..., :2] - reference_sizes / 2) / reference_sizes
        deltas = torch.cat([shifts, (sizes / reference_sizes).log()], -1)
        return deltas * get_device_constant(self.weights, shifts)

    def decode(self, deltas: Tensor, reference_boxes: Tensor) -> Tensor:
        """Apply `deltas` to `reference_boxes` and return the resulting boxes."""
        reference_sizes = compute_box_sizes(reference_boxes)
        deltas = deltas / get_device_constant(self.weights, deltas)
        centres = reference_boxes[..., :2] + reference_sizes * (0.5 + deltas[..., :2])
        half_sizes = reference_sizes * deltas[..., 2:].clamp(max=SCALE_CLAMP).exp() / 2
        return torch.cat([centres - half_sizes, centres + half_sizes], -1)

    def compute_loss(self, deltas: Tensor, reference_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        """Return the (...) unreduced loss of `deltas` from `reference_boxes` to `target_boxes`."""
        if self.loss_type in IOU_LOSSES:
            losses = IOU_LOSSES[self.loss_type](self.decode(deltas, reference_boxes), target_boxes)
        else:
            target_deltas = self.encode(target_boxes, reference_boxes)
            losses = F.smooth_l1_loss(
                deltas, target_deltas, beta=self.smooth_l1_beta, reduction="none"
            ).sum(-1)
        return losses * self.loss_weight


def compute_iou_and_giou(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and generalized IoU (Rezatofighi et al. 2019) of `boxes1` and `boxes2`.

    The inputs are (..., 4) and broadcast together. Both results are (...).
    """
    minima, maxima = boxes1.minimum(boxes2), boxes1.maximum(boxes2)
    widths, heights = (minima[..., 2:] - maxima[..., :2]).clamp(min=0).unbind(-1)
    enclosing_areas = (maxima[..., 2] - minima[..., 0]) * (maxima[..., 3] - minima[..., 1])
    unions = compute_box_areas(boxes1) + compute_box_areas(boxes2) - widths * heights
    iou = widths * heights / (unions + IOU_EPSILON)
    return iou, iou - (enclosing_areas - unions) / (enclosing_areas + IOU_EPSILON)


def _expand_empty_boxes(boxes: Tensor) -> Tensor:
    """Give `boxes` a minimum size. Padding rows are empty, so their aspect ratio would be NaN."""
    top_left = boxes[..., :2]
    return torch.cat([top_left, boxes[..., 2:].maximum(boxes[..., :2] + MIN_IOU_LOSS_SIZE)], -1)


# Unreduced losses of (predicted boxes, target boxes), by detectron2's BBOX_REG_LOSS_TYPE.
IOU_LOSSES = {
    "giou": lambda boxes, targets: 1 - compute_iou_and_giou(boxes, targets)[1],
    "diou": lambda boxes, targets: ops.distance_box_iou_loss(boxes, _expand_empty_boxes(targets)),
    "ciou": lambda boxes, targets: ops.complete_box_iou_loss(
        _expand_empty_boxes(boxes), _expand_empty_boxes(targets)
    ),
}


def select_topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the largest min(`k`, K) entries in each row of (N, K) `values`, and their indices."""
    return values.topk(torch.sym_min(k, values.shape[1]))


def select_top_vectors(vectors: Tensor, scores: Tensor, count: int) -> Tensor:
    """Return the (N, `count`, D) of (N, K, D) `vectors` with the highest (N, K) `scores`.

    If K < `count`, vectors are repeated.
    """
    _, indices = select_topk(scores, count)
    cyclic_ranks = torch.arange(count, device=indices.device) % indices.shape[1]
    return batched_gather(vectors, indices[:, cyclic_ranks])


def postprocess_detections(
    candidates: Detections, valid_mask: Tensor, nms_threshold: float, max_detections: int
) -> Detections:
    """Apply per-class NMS.

    Args:
        candidates: K scored boxes per image.
        valid_mask: (N, K) false for candidates to discard.
        nms_threshold: The IoU above which the lower-scoring box is suppressed.
        max_detections: The limit per image.

    Returns:
        The remaining detections by descending score, padded with `PADDING_LABEL` and score 0.
    """
    boxes, labels, scores = candidates
    keep_indices, keep_valid_mask = apply_batched_nms(
        boxes, scores, labels, valid_mask, nms_threshold, max_detections
    )
    return Detections(
        batched_gather(boxes, keep_indices),
        batched_gather(labels, keep_indices).where(keep_valid_mask, PADDING_LABEL),
        batched_gather(scores, keep_indices).where(keep_valid_mask, 0),
    )


def apply_batched_nms(
    boxes: Tensor,
    scores: Tensor,
    group_ids: Tensor,
    valid_mask: Tensor,
    nms_threshold: float,
    topk: int,
) -> tuple[Tensor, Tensor]:
    """Apply NMS separately to each group of each image.

    This is the only host-device synchronization in a training step.

    Args:
        boxes: (N, K, 4).
        scores: (N, K).
        group_ids: (N, K) classes or pyramid levels.
        valid_mask: (N, K) false for boxes to discard.
        nms_threshold: The IoU above which the lower-scoring box is suppressed.
        topk: The maximum number of boxes to keep per image.

    Returns:
        (N, min(`topk`, K)) indices by descending score, and a mask that is false for padding.
    """
    scores = scores.masked_fill(~valid_mask, -math.inf)  # so that they suppress no valid box
    if torch.compiler.is_exporting():
        # An exported graph cannot loop over groups, so offset them until they cannot overlap.
        boxes = boxes.where(valid_mask[..., None], 0)  # OpenVINO pools NaN from an empty box
        offset_boxes = boxes + group_ids[..., None] * (boxes.max() - boxes.min() + 1)
        keep_mask = compute_exported_nms_mask(offset_boxes, scores, nms_threshold, topk)
    else:
        keep_mask = _compute_nms_keep_mask(boxes, scores, group_ids, valid_mask, nms_threshold)
    top_scores, keep_indices = select_topk(scores.masked_fill(~keep_mask, -math.inf), topk)
    return keep_indices, top_scores > -math.inf


@torch.library.custom_op("vda::nms_mask", mutates_args=())
def compute_exported_nms_mask(
    boxes: Tensor, scores: Tensor, nms_threshold: float, topk: int
) -> Tensor:
    """Return the (N, K) mask of the `topk` best `boxes` per image that class-agnostic NMS keeps.

    It is a custom operator so that an export can translate it to ONNX's batched NMS.
    """
    keep_mask = torch.zeros_like(scores, dtype=torch.bool)
    for image_mask, image_boxes, image_scores in zip(keep_mask, boxes, scores, strict=True):
        image_mask[ops.nms(image_boxes, image_scores, nms_threshold)[:topk]] = True
    return keep_mask


compute_exported_nms_mask.register_fake(
    lambda boxes, scores, nms_threshold, topk: torch.empty_like(scores, dtype=torch.bool)
)


def _compute_nms_keep_mask(
    boxes: Tensor, scores: Tensor, group_ids: Tensor, valid_mask: Tensor, nms_threshold: float
) -> Tensor:
    """Return the (N, K) mask of the boxes that are not suppressed."""
    image_count, boxes_per_image = scores.shape
    device = scores.device
    # Make the group ids unique across images, so that one NMS call serves several images.
    group_ids = group_ids * image_count + torch.arange(image_count, device=device)[:, None]
    keep_mask = torch.zeros(image_count * boxes_per_image, dtype=torch.bool, device=device)
    boxes, scores, group_ids = boxes.flatten(0, 1), scores.flatten(), group_ids.flatten()

    images_per_call = max(1, MAX_BOXES_PER_NMS_CALL // boxes_per_image)
    all_indices = torch.arange(image_count * boxes_per_image, device=device)
    for indices in all_indices.split(images_per_call * boxes_per_image):
        if scores.is_cpu:  # on a GPU, dropping the invalid boxes would synchronize
            indices = indices[valid_mask.flatten()[indices]]
        keep_indices = batched_nms(
            boxes[indices], scores[indices], group_ids[indices], nms_threshold
        )
        keep_mask.index_fill_(0, indices[keep_indices], True)
    return keep_mask.view_as(valid_mask)

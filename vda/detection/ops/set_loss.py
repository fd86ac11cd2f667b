"""DETR's set prediction loss (Carion et al. 2020), with Hungarian matching."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, sigmoid_focal_loss

from vda.data.batches import Targets, copy_to_device
from vda.detection.ops.boxes import (
    batched_gather,
    compute_box_areas,
    compute_iou_and_giou,
    compute_pairwise_intersections,
)
from vda.detection.ops.matching import find_ignored_candidates

TermWeights = tuple[float, float, float]  # of the classification, L1 and GIoU terms

# Replaces NaN and infinite matching costs, which `linear_sum_assignment` can reject.
NON_FINITE_COST = 1e6
EPSILON = 1e-6
MIN_IOU_AWARE_TARGET = 0.01  # LW-DETR's lower limit on a matched query's target score


@dataclass(frozen=True)
class SetCriterion:
    """Matches queries to targets one to one, and computes the losses of the matched pairs.

    An unmatched query inside an ignore region has no loss.
    """

    class_loss_type: Literal["softmax", "focal", "varifocal", "matchability", "iou_aware"]
    cost_weights: TermWeights
    loss_weights: TermWeights
    background_weight: float = 1.0  # of the softmax loss: DETR's `eos_coef`
    focal_alpha: float = 0.25  # the defaults are those of Lin et al. 2017
    focal_gamma: float = 2.0
    # The alpha and gamma of a sigmoid model's matching cost. None uses softmax probabilities.
    focal_cost_parameters: tuple[float, float] | None = (0.25, 2.0)
    # Whether every layer's box losses use the union of all layers' matches, as in DEIM.
    shares_box_matches: bool = False

    def __call__(self, logits: Tensor, boxes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Compute the losses of Q queries in N images, summed over L decoder layers.

        Args:
            logits: (L, N, Q, classes). Softmax logits have one more column first: the background.
            boxes: (L, N, Q, 4) x1 y1 x2 y2, normalized by the image size.
            targets: The ground truth, with boxes normalized in the same way.

        Returns:
            The weighted scalar losses "class", "box" and "giou".
        """
        layer_count = len(logits)
        logits, boxes = logits.flatten(0, 1), boxes.flatten(0, 1)
        targets = Targets(*(torch.cat([field] * layer_count) for field in targets))
        matched_indices = self._match_queries(logits, boxes, targets)
        positive = matched_indices >= 0
        negative = ~positive & ~_find_ignored_queries(boxes.detach(), targets)
        target_boxes, labels, weights = (
            batched_gather(field, matched_indices) for field in targets
        )
        weights = weights * positive
        object_count = ((targets.labels >= 0).sum() / layer_count).clamp(min=1)
        iou, giou = compute_iou_and_giou(boxes, target_boxes)

        if self.class_loss_type == "softmax":
            class_losses = F.cross_entropy(logits.mT, (labels + 1) * positive, reduction="none")
            background_weights = self.background_weight * negative
            normalizer = ((positive + background_weights).sum() / layer_count).clamp(min=EPSILON)
            class_loss = (class_losses * (weights + background_weights)).sum() / normalizer
        else:
            class_ids = torch.arange(logits.shape[2], device=labels.device)
            one_hot = ((labels[..., None] == class_ids) & positive[..., None]).float()
            class_losses = self._compute_sigmoid_losses(logits, one_hot, iou.detach())
            class_loss = (class_losses.sum(2) * (weights + negative)).sum() / object_count
        if self.shares_box_matches:
            matched_indices = _merge_matches(matched_indices, layer_count, targets.labels.shape[1])
            target_boxes, _, weights = (batched_gather(field, matched_indices) for field in targets)
            weights = weights * (matched_indices >= 0)
            object_count = ((matched_indices >= 0).sum() / layer_count).clamp(min=1)
            _, giou = compute_iou_and_giou(boxes, target_boxes)
        losses = {
            "class": class_loss,
            "box": (_compute_l1_distances(boxes, target_boxes) * weights).sum() / object_count,
            "giou": ((1 - giou) * weights).sum() / object_count,
        }
        return {
            name: weight * loss
            for (name, loss), weight in zip(losses.items(), self.loss_weights, strict=True)
        }

    def _compute_sigmoid_losses(self, logits: Tensor, one_hot: Tensor, iou: Tensor) -> Tensor:
        if self.class_loss_type == "focal":
            return sigmoid_focal_loss(logits, one_hot, self.focal_alpha, self.focal_gamma)
        scores, iou = logits.detach().sigmoid(), iou[..., None]
        if self.class_loss_type == "iou_aware":
            # IoU-aware BCE (Cai et al. 2023). Its focal weights have a gradient.
            quality = scores**self.focal_alpha * iou ** (1 - self.focal_alpha)
            target_scores = one_hot * quality.clamp(min=MIN_IOU_AWARE_TARGET)
            weights = logits.sigmoid() ** self.focal_gamma * (1 - one_hot) + one_hot
            losses = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
            return weights * losses
        if self.class_loss_type == "matchability":  # Huang et al. 2025
            target_scores, positive_weights = one_hot * iou**self.focal_gamma, one_hot
        else:  # varifocal loss (Zhang et al. 2021)
            target_scores = positive_weights = one_hot * iou
        weights = self.focal_alpha * scores**self.focal_gamma * (1 - one_hot) + positive_weights
        return F.binary_cross_entropy_with_logits(logits, target_scores, weights, reduction="none")

    @torch.no_grad()
    def _match_queries(self, logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
        """Return the (N, Q) target index of each query, or -1. Synchronizes with the device."""
        query_boxes, target_boxes = boxes[:, :, None], targets.boxes[:, None]
        terms = (
            self._compute_class_costs(logits, targets.labels.clamp(min=0)[:, None]),
            _compute_l1_distances(query_boxes, target_boxes),
            -compute_iou_and_giou(query_boxes, target_boxes)[1],
        )
        weighted = [weight * term for weight, term in zip(self.cost_weights, terms, strict=True)]
        costs = torch.stack(weighted).sum(0)
        costs = costs.nan_to_num(NON_FINITE_COST, NON_FINITE_COST, NON_FINITE_COST)

        matched_indices = torch.full(logits.shape[:2], -1)
        is_object = (targets.labels >= 0).cpu()
        for image_index, cost_matrix in enumerate(costs.cpu()):
            object_indices = is_object[image_index].nonzero()[:, 0]
            query_indices, columns = linear_sum_assignment(cost_matrix[:, object_indices].numpy())
            matched_indices[image_index, query_indices] = object_indices[columns]
        return copy_to_device(matched_indices, logits.device)

    def _compute_class_costs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the (N, Q, G) cost of giving each query each of the (N, 1, G) `labels`."""
        if self.class_loss_type == "softmax":
            return -logits.softmax(2).take_along_dim(labels + 1, 2)
        if self.focal_cost_parameters is None:
            return -logits.softmax(2).take_along_dim(labels, 2)
        alpha, gamma = self.focal_cost_parameters
        logits = logits.take_along_dim(labels, 2)
        positive_costs = sigmoid_focal_loss(logits, torch.ones_like(logits), alpha, gamma)
        negative_costs = sigmoid_focal_loss(logits, torch.zeros_like(logits), alpha, gamma)
        return positive_costs - negative_costs


def _merge_matches(matched_indices: Tensor, layer_count: int, target_count: int) -> Tensor:
    """Give each query, in all layers, the target that most layers match it to.

    `matched_indices` and the result are (L * N, Q), with -1 for an unmatched query.
    """
    target_indices = torch.arange(target_count, device=matched_indices.device)
    is_match = matched_indices.unflatten(0, (layer_count, -1))[..., None] == target_indices
    match_counts, merged_indices = is_match.sum(0).max(2)
    return merged_indices.where(match_counts > 0, -1).repeat(layer_count, 1)


def _compute_l1_distances(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the L1 distance between x1 y1 x2 y2 boxes, measured in cx cy w h."""
    return box_convert(boxes1 - boxes2, "xyxy", "cxcywh").abs().sum(-1)


def _find_ignored_queries(boxes: Tensor, targets: Targets) -> Tensor:
    """Return the (N, Q) mask of the predicted `boxes` that lie mostly in an ignore region."""
    masks = []
    for query_boxes, target_boxes, labels in zip(boxes, targets.boxes, targets.labels, strict=True):
        intersections = compute_pairwise_intersections(target_boxes, query_boxes)
        masks.append(find_ignored_candidates(intersections, compute_box_areas(query_boxes), labels))
    return torch.stack(masks)

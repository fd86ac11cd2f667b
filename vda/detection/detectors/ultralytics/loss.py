"""YOLO's training loss, extended with ignore regions and a weight per box.

The terms are binary cross-entropy against task-aligned scores (Feng et al. 2021), complete IoU
(Zheng et al. 2020), and distribution focal loss (Li et al. 2020) or else L1 on the edge distances.
The assignment is Ultralytics' own, since its rules for small boxes change between releases.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vda.data.batches import IGNORE_LABEL, Targets
from vda.detection.detectors.ultralytics.architecture import LossGains
from vda.detection.detectors.ultralytics.library import TaskAlignedAssigner
from vda.detection.detectors.ultralytics.network import YoloNetwork
from vda.detection.ops.boxes import IOU_LOSSES, compute_box_areas, compute_pairwise_intersections
from vda.detection.ops.matching import find_ignored_candidates

# Ultralytics' settings. The alignment of an anchor and a box is score ** alpha * IoU ** beta.
ALIGNMENT_EXPONENTS = {"alpha": 0.5, "beta": 6.0}
ONE_TO_MANY_ASSIGNMENT = {"topk": 10}
ONE_TO_ONE_ASSIGNMENT = {"topk": 7, "topk2": 1}
ONE_TO_ONE_FRACTION = 0.2  # of the loss, at the start of Ultralytics' schedule
LAST_BIN_MARGIN = 0.01  # keeps a target distance between two bins


class Anchors(NamedTuple):
    """The A cells of all levels."""

    centres: Tensor  # (A, 2) in pixels
    strides: Tensor  # (A, 1)

    def decode_boxes(self, distances: Tensor) -> Tensor:
        """Return the boxes at (..., A, 4) left, top, right and bottom `distances`, in strides."""
        left_top, right_bottom = (distances * self.strides).chunk(2, -1)
        return torch.cat([self.centres - left_top, self.centres + right_bottom], -1)

    def encode_boxes(self, boxes: Tensor) -> Tensor:
        """Return the distances that `decode_boxes` maps to the (..., A, 4) `boxes`."""
        distances = self.centres - boxes[..., :2], boxes[..., 2:] - self.centres
        return torch.cat(distances, -1) / self.strides

    def select(self, indices: Tensor) -> "Anchors":
        """Return the anchors at `indices`."""
        return Anchors(self.centres[indices], self.strides[indices])


def compute_branch_losses(
    network: YoloNetwork,
    outputs: tuple[Tensor, Tensor],
    anchors: Anchors,
    targets: Targets,
    gains: LossGains,
    assignment: dict[str, int],
) -> dict[str, Tensor]:
    """Return the losses of one branch of the head, as Ultralytics reports them.

    Args:
        network: The network that gave `outputs`.
        outputs: The (N, A, classes) logits and (N, A, 4 * bins) box outputs.
        anchors: The anchors of `outputs`.
        targets: The boxes in the coordinates of `anchors`.
        gains: The factors on the terms.
        assignment: The number of anchors to assign to each box, as arguments of the assigner.
    """
    logits, box_outputs = outputs
    with torch.no_grad():
        boxes = anchors.decode_boxes(network.decode_distances(box_outputs))
        target_scores, is_positive, matched_indices = _assign_targets(
            network, logits.sigmoid(), boxes, anchors, targets, assignment
        )
        is_negative = ~is_positive & ~_find_ignored_anchors(anchors, boxes, targets)
    normalizer = target_scores.sum().clamp(min=1)
    weights = targets.weights.gather(1, matched_indices) * is_positive
    class_losses = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    class_loss = (class_losses.sum(2) * (weights + is_negative)).sum()

    positives = image_indices, anchor_indices = is_positive.nonzero(as_tuple=True)
    box_weights = weights[positives] * target_scores[positives].sum(1)
    target_boxes = targets.boxes[image_indices, matched_indices[positives]]
    positive_anchors, box_outputs = anchors.select(anchor_indices), box_outputs[positives]
    distances = network.decode_distances(box_outputs)
    target_distances = positive_anchors.encode_boxes(target_boxes)
    iou_losses = IOU_LOSSES["ciou"](positive_anchors.decode_boxes(distances), target_boxes)
    if network.bin_count > 1:
        distance_losses = _compute_distribution_losses(box_outputs, target_distances)
    else:
        image_size = (anchors.centres + anchors.strides / 2).amax(0).repeat(2)
        errors = (distances - target_distances) * positive_anchors.strides / image_size
        distance_losses = errors.abs().mean(1)
    return {
        "box": gains.box * (iou_losses * box_weights).sum() / normalizer,
        "class": gains.cls * class_loss / normalizer,
        "distance": gains.dfl * (distance_losses * box_weights).sum() / normalizer,
    }


def _assign_targets(
    network: YoloNetwork,
    scores: Tensor,
    boxes: Tensor,
    anchors: Anchors,
    targets: Targets,
    assignment: dict[str, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (N, A, classes) target scores, the (N, A) positive mask and target indices."""
    assigner = TaskAlignedAssigner(
        num_classes=scores.shape[2],
        stride=network.strides,
        **ALIGNMENT_EXPONENTS,
        **assignment,
        **_select_accepted(TaskAlignedAssigner, reg_max=network.bin_count),
    )
    is_object = (targets.labels >= 0)[..., None]
    _, _, target_scores, is_positive, matched_indices = assigner(
        scores,
        boxes,
        anchors.centres,
        targets.labels.clamp(min=0)[..., None],
        targets.boxes * is_object,
        is_object.float(),
        **_select_accepted(assigner.forward, anc_strides=anchors.strides[:, 0]),
    )
    return target_scores, is_positive, matched_indices


def _select_accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that `function` has in the installed release."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def _find_ignored_anchors(anchors: Anchors, boxes: Tensor, targets: Targets) -> Tensor:
    """Return the (N, A) mask of the anchors in an ignore region, or whose (N, A, 4) `boxes` are."""
    centre_pixels = torch.cat([anchors.centres - 0.5, anchors.centres + 0.5], 1)
    masks = []
    for image_boxes, regions, labels in zip(boxes, targets.boxes, targets.labels, strict=True):
        if boxes.is_cpu and IGNORE_LABEL not in labels:  # on a GPU, this test would synchronize
            masks.append(torch.zeros(len(image_boxes), dtype=torch.bool))
            continue
        candidates = torch.cat([centre_pixels, image_boxes])
        intersections = compute_pairwise_intersections(regions, candidates)
        areas = compute_box_areas(candidates).abs()  # an untrained head can invert a box
        masks.append(find_ignored_candidates(intersections, areas, labels).view(2, -1).any(0))
    return torch.stack(masks)


def _compute_distribution_losses(box_outputs: Tensor, target_distances: Tensor) -> Tensor:
    """Return the (P,) cross-entropy of (P, 4 * bins) `box_outputs`, averaged over the edges.

    Each of the (P, 4) `target_distances` is divided linearly between its two nearest bins.
    """
    logits = box_outputs.unflatten(1, (4, -1))
    bins = torch.arange(logits.shape[2], device=logits.device)
    distances = target_distances.clamp(0, len(bins) - 1 - LAST_BIN_MARGIN)
    probabilities = (1 - (distances[..., None] - bins).abs()).clamp(min=0)
    return -(probabilities * logits.log_softmax(2)).sum(2).mean(1)

"""Matching candidates (anchors or proposals) to ground truth, and sampling them for a loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vda.data.batches import IGNORE_LABEL, Targets
from vda.detection.ops.boxes import (
    batched_gather,
    compute_box_areas,
    compute_box_centres,
    compute_box_sizes,
    compute_pairwise_intersections,
)

# A candidate with more than this fraction of its area in an ignore region is not a negative.
MAX_IGNORED_FRACTION = 0.5
EPSILON = 1e-9
# The regression range of an FCOS level, in units of its anchor size, as in torchvision.
FCOS_MIN_DISTANCE = 4
FCOS_MAX_DISTANCE = 8
# Random keys are in [1, 2), so a key times this factor outranks every unscaled key.
POSITIVE_KEY_FACTOR = 3


class SampledCandidates(NamedTuple):
    """S sampled candidates per image, with their matched targets."""

    indices: Tensor  # (N, S) into the candidates
    boxes: Tensor  # (N, S, 4)
    valid_mask: Tensor  # (N, S) false for padding, where there were too few candidates
    positive: Tensor  # (N, S) foreground mask
    matched_targets: Targets  # (N, S, ...) with weight 1 for background and 0 for padding

    def reduce_loss(self, losses: Tensor) -> Tensor:
        """Return the weighted sum of (N, S) `losses`, divided by the number of valid samples."""
        return (losses * self.matched_targets.weights).sum() / self.valid_mask.sum().clamp(min=1)


class Matches(NamedTuple):
    """One entry per candidate. A candidate that is neither positive nor negative is ignored."""

    matched_indices: Tensor  # of the best target box
    positive: Tensor  # foreground mask
    negative: Tensor  # background mask


class Matcher(ABC):
    """Assigns each candidate to a target box or to the background."""

    @torch.no_grad()
    def __call__(self, candidates: Tensor, targets: Targets) -> Matches:
        """Match (N, A, 4) `candidates` to `targets`, and return (N, A) results."""
        # One image at a time, since the matrix of all pairs can be large.
        matches = map(self.match_image, candidates, targets.boxes, targets.labels)
        return Matches(*map(torch.stack, zip(*matches, strict=True)))

    @abstractmethod
    def match_image(self, candidates: Tensor, boxes: Tensor, labels: Tensor) -> Matches:
        """Match (A, 4) `candidates` to one image's (G, 4) target `boxes` with (G,) `labels`."""


@dataclass(frozen=True)
class IoUMatcher(Matcher):
    """The `Matcher` of torchvision and detectron2, with support for ignore regions."""

    high_threshold: float  # the minimum IoU of a positive
    low_threshold: float  # negatives have a lower IoU
    # Whether each target's best candidates are positive at any IoU above 0.
    allow_low_quality_matches: bool

    def match_image(self, candidates: Tensor, boxes: Tensor, labels: Tensor) -> Matches:
        intersections = compute_pairwise_intersections(boxes, candidates)
        candidate_areas = compute_box_areas(candidates)
        ignored = find_ignored_candidates(intersections, candidate_areas, labels)
        unions = (compute_box_areas(boxes)[:, None] + candidate_areas).sub_(intersections)
        is_object = labels >= 0
        iou = intersections.div_(unions.clamp_(min=EPSILON)).mul_(is_object[:, None])

        matched_iou, matched_indices = iou.max(0)
        positive = matched_iou >= self.high_threshold
        if self.allow_low_quality_matches:
            best_iou_per_target = iou.amax(1, keepdim=True).clamp(min=EPSILON)
            positive |= (iou >= best_iou_per_target).any(0)
        negative = (matched_iou < self.low_threshold) & ~positive & ~ignored
        return Matches(matched_indices, positive, negative)


@dataclass(frozen=True)
class CentreSamplingMatcher(Matcher):
    """FCOS's assignment (Tian et al. 2019), for anchors that are the feature map's cells.

    A cell is matched to the smallest box that contains it, is centred near it, and whose farthest
    edge is within the regression range of the cell's level.
    """

    radius: float  # in strides

    def match_image(self, candidates: Tensor, boxes: Tensor, labels: Tensor) -> Matches:
        centres = compute_box_centres(candidates)
        strides = compute_box_sizes(candidates)[:, 0]
        # (G, A, 2) distances from each cell's centre to the edges of each box.
        left_top = centres - boxes[:, None, :2]
        right_bottom = boxes[:, None, 2:] - centres
        max_distances = left_top.maximum(right_bottom).amax(2)

        # The difference of opposite distances is twice the offset from the box's centre.
        is_near_centre = (left_top - right_bottom).abs().amax(2) < 2 * self.radius * strides
        is_match = is_near_centre & (labels >= 0)[:, None]
        is_match &= left_top.minimum(right_bottom).amin(2) > 0
        # The finest level has no lower bound, and the coarsest no upper bound.
        is_match &= (max_distances > FCOS_MIN_DISTANCE * strides) | (strides == strides[0])
        is_match &= (max_distances < FCOS_MAX_DISTANCE * strides) | (strides == strides[-1])

        positive = is_match.any(0)
        intersections = compute_pairwise_intersections(boxes, candidates)
        ignored = find_ignored_candidates(intersections, compute_box_areas(candidates), labels)
        matched_indices = compute_box_areas(boxes)[:, None].where(is_match, torch.inf).argmin(0)
        return Matches(matched_indices, positive, ~positive & ~ignored)


def find_ignored_candidates(intersections: Tensor, areas: Tensor, labels: Tensor) -> Tensor:
    """Return the (A,) mask of the candidates that lie mostly in an ignore region.

    Args:
        intersections: (G, A) intersection areas of the target boxes and the candidates.
        areas: (A,) areas of the candidates.
        labels: (G,) labels of the target boxes; `IGNORE_LABEL` marks an ignore region.
    """
    ignored_areas = (intersections * (labels == IGNORE_LABEL)[:, None]).amax(0)
    return ignored_areas > MAX_IGNORED_FRACTION * areas


@dataclass(frozen=True)
class BalancedSampler:
    """torchvision's `BalancedPositiveNegativeSampler`, batched and with a fixed output shape."""

    batch_size_per_image: int
    positive_fraction: float  # an upper bound; negatives fill the remainder
    matcher: Matcher

    @torch.no_grad()
    def __call__(
        self, candidates: Tensor, valid_mask: Tensor, targets: Targets
    ) -> SampledCandidates:
        """Match (N, A, 4) `candidates` to `targets`, and sample where (N, A) `valid_mask` holds."""
        matched_indices, positive, negative = self.matcher(candidates, targets)
        sample_count = min(self.batch_size_per_image, valid_mask.shape[1])
        max_positives = min(sample_count, int(self.batch_size_per_image * self.positive_fraction))

        # Taking the largest random keys samples without replacement, at a fixed shape.
        keys = draw_random_keys(valid_mask) * valid_mask
        positive_keys, positive_indices = (keys * positive).topk(max_positives)
        priorities = keys * negative
        priorities.scatter_add_(1, positive_indices, POSITIVE_KEY_FACTOR * positive_keys)
        priorities, indices = priorities.topk(sample_count)

        is_valid = priorities > 0
        is_positive = batched_gather(positive, indices) & is_valid
        target_indices = batched_gather(matched_indices, indices)
        boxes, labels, weights = (batched_gather(field, target_indices) for field in targets)
        matched_targets = Targets(boxes, labels, weights.where(is_positive, 1) * is_valid)
        return SampledCandidates(
            indices, batched_gather(candidates, indices), is_valid, is_positive, matched_targets
        )


def draw_random_keys(mask: Tensor) -> Tensor:
    """Return uniform keys in [1, 2) with the shape of `mask`, so that 0 can mean ineligible."""
    return torch.rand(mask.shape, device=mask.device) + 1

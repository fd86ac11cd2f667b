"""One-stage detectors, which predict at every anchor: RetinaNet and FCOS."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from vda.data.batches import Detections, ImageBatch, Targets
from vda.detection.detectors.base import Features
from vda.detection.detectors.outputs import PRIOR_LOGIT, ClassLayer
from vda.detection.detectors.pyramid import PostprocessConfig, PyramidDetector
from vda.detection.ops.anchors import AnchorGenerator
from vda.detection.ops.boxes import (
    BoxCoder,
    batched_gather,
    clip_boxes,
    compute_box_centres,
    compute_box_sizes,
    postprocess_detections,
    select_top_vectors,
    select_topk,
)
from vda.detection.ops.matching import Matcher
from vda.engine.acceleration.cuda_graphs import run_with_cuda_graph

MIN_EDGE_DISTANCE = 1e-6  # keeps the centredness target finite for anchors outside their box


@dataclass(frozen=True)
class DenseHead:
    """References to the layers of a framework's one-stage head, with its settings."""

    class_tower: nn.Module
    classifier: Any  # a convolution on the output of `class_tower`
    box_tower: nn.Module
    deltas: Any  # a convolution on the output of `box_tower`
    anchor_generator: AnchorGenerator
    matcher: Matcher
    box_coder: BoxCoder
    postprocess: PostprocessConfig
    pre_nms_topk: int  # per level
    centredness: Any = None  # FCOS's second convolution on the output of `box_tower`
    focal_alpha: float = 0.25  # the defaults are those of Lin et al. 2017
    focal_gamma: float = 2.0
    normalize_per_image: bool = False  # divide by each image's positive count, not the batch's
    clip_before_nms: bool = True


@dataclass(frozen=True)
class EdgeDistanceCoder(BoxCoder):
    """FCOS's parameterization: distances from the anchor's centre to the edges, in anchor sizes."""

    def encode(self, boxes: Tensor, reference_boxes: Tensor) -> Tensor:
        centres, sizes = compute_box_centres(reference_boxes), compute_box_sizes(reference_boxes)
        left_top = (centres - boxes[..., :2]) / sizes
        right_bottom = (boxes[..., 2:] - centres) / sizes
        return torch.cat([left_top, right_bottom], -1)

    def decode(self, deltas: Tensor, reference_boxes: Tensor) -> Tensor:
        centres, sizes = compute_box_centres(reference_boxes), compute_box_sizes(reference_boxes)
        left_top, right_bottom = deltas.relu().chunk(2, -1)
        return torch.cat([centres - left_top * sizes, centres + right_bottom * sizes], -1)


class _LevelOutputs(NamedTuple):
    """The head's outputs on one pyramid level."""

    cell_features: Tensor  # (N, cells, D) inputs of the classifier
    logits: Tensor  # (N, anchors, classes)
    deltas: Tensor  # (N, anchors, 4), or (N, anchors, 5) with the centredness logit last

    def compute_scores(self) -> Tensor:
        if self.deltas.shape[2] == 4:
            return self.logits.sigmoid()
        return (self.logits.sigmoid() * self.deltas[..., 4:].sigmoid()).sqrt()


@dataclass
class _DenseFeatures(Features):
    anchors: list[Tensor]
    detector: "DenseDetector"

    @cached_property
    def levels(self) -> list[_LevelOutputs]:
        """The head's outputs, computed on first use."""
        detector = self.detector
        outputs = run_with_cuda_graph(detector.model, detector.run_heads, *self.maps)
        triples = zip(outputs[::3], outputs[1::3], outputs[2::3], strict=True)
        select_classes = detector.outputs.select_class_outputs
        return [
            _LevelOutputs(cell_features, select_classes(logits).float(), deltas)
            for cell_features, logits, deltas in triples
        ]


class DenseDetector(PyramidDetector):
    """RetinaNet (Lin et al. 2017) or FCOS (Tian et al. 2019). A subclass supplies `head`."""

    head: DenseHead

    def trace_heads(self, feature_maps: list[Tensor]) -> list[Tensor]:
        self.box_feature_size = self.head.classifier.in_channels
        return self.run_heads(*feature_maps)

    def get_class_layers(self) -> Iterator[ClassLayer]:
        anchors_per_cell = self.anchor_generator.anchors_per_cell
        yield ClassLayer(self.head.classifier, anchors_per_cell, init_bias=PRIOR_LOGIT)

    @property
    def anchor_generator(self) -> AnchorGenerator:
        return self.head.anchor_generator

    def encode(self, images: ImageBatch) -> Features:
        feature_maps, anchors = self.compute_maps_and_anchors(images)
        return _DenseFeatures(feature_maps, self.strides, images.sizes, anchors, self)

    def run_heads(self, *feature_maps: Tensor) -> list[Tensor]:
        """Return the cell features, logits and deltas of each of `feature_maps`, as a flat list.

        The logits cover all of the network's outputs, not only the active classes.
        """
        return [tensor for level in feature_maps for tensor in self._run_head(level)]

    def _run_head(self, feature_map: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        head, anchors_per_cell = self.head, self.anchor_generator.anchors_per_cell
        class_features = head.class_tower(feature_map)
        box_features = head.box_tower(feature_map)
        logits = _flatten_anchors(head.classifier(class_features), anchors_per_cell)
        box_outputs = [
            _flatten_anchors(layer(box_features), anchors_per_cell)
            for layer in (head.deltas, head.centredness)
            if layer
        ]
        return _flatten_anchors(class_features, 1), logits, torch.cat(box_outputs, 2).float()

    def object_features(self, features: Features, count: int) -> Tensor:
        levels = cast(_DenseFeatures, features).levels
        cell_features = torch.cat([level.cell_features for level in levels], 1)
        scores = torch.cat([level.compute_scores().detach() for level in levels], 1)
        cell_scores = scores.view(*cell_features.shape[:2], -1).amax(2)
        return select_top_vectors(cell_features, cell_scores, count)

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        features = cast(_DenseFeatures, features)
        logits = torch.cat([level.logits for level in features.levels], 1)
        deltas = torch.cat([level.deltas for level in features.levels], 1)
        inputs = logits, deltas, torch.cat(features.anchors), *targets.pad_to_power_of_two()
        losses = run_with_cuda_graph(self, self._compute_losses, *inputs)
        return dict(zip(("class", "box", "centredness"), losses, strict=False))

    def _compute_losses(
        self, logits: Tensor, deltas: Tensor, anchors: Tensor, *target_fields: Tensor
    ) -> list[Tensor]:
        head, targets, image_count = self.head, Targets(*target_fields), len(logits)
        anchors = anchors.expand(image_count, -1, -1)
        matched_indices, positive, negative = head.matcher(anchors, targets)
        boxes, labels, weights = (batched_gather(field, matched_indices) for field in targets)
        weights = weights * positive

        class_ids = torch.arange(len(self.classes), device=labels.device)
        one_hot = ((labels[..., None] == class_ids) & positive[..., None]).float()
        class_losses = sigmoid_focal_loss(logits, one_hot, head.focal_alpha, head.focal_gamma)
        losses = [
            class_losses.sum(2) * (weights + negative),
            head.box_coder.compute_loss(deltas[..., :4], anchors, boxes) * weights,
        ]
        if head.centredness:
            target_centredness = _compute_centredness(head.box_coder.encode(boxes, anchors))
            centredness_losses = F.binary_cross_entropy_with_logits(
                deltas[..., 4], target_centredness, reduction="none"
            )
            losses.append(centredness_losses * weights)

        if head.normalize_per_image:
            normalizer = positive.sum(1, keepdim=True).clamp(min=1) * image_count
        else:
            normalizer = positive.sum().clamp(min=1)
        return [(loss / normalizer).sum() for loss in losses]

    @torch.no_grad()
    def detect(self, features: Features) -> Detections:
        features = cast(_DenseFeatures, features)
        head, class_count = self.head, len(self.classes)
        per_level = []
        for level, anchors in zip(features.levels, features.anchors, strict=True):
            scores, pair_indices = select_topk(level.compute_scores().flatten(1), head.pre_nms_topk)
            anchor_indices = pair_indices // class_count
            deltas = batched_gather(level.deltas, anchor_indices)[..., :4]
            boxes = head.box_coder.decode(deltas, anchors[anchor_indices])
            per_level.append((boxes, pair_indices % class_count, scores))
        boxes, labels, scores = (torch.cat(field, 1) for field in zip(*per_level, strict=True))

        score_threshold, nms_threshold, max_detections = head.postprocess
        clipped_boxes = clip_boxes(boxes, features.sizes)
        valid_mask = (scores > score_threshold) & (compute_box_sizes(clipped_boxes).amin(-1) > 0)
        candidates = Detections(clipped_boxes if head.clip_before_nms else boxes, labels, scores)
        detections = postprocess_detections(candidates, valid_mask, nms_threshold, max_detections)
        return detections._replace(boxes=clip_boxes(detections.boxes, features.sizes))


def _flatten_anchors(outputs: Tensor, anchors_per_cell: int) -> Tensor:
    """Reshape (N, A * K, H, W) `outputs` to (N, H * W * A, K)."""
    return outputs.permute(0, 2, 3, 1).unflatten(3, (anchors_per_cell, -1)).flatten(1, 3)


def _compute_centredness(edge_distances: Tensor) -> Tensor:
    """Return FCOS's centredness of (..., 4) left, top, right and bottom `edge_distances`."""
    left_top, right_bottom = edge_distances.clamp(min=MIN_EDGE_DISTANCE).chunk(2, -1)
    return (left_top.minimum(right_bottom) / left_top.maximum(right_bottom)).prod(-1).sqrt()

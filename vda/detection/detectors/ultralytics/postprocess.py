"""Ultralytics' post-processing: each anchor's best class, then NMS, then clipping."""

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from vda.data.batches import PADDING_LABEL, Detections
from vda.detection.detectors.ultralytics.library import MAX_DETECTIONS, NMS_THRESHOLD
from vda.detection.ops.boxes import (
    apply_batched_nms,
    batched_gather,
    clip_boxes,
    compute_box_sizes,
    select_topk,
)
from vda.detection.predictor import Prediction

SCORE_THRESHOLD = 0.01  # as for transformers' models; Ultralytics' `conf`
MAX_CANDIDATES = 30_000  # as in Ultralytics
# An exported graph has a fixed number of candidates. Training assigns 10 anchors to an object.
EXPORTED_CANDIDATE_COUNT = 3000


def select_candidates(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the anchor indices, labels and scores that enter NMS, from (A, classes) `logits`."""
    scores = logits.amax(1).sigmoid()
    scores, indices = scores.topk(min(int((scores > SCORE_THRESHOLD).sum()), MAX_CANDIDATES))
    return indices, logits[indices].argmax(1), scores


def suppress_candidates(boxes: Tensor, labels: Tensor, scores: Tensor, size: Tensor) -> Prediction:
    """Return `select_detections` for one image on the CPU, which needs no padding.

    Args:
        boxes: (K, 4) in the coordinates of the resized image.
        labels: (K,) from `select_candidates`.
        scores: (K,) from `select_candidates`.
        size: (2,) width and height of the resized image.
    """
    positive_boxes = boxes - boxes.min() if len(boxes) else boxes
    indices = batched_nms(positive_boxes, scores, labels, NMS_THRESHOLD)[:MAX_DETECTIONS].numpy()
    clipped_boxes = boxes.numpy().clip(0, np.tile(size.numpy(), 2))
    has_area = (clipped_boxes[:, 2:] - clipped_boxes[:, :2]).min(axis=1) > 0
    prediction = Prediction(clipped_boxes, labels.numpy(), scores.numpy())
    return prediction.select(indices[has_area[indices]])


def select_detections(boxes: Tensor, logits: Tensor, offsets: Tensor, sizes: Tensor) -> Detections:
    """Return the final detections among the predictions of A anchors.

    Args:
        boxes: (N, A, 4) in the coordinates of the letterbox.
        logits: (N, A, classes).
        offsets: (N, 2) left and top padding of the letterbox.
        sizes: (N, 2) width and height of the images.
    """
    scores = logits.amax(2).sigmoid()
    if torch.compiler.is_exporting():
        candidate_count = EXPORTED_CANDIDATE_COUNT
    else:
        candidate_count = int((scores > SCORE_THRESHOLD).sum(1).max().clamp(1, MAX_CANDIDATES))
    scores, indices = select_topk(scores, candidate_count)
    is_candidate = scores > SCORE_THRESHOLD
    boxes = batched_gather(boxes, indices) - offsets.repeat(1, 2)[:, None]
    labels = batched_gather(logits, indices).argmax(2)
    # torchvision separates the classes by offsets, which suffice only for positive coordinates.
    indices, is_kept = apply_batched_nms(
        boxes - boxes.min(), scores, labels, is_candidate, NMS_THRESHOLD, MAX_DETECTIONS
    )

    boxes = clip_boxes(boxes, sizes)
    is_kept = is_kept & batched_gather(compute_box_sizes(boxes).amin(2) > 0, indices)
    scores, order = select_topk(batched_gather(scores, indices) * is_kept, MAX_DETECTIONS)
    indices = batched_gather(indices, order)
    labels = batched_gather(labels, indices).where(scores > 0, PADDING_LABEL)
    return Detections(batched_gather(boxes, indices), labels, scores)

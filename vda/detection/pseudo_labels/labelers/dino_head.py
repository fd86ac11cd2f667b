"""A small dense detection head on frozen patch features. All coordinates are in patches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.data.batches import IGNORE_LABEL, Detections, Targets
from vda.data.domain_mixture import LabelledImage
from vda.detection.detectors.outputs import PRIOR_LOGIT
from vda.detection.ops.boxes import (
    batched_gather,
    compute_box_sizes,
    compute_iou_and_giou,
    postprocess_detections,
    select_topk,
)
from vda.detection.pseudo_labels.labelers.dino_crops import PatchCropBatches
from vda.engine.device import Runtime
from vda.engine.solver import SolverOptions
from vda.engine.trainer import Objective, Trainer

# The hyperparameters below are empirical.
# Architecture
HIDDEN_CHANNELS = 96
DILATIONS = 1, 2, 4, 1  # one residual block for each
INPUT_DROPOUT = 0.2
CELLS_PER_PATCH = 2  # predictions along each side of a patch
INITIAL_LOG_DISTANCE = 0.5  # from a cell to the sides of its box
MAX_LOG_DISTANCE = 5
# Training
CENTRE_RADIUS = 0.25  # as a fraction of a box's sides; cells this near its centre are positive
BOX_LOSS_WEIGHT = 2
SOLVER = SolverOptions(base_lr=2e-3, weight_decay=0.05, clip_norm=1, cooldown=0.5)
EPSILON = 1e-6  # prevents division by zero in a batch without objects
# Inference
PRE_NMS_TOPK = 500
SCORE_THRESHOLD = 0.03
NMS_IOU = 0.55
MAX_DETECTIONS = 100


class _Assignment(NamedTuple):
    """The training target of each of the K cells in N images. Every field is (N, K)."""

    box_indices: Tensor  # of the nearest ground-truth box
    is_positive: Tensor  # 1.0 or 0.0
    is_ignored: Tensor  # whether the cell lies in an ignore region


class DinoHead(Objective):
    """A single-level FCOS head (Tian et al. 2019) with quality focal loss (Li et al. 2020).

    A cell's class score is trained to predict the IoU of its box.

    Args:
        feature_channels: The number of channels of the patch features.
        class_count: The number of classes.
    """

    def __init__(self, feature_channels: int, class_count: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Dropout2d(INPUT_DROPOUT), nn.Conv2d(feature_channels, HIDDEN_CHANNELS, 1), nn.ReLU()
        )
        self.blocks = nn.ModuleList(
            nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, padding=dilation, dilation=dilation)
            for dilation in DILATIONS
        )
        # Each cell has four log-distances to its box's sides, then the class logits.
        initial_bias = [INITIAL_LOG_DISTANCE] * 4 + [PRIOR_LOGIT] * class_count
        output_channels = len(initial_bias) * CELLS_PER_PATCH**2
        self.predictor = nn.Conv2d(HIDDEN_CHANNELS, output_channels, 1, bias=False)
        self.bias = nn.Parameter(torch.tensor(initial_bias))
        nn.init.zeros_(self.predictor.weight)

    def forward(self, batch: tuple[Tensor, Targets], step: int) -> dict[str, Tensor]:
        """Return the losses for a `batch` of (N, C, H, W) features and their ground truth."""
        features, targets = batch
        logits, predicted_boxes, cell_centres = self._predict_cells(features)
        targets = targets.to(logits.device)
        box_indices, is_positive, is_ignored = _assign_cells(cell_centres, targets)

        # A large object has many more positive cells than a small one. Dividing by the square
        # root of that count keeps it from dominating the loss.
        cells_per_box = torch.zeros_like(targets.boxes[..., 0])
        cells_per_box.scatter_add_(1, box_indices, is_positive)
        cell_weights = is_positive / batched_gather(cells_per_box, box_indices).clamp(min=1).sqrt()
        positive_count = is_positive.sum() + EPSILON
        cell_weights = cell_weights * positive_count / (cell_weights.sum() + EPSILON)

        matched_boxes = batched_gather(targets.boxes, box_indices)
        iou, giou = compute_iou_and_giou(predicted_boxes, matched_boxes)
        class_indices = torch.arange(logits.shape[2], device=logits.device)
        one_hot_labels = batched_gather(targets.labels, box_indices)[..., None] == class_indices
        target_scores = one_hot_labels * (iou.detach() * is_positive)[..., None]
        cross_entropy = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
        focal_losses = (cross_entropy * (logits.sigmoid() - target_scores).square()).sum(2)
        is_background = (1 - is_positive) * ~is_ignored
        normalizer = positive_count.clamp(min=1)
        return {
            "class": (focal_losses * (cell_weights + is_background)).sum() / normalizer,
            "box": BOX_LOSS_WEIGHT * ((1 - giou) * cell_weights).sum() / normalizer,
        }

    @torch.no_grad()
    def detect(self, patch_features: Tensor) -> Detections:
        """Return the detections, as a batch of one, in (rows, columns, C) `patch_features`."""
        self.eval()
        logits, boxes, _ = self._predict_cells(patch_features.permute(2, 0, 1)[None])
        class_count = logits.shape[2]
        scores, indices = select_topk(logits.sigmoid().flatten(1), PRE_NMS_TOPK)
        cell_indices, labels = indices // class_count, indices % class_count
        candidates = Detections(batched_gather(boxes, cell_indices), labels, scores)
        return postprocess_detections(candidates, scores > SCORE_THRESHOLD, NMS_IOU, MAX_DETECTIONS)

    def _predict_cells(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return (N, K, classes) logits, (N, K, 4) boxes and (K, 2) centres of the K cells."""
        hidden = self.stem(features.to(self.bias.device, torch.float32))
        for block in self.blocks:
            hidden = hidden + block(hidden).relu()
        with torch.autocast(hidden.device.type, enabled=False):
            output_map = F.pixel_shuffle(self.predictor(hidden.float()), CELLS_PER_PATCH)
        y, x = (
            (torch.arange(length, device=output_map.device) + 0.5) / CELLS_PER_PATCH
            for length in output_map.shape[2:]
        )
        centres = torch.cartesian_prod(y, x).flip(1)
        outputs = output_map.flatten(2).mT + self.bias
        left_top, right_bottom = outputs[..., :4].clamp(max=MAX_LOG_DISTANCE).exp().chunk(2, -1)
        logits = outputs[..., 4:]
        return logits, torch.cat([centres - left_top, centres + right_bottom], -1), centres


def _assign_cells(cell_centres: Tensor, targets: Targets) -> _Assignment:
    """Assign the (K, 2) `cell_centres` to ground-truth boxes by FCOS's centre sampling."""
    boxes, labels, _ = targets
    box_sizes = compute_box_sizes(boxes)[:, :, None]
    offsets = (cell_centres - boxes[:, :, None, :2] - box_sizes / 2).abs()  # (N, boxes, K, 2)
    # The radius is at least one cell, so that even a tiny box has a positive cell.
    radii = (box_sizes * CENTRE_RADIUS).clamp(min=1 / CELLS_PER_PATCH)
    distances = (offsets / radii).amax(3).masked_fill(labels[..., None] < 0, torch.inf)
    nearest_distances, box_indices = distances.min(1)
    is_inside = (offsets < box_sizes / 2).all(3)
    is_ignored = (is_inside & (labels[..., None] == IGNORE_LABEL)).any(1)
    return _Assignment(box_indices, (nearest_distances <= 1).float(), is_ignored)


def train_dino_head(
    samples: Sequence[LabelledImage], class_count: int, step_count: int, runtime: Runtime, seed: int
) -> DinoHead:
    """Train a new head in this process only, and return it.

    Args:
        samples: Per image, the (rows, columns, C) features, the boxes in patches and the labels.
        class_count: The number of classes.
        step_count: The number of training steps.
        runtime: The device and precision.
        seed: The seed for initialization and augmentation.
    """
    torch.manual_seed(seed)
    feature_channels = samples[0][0].shape[2]
    head = DinoHead(feature_channels, class_count).to(memory_format=torch.channels_last)
    solver = SOLVER.model_copy(update={"max_iter": step_count})
    trainer = Trainer(
        head, PatchCropBatches(samples, seed), solver, runtime, seed, single_process=True
    )
    for _ in trainer.iterate_steps():
        pass
    return head

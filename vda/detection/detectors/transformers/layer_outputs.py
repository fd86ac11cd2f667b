"""Collecting the outputs of each layer that has a loss from a transformers model's output."""

from typing import Any

import torch
from torch import Tensor

from vda.detection.detectors.transformers.families import ModelFamily


def stack_training_outputs(model: Any, family: ModelFamily, outputs: Any) -> tuple[Tensor, Tensor]:
    """Return (L, N, Q, classes) logits and (L, N, Q, 4) cx cy w h boxes from `model`'s `outputs`.

    Each group of queries counts as a separate layer. The last is the one that inference uses.
    """
    loss_type = family.criterion.class_loss_type
    if loss_type == "iou_aware":
        return _stack_group_outputs(model, family, outputs)
    logits, boxes = outputs.logits[None], outputs.pred_boxes[None]
    if family.has_auxiliary_losses:
        logits = _stack_layers(outputs.enc_topk_logits, outputs.intermediate_logits)
        boxes = _stack_layers(outputs.enc_topk_bboxes, outputs.intermediate_reference_points)
        if loss_type == "matchability":  # transformers gives the penultimate output no loss
            logits, boxes = (torch.cat([layers[:-2], layers[-1:]]) for layers in (logits, boxes))
    if loss_type in ("varifocal", "matchability"):
        boxes = boxes.clamp(0, 1)  # those of D-FINE and DEIMv2 are unbounded
    return logits, boxes


def _stack_layers(encoder_output: Tensor, decoder_outputs: Tensor) -> Tensor:
    """Stack (N, Q, K) `encoder_output` and (N, L, Q, K) `decoder_outputs` as (1 + L, N, Q, K)."""
    return torch.cat([encoder_output[None], decoder_outputs.transpose(0, 1)])


def _stack_group_outputs(model: Any, family: ModelFamily, outputs: Any) -> tuple[Tensor, Tensor]:
    """Return `stack_training_outputs` for LW-DETR or RF-DETR, always with the proposals."""
    from transformers.models.lw_detr.modeling_lw_detr import refine_bboxes  # a slow import

    logits, boxes = [outputs.enc_outputs_class], [outputs.enc_outputs_coord_logits]
    if family.has_auxiliary_losses:  # the model runs these heads only if it is given labels
        references = outputs.intermediate_reference_points[-1]
        for hidden_states in outputs.intermediate_hidden_states[:-1]:
            logits.append(model.class_embed(hidden_states))
            boxes.append(refine_bboxes(references, model.bbox_embed(hidden_states)))

    def stack_groups(layers: list[Tensor]) -> Tensor:
        groups = [group for layer in layers for group in layer.chunk(family.group_count, 1)[::-1]]
        return torch.stack(groups)

    return stack_groups([*logits, outputs.logits]), stack_groups([*boxes, outputs.pred_boxes])

"""Conversions from vda's batches to the training inputs of the frameworks' reference models."""

import torch
from torchvision.ops import box_convert


def unpad_images(images):
    """Return each image of an `ImageBatch` as (3, H, W), without its padding."""
    return [
        pixels[:, : int(height), : int(width)]
        for pixels, (width, height) in zip(*images, strict=True)
    ]


def unpad_targets(targets):
    """Return (boxes, labels) for each image, without padding rows and ignore regions."""
    return [
        (boxes[labels >= 0], labels[labels >= 0]) for boxes, labels, _ in zip(*targets, strict=True)
    ]


def make_transformers_labels(targets, features):
    """Return the `labels` argument of a transformers model, normalized as in `features`."""
    return [
        {"boxes": box_convert(boxes / scale, "xyxy", "cxcywh"), "class_labels": labels}
        for (boxes, labels), scale in zip(unpad_targets(targets), features.box_scales, strict=True)
    ]


def set_training_mode(model):
    """Make `model` trainable with its batch norm frozen, as vda does, and return it."""
    for module in model.train().requires_grad_().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    return model


def sum_transformers_losses(losses, weights):
    """Return the class, L1 and GIoU terms of `losses`, summed over layers and times `weights`."""
    key_prefixes = ("loss_ce", "loss_vfl", "loss_mal"), "loss_bbox", "loss_giou"
    return [
        weight * sum(loss for key, loss in losses.items() if key.startswith(prefix))
        for weight, prefix in zip(weights, key_prefixes, strict=True)
    ]

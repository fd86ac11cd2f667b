"""A backbone with a light decoder."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from vda.data.classes import find_class_indices
from vda.detection.detectors.saved import Preprocessing
from vda.engine.acceleration.layers import FastConv2d
from vda.options import Fraction01, Options
from vda.segmentation.models.backbones import Backbone, restore_backbone
from vda.segmentation.models.base import (
    DEFAULT_RESIZE,
    Features,
    Segmenter,
    copy_class_rows,
    resize_maps,
)

MIN_CONTEXT_STRIDE = 12  # feature maps with a smaller stride join the detail branch


class DecoderOptions(Options):
    """MODEL.DECODER.

    Attributes:
        channels: The width of the context branch.
        detail_channels: The width of the detail branch.
        dropout: The probability of dropping a channel of the backbone's coarse maps.
    """

    channels: PositiveInt = 96
    detail_channels: PositiveInt = 32
    dropout: Fraction01 = 0.1


class LightDecoder(nn.Module):
    """Two branches, as in BiSeNet (Yu et al. 2018), whose logits are added at a stride of 4.

    The context branch classifies the backbone's coarse maps. The detail branch sees the image
    itself and any fine maps, so it can place edges within a transformer's patch.
    """

    def __init__(self, backbone: Backbone, class_count: int, options: DecoderOptions) -> None:
        super().__init__()
        width, detail_width = options.channels, options.detail_channels
        fine_count = sum(stride < MIN_CONTEXT_STRIDE for stride in backbone.strides[:-1])
        fine_channels, coarse_channels = (
            backbone.channels[:fine_count],
            backbone.channels[fine_count:],
        )
        self.dropout = nn.Dropout2d(options.dropout)
        self.coarse_inputs = nn.ModuleList(_build_block(size, width, 1) for size in coarse_channels)
        self.context = nn.Sequential(
            _build_block(width, width, 3, groups=width), _build_block(width, width, 1)
        )
        self.context_classifier = nn.Conv2d(width, class_count, 1)
        self.expansion = nn.Conv2d(width, 4 * detail_width, 1)  # for a 2x2 pixel shuffle
        stem_width = max(1, detail_width // 2)
        self.stem = nn.Sequential(
            _build_block(3, stem_width, 4, stride=2),
            _build_block(stem_width, detail_width, 4, stride=2),
        )
        self.fine_inputs = nn.ModuleList(
            _build_block(size, detail_width, 1) for size in fine_channels
        )
        self.fusion = _build_block(detail_width, detail_width, 3)
        self.detail_classifier = nn.Conv2d(detail_width, class_count, 1)

    def forward(self, pixels: Tensor, features: Features) -> Tensor:
        """Return (N, classes, H / 4, W / 4) logits for normalized `pixels` and their `features`."""
        fine_maps, coarse_maps = (
            features[: len(self.fine_inputs)],
            features[len(self.fine_inputs) :],
        )
        context, *coarser_maps = (
            project(self.dropout(level))
            for project, level in zip(self.coarse_inputs, coarse_maps, strict=True)
        )
        for level in coarser_maps:
            context = context + resize_maps(level, context.shape[2:])
        context = context + self.context(context)

        detail = self.stem(pixels)
        size = detail.shape[2:]
        for project, level in zip(self.fine_inputs, fine_maps, strict=True):
            detail = detail + resize_maps(project(level), size)
        detail = F.relu(detail + resize_maps(F.pixel_shuffle(self.expansion(context), 2), size))
        context_logits = resize_maps(self.context_classifier(context), size)
        return context_logits + self.detail_classifier(self.fusion(detail))


class BackboneSegmenter(Segmenter):
    """A `backbone` and a `LightDecoder` with `options`, which predict `classes`."""

    kind = "backbone"

    def __init__(self, backbone: Backbone, classes: Sequence[str], options: DecoderOptions) -> None:
        preprocessing = Preprocessing(resize=DEFAULT_RESIZE, mean=backbone.mean, std=backbone.std)
        super().__init__(classes, preprocessing, max(backbone.strides))
        self.backbone = backbone
        self.options = options
        self.decoder = LightDecoder(backbone, len(classes), options)
        self.decoder.to(memory_format=torch.channels_last)

    @classmethod
    def restore(cls, architecture: dict[str, Any], classes: Sequence[str]) -> Self:
        """Return a model with the result of `describe_architecture`, and random weights."""
        options = DecoderOptions.model_validate(architecture["decoder"])
        return cls(restore_backbone(architecture["backbone"]), classes, options)

    def describe_architecture(self) -> dict[str, Any]:
        return {"backbone": self.backbone.description, "decoder": self.options.model_dump()}

    def get_backbone(self) -> nn.Module:
        return self.backbone

    def list_heads(self) -> list[nn.Module]:
        return [self.decoder]

    @property
    def has_frozen_backbone(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.backbone.parameters())

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`. A frozen backbone stays in evaluation mode."""
        super().train(mode)
        self.backbone.train(mode and not self.has_frozen_backbone)
        return self

    def encode(self, pixels: Tensor) -> Features:
        return self.backbone(self.normalize(pixels))

    def forward(self, pixels: Tensor, features: Features | None = None) -> Tensor:
        pixels = self.normalize(pixels)
        return self.decoder(pixels, self.backbone(pixels) if features is None else features)

    def set_classes(self, classes: Sequence[str]) -> None:
        old_indices = find_class_indices(classes, self.classes)
        for name in "context_classifier", "detail_classifier":
            old_layer = getattr(self.decoder, name)
            new_layer = nn.Conv2d(old_layer.in_channels, len(classes), 1)
            for key, parameter in new_layer.named_parameters():
                copy_class_rows(getattr(old_layer, key), parameter, old_indices)
            setattr(self.decoder, name, new_layer)
        self.classes = tuple(classes)


def _build_block(
    input_channels: int, channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    """Return a convolution, batch norm and ReLU, whose output grid is centred on the input's."""
    padding = (kernel_size - stride) // 2
    return nn.Sequential(
        FastConv2d(
            input_channels, channels, kernel_size, stride, padding, groups=groups, bias=False
        ),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
    )

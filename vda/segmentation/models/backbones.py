"""DINOv2 and timm backbones, which map normalized images to lists of feature maps."""

import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.detection.detectors import HUB_NAME_PATTERN
from vda.detection.detectors.torchvision.hubconf import create_timm_backbone
from vda.engine.acceleration.layers import accelerate_linear_layers, accelerate_model, freeze_norms
from vda.errors import UserError, convert_to_user_error
from vda.segmentation.models.base import IMAGENET_MEAN, IMAGENET_STD

DINOV2_MODEL_TYPES = "dinov2", "dinov2_with_registers"
MAX_TILE_SIDE = 36  # patches; attention is quadratic, and DINOv2 was trained on up to 37
MIN_STRIDE = 4  # of the timm stages that are used


class Backbone(nn.Module):
    """A feature extractor.

    Attributes:
        channels: The channel count of each feature map, finest first.
        strides: The stride of each feature map.
        mean: The RGB mean that inputs are normalized with.
        std: The RGB standard deviation.
        description: The JSON from which `restore_backbone` builds it.
    """

    channels: list[int]
    strides: list[int]
    mean = IMAGENET_MEAN
    std = IMAGENET_STD
    description: dict[str, Any]


class Dinov2Backbone(Backbone):
    """The patch tokens of transformers' DINOv2 `model` (Oquab et al. 2024), as one map.

    The map concatenates a middle layer, which localizes edges, and the last two. A large image is
    encoded in tiles.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.embeddings.mask_token.requires_grad_(False)
        model.layernorm.requires_grad_(False)  # neither takes part in `forward`
        accelerate_linear_layers(model)
        config = model.config
        depth = config.num_hidden_layers
        self.layer_indices = sorted({depth // 2, depth - 1, depth})
        self.channels = [config.hidden_size * len(self.layer_indices)]
        self.strides = [config.patch_size]
        self.description = {"dinov2": config.to_diff_dict()}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        row_slices, column_slices = map(self._split_side, pixels.shape[2:])
        rows = [
            torch.cat([self._encode_tile(pixels[..., y, x]) for x in column_slices], 2)
            for y in row_slices
        ]
        return [torch.cat(rows, 1).permute(0, 3, 1, 2)]

    def _split_side(self, length: int) -> list[slice]:
        """Return the pixel ranges of nearly equal tiles along a side of `length` pixels."""
        [patch_size] = self.strides
        patch_count = length // patch_size
        tile_count = math.ceil(patch_count / MAX_TILE_SIDE)
        edges = [index * patch_count // tile_count * patch_size for index in range(tile_count + 1)]
        return [*map(slice, edges, edges[1:])]

    def _encode_tile(self, pixels: Tensor) -> Tensor:
        """Return the (N, rows, columns, channels) features of (N, 3, H, W) `pixels`."""
        rows, columns = (side // self.strides[0] for side in pixels.shape[2:])
        layers = self.model(pixels, output_hidden_states=True).hidden_states
        # The class token and any registers precede the patches.
        patches = [layers[index][:, -rows * columns :] for index in self.layer_indices]
        features = torch.cat([F.layer_norm(layer, layer.shape[2:]) for layer in patches], 2)
        return features.unflatten(1, (rows, columns))


class TimmBackbone(Backbone):
    """The stages of the timm model `name`.

    Args:
        name: The model's name.
        download: Whether to load its pretrained weights.
        frozen_norms: Whether batch norm keeps its statistics, as it should in a pretrained model.
    """

    def __init__(self, name: str, download: bool, frozen_norms: bool) -> None:
        super().__init__()
        with convert_to_user_error(name, "cannot load the backbone", RuntimeError, ValueError):
            self.model = create_timm_backbone(name, pretrained=download)
        info = self.model.feature_info
        self.first_level = sum(stride < MIN_STRIDE for stride in info.reduction())
        self.channels = info.channels()[self.first_level :]
        self.strides = info.reduction()[self.first_level :]
        self.mean, self.std = (self.model.pretrained_cfg[key] for key in ("mean", "std"))
        self.is_nhwc = getattr(self.model, "output_fmt", "") == "NHWC"
        self.description = {"timm": name, "frozen_norms": frozen_norms}
        if frozen_norms:
            freeze_norms(self.model)
        side = 2 * max(self.strides)
        with convert_to_user_error(
            name, "needs one fixed image size", AssertionError, RuntimeError
        ):
            accelerate_model(
                self.eval(), lambda: self(torch.zeros(1, 3, side, side).requires_grad_())
            )
        accelerate_linear_layers(self.train())

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = self.model(pixels)[self.first_level :]
        return [level.permute(0, 3, 1, 2) for level in levels] if self.is_nhwc else levels


def create_backbone(name: str, pretrained: bool) -> Backbone:
    """Return the timm model `name`, or the DINOv2 with that Hugging Face name or directory."""
    directory = Path(name).expanduser()
    is_local = (directory / "config.json").is_file()
    if not is_local and (name.startswith("timm/") or "/" not in name):
        return TimmBackbone(name.removeprefix("timm/"), pretrained, frozen_norms=pretrained)
    if not is_local and not re.fullmatch(HUB_NAME_PATTERN, name):
        raise UserError(f"{name}: expected a timm model, or a DINOv2 hub name or directory")

    from transformers import AutoConfig, AutoModel

    from vda.detection.detectors.transformers.detector import suppress_transformers_logging

    location = directory if is_local else name
    with (
        suppress_transformers_logging(),
        convert_to_user_error(name, "cannot load the backbone", ValueError),
    ):
        config = AutoConfig.from_pretrained(location, trust_remote_code=False)
        if config.model_type not in DINOV2_MODEL_TYPES:
            raise UserError(
                f"{name}: a backbone is a timm model or a DINOv2, not a {config.model_type}. Name "
                "a transformers segmentation model in MODEL.WEIGHTS."
            )
        if not pretrained:
            return Dinov2Backbone(AutoModel.from_config(config))
        return Dinov2Backbone(AutoModel.from_pretrained(location, dtype=torch.float32))


def restore_backbone(description: dict[str, Any]) -> Backbone:
    """Return the backbone with `description`, without loading weights or using the network."""
    if "timm" in description:
        if not re.fullmatch(r"[\w.]+", description["timm"]):
            raise ValueError(f"{description['timm']!r} is not the name of a timm model")
        return TimmBackbone(description["timm"], False, description["frozen_norms"])

    from transformers import AutoConfig, AutoModel

    if description["dinov2"]["model_type"] not in DINOV2_MODEL_TYPES:
        raise ValueError("the backbone is not a DINOv2")
    return Dinov2Backbone(AutoModel.from_config(AutoConfig.for_model(**description["dinov2"])))

"""Builds an unmodified torchvision detector from JSON settings.

Every export contains a copy of this file, so it must not import vda. It needs only torchvision,
and timm for a timm backbone:

    model = torch.hub.load(DIRECTORY, "detector", source="local")
    model([image])  # labels index `model.class_names`
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

METADATA_FILE_NAME = "detector.json"
WEIGHTS_FILE_NAME = "model.pth"

# As in torchvision's fasterrcnn_resnet50_fpn, which has 32-pixel anchors at stride 4.
ANCHOR_SIZE_PER_STRIDE = 8
ROI_SAMPLING_RATIO = 2
# Empirical settings of the compact FCOS model.
FCOS_INITIAL_DISTANCE = 2.0  # in strides
FCOS_SCORE_THRESHOLD = 0.1
FCOS_TOPK_CANDIDATES = 300

# The timm arguments that make a ViT or a Swin transformer accept any image size. CNNs need none.
_DYNAMIC_SIZE_ARGUMENTS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


def detector() -> nn.Module:
    """The torch.hub entry point: return the model in this file's directory, in evaluation mode."""
    directory = Path(__file__).parent
    model = build_exported_model(directory)
    model.load_state_dict(torch.load(directory / WEIGHTS_FILE_NAME, weights_only=True))
    return model.eval()


def build_exported_model(directory: Path) -> Any:
    """Build the model that `directory`/detector.json describes, with random weights.

    The file's `class_names`, `architecture` and `preprocessing` become attributes of the model.
    """
    metadata = json.loads((directory / METADATA_FILE_NAME).read_bytes())
    model = build_model(metadata["architecture"], len(metadata["class_names"]))
    model.class_names = metadata["class_names"]
    model.architecture = metadata["architecture"]
    model.preprocessing = preprocessing = metadata["preprocessing"]

    transform, resize = model.transform, preprocessing["resize"]
    transform.image_mean, transform.image_std = preprocessing["mean"], preprocessing["std"]
    transform.min_size, transform.max_size = (resize["min_size"],), resize["max_size"]
    if resize["rule"] == "fit":
        # This rule resizes uint8 values, so normalization has to move from before to after it.
        transform.resize = partial(
            _resize_and_normalize, resize["min_size"], resize["max_size"], transform.normalize
        )
        transform.normalize = lambda image: image
    return model


def build_model(architecture: dict[str, Any], class_count: int, download: bool = False) -> Any:
    """Build a torchvision detector with untrained heads.

    Args:
        architecture: A torchvision model's name under BUILTIN, or the settings of a Faster R-CNN
            or FCOS on a timm backbone.
        class_count: The number of outputs including the background: torchvision's `num_classes`.
        download: Whether to load a timm backbone's pretrained weights, if BACKBONE.PRETRAINED.
    """
    if "BUILTIN" in architecture:
        model = torchvision.models.get_model(
            architecture["BUILTIN"], weights_backbone=None, num_classes=class_count
        )
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = architecture["NORM_EPS"]
        return model
    backbone = _TimmFPN(
        architecture["BACKBONE"]["NAME"],
        pretrained=download and architecture["BACKBONE"]["PRETRAINED"],
        strides=architecture["FPN"]["STRIDES"],
        out_channels=architecture["FPN"]["OUT_CHANNELS"],
    )
    if "FCOS_CONVS" in architecture:
        return _build_fcos(backbone, class_count, architecture["FCOS_CONVS"])
    return _build_faster_rcnn(backbone, class_count, architecture["RPN"], architecture["ROI_HEADS"])


class _TimmFPN(nn.Module):
    """A timm backbone with an FPN.

    If the backbone has no feature map at one of `strides`, as in a ViT, the nearest is resized.
    """

    def __init__(
        self, name: str, pretrained: bool, strides: Sequence[int], out_channels: int
    ) -> None:
        super().__init__()
        feature_info = create_timm_backbone(name).feature_info
        stage_strides = dict(zip(feature_info.out_indices, feature_info.reduction(), strict=True))
        level_stages = [_find_nearest_stage(stage_strides, stride) for stride in strides]
        out_indices = sorted(set(level_stages))
        self.body = create_timm_backbone(name, pretrained=pretrained, out_indices=out_indices)
        # For each FPN level, the index of its input among the outputs of `body`.
        self.input_indices = [out_indices.index(stage) for stage in level_stages]
        self.input_strides = strides
        self.channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")

        # As in the FPN paper, a pyramid that reaches stride 32 gets one more level.
        has_extra_level = strides[-1] == 32
        self.output_strides = [*strides, 64] if has_extra_level else strides
        in_channels = [self.body.feature_info.channels()[index] for index in self.input_indices]
        self.fpn = FeaturePyramidNetwork(
            in_channels, out_channels, LastLevelMaxPool() if has_extra_level else None
        )
        self.out_channels = out_channels
        self.mean, self.std = self.body.pretrained_cfg["mean"], self.body.pretrained_cfg["std"]

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        stage_outputs = self.body(pixels)
        feature_maps = {}
        levels = zip(self.input_indices, self.input_strides, strict=True)
        for level, (index, stride) in enumerate(levels):
            feature_map = stage_outputs[index]
            if self.channels_last:
                feature_map = feature_map.permute(0, 3, 1, 2)
            size = pixels.shape[2] // stride, pixels.shape[3] // stride
            if feature_map.shape[2:] != size:
                feature_map = F.interpolate(feature_map, size, mode="bilinear")
            feature_maps[str(level)] = feature_map
        return self.fpn(feature_maps)


def _build_fcos(backbone: _TimmFPN, class_count: int, convolution_count: int) -> nn.Module:
    head = FCOSHead(backbone.out_channels, 1, class_count, convolution_count)
    # Distances pass through a ReLU, so one that starts negative everywhere gets no gradient.
    nn.init.constant_(head.regression_head.bbox_reg.bias, FCOS_INITIAL_DISTANCE)
    anchor_sizes = [[stride] for stride in backbone.output_strides]
    return FCOS(
        backbone,
        class_count,
        image_mean=backbone.mean,
        image_std=backbone.std,
        anchor_generator=AnchorGenerator(anchor_sizes, [[1.0]] * len(anchor_sizes)),
        head=head,
        score_thresh=FCOS_SCORE_THRESHOLD,
        topk_candidates=FCOS_TOPK_CANDIDATES,
    )


def _build_faster_rcnn(
    backbone: _TimmFPN, class_count: int, rpn: dict[str, Any], roi_heads: dict[str, Any]
) -> nn.Module:
    """`rpn` and `roi_heads` are the RPN and ROI_HEADS sections of the architecture."""
    level_count = len(backbone.output_strides)
    default_sizes = [[ANCHOR_SIZE_PER_STRIDE * stride] for stride in backbone.output_strides]
    anchor_sizes = rpn["ANCHOR_SIZES"] or default_sizes
    has_equal_lengths = len(set(map(len, anchor_sizes))) == 1
    if len(anchor_sizes) != level_count or not has_equal_lengths or not anchor_sizes[0]:
        raise ValueError(f"MODEL.RPN.ANCHOR_SIZES needs {level_count} lists of equal length")
    pooled_levels = [str(level) for level in range(len(backbone.input_strides))]
    resolution = roi_heads["POOLER_RESOLUTION"]
    return FasterRCNN(
        backbone,
        image_mean=backbone.mean,
        image_std=backbone.std,
        rpn_anchor_generator=AnchorGenerator(anchor_sizes, [rpn["ASPECT_RATIOS"]] * level_count),
        rpn_batch_size_per_image=rpn["BATCH_SIZE_PER_IMAGE"],
        rpn_pre_nms_top_n_train=rpn["PRE_NMS_TOPK_TRAIN"],
        rpn_post_nms_top_n_train=rpn["POST_NMS_TOPK_TRAIN"],
        rpn_pre_nms_top_n_test=rpn["PRE_NMS_TOPK_TEST"],
        rpn_post_nms_top_n_test=rpn["POST_NMS_TOPK_TEST"],
        box_roi_pool=MultiScaleRoIAlign(pooled_levels, resolution, ROI_SAMPLING_RATIO),
        box_head=TwoMLPHead(backbone.out_channels * resolution**2, roi_heads["FC_DIM"]),
        box_predictor=FastRCNNPredictor(roi_heads["FC_DIM"], class_count),
        box_batch_size_per_image=roi_heads["BATCH_SIZE_PER_IMAGE"],
        box_score_thresh=roi_heads["SCORE_THRESH_TEST"],
    )


def _resize_and_normalize(
    max_height: int, max_width: int, normalize: Any, image: Tensor, target: Any
) -> tuple[Any, Any]:
    """Fit `image` in `max_height` x `max_width` with antialiasing, which torchvision omits."""
    scale = min(max_height / image.shape[1], max_width / image.shape[2])
    size = [max(1, int(side * scale)) for side in image.shape[1:]]
    pixels = (image[None] * 255).round().byte().cpu()
    pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)[0].to(image.device)
    if target:
        target = target | {"boxes": target["boxes"] * scale}
    return normalize(pixels / 255), target


def create_timm_backbone(name: str, **arguments: Any) -> Any:
    """Return timm's feature extractor `name`, built with `arguments` for images of any size."""
    import timm  # a slow import, which only these backbones need

    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}")
    for size_arguments in _DYNAMIC_SIZE_ARGUMENTS:
        with suppress(TypeError):
            return timm.create_model(name, features_only=True, **arguments, **size_arguments)
    return timm.create_model(name, features_only=True, **arguments)


def _find_nearest_stage(stage_strides: dict[int, int], stride: int) -> int:
    """Return the key in `stage_strides` whose value is nearest to `stride`; the last if tied."""
    return min(
        reversed(stage_strides), key=lambda stage: abs(math.log2(stage_strides[stage] / stride))
    )

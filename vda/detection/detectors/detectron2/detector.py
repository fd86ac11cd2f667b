"""Wrappers of detectron2's Faster R-CNN and RetinaNet, which read the model's settings."""

from pathlib import Path
from typing import Any

import torch
from detectron2 import layers
from detectron2.config import CfgNode
from ruamel.yaml import YAML
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from vda.data.resize import Resize
from vda.detection.detectors.dense import DenseDetector, DenseHead
from vda.detection.detectors.detectron2.config import (
    CONFIG_FILE_NAME,
    get_changed_settings,
    get_head_section,
)
from vda.detection.detectors.outputs import OutputNames, format_output_names
from vda.detection.detectors.pyramid import PostprocessConfig, PyramidDetector
from vda.detection.detectors.rcnn import MAX_NMS_CANDIDATES, FasterRCNN, RoIHeads
from vda.detection.detectors.rpn import RegionProposalNetwork
from vda.detection.detectors.saved import Preprocessing
from vda.detection.ops.anchors import AnchorGenerator
from vda.detection.ops.boxes import BoxCoder
from vda.detection.ops.matching import BalancedSampler, IoUMatcher
from vda.engine.acceleration.layers import FastConv2d, FrozenNorm, freeze_norms
from vda.engine.checkpoint import save_tensors
from vda.errors import UserError

WEIGHTS_FILE_NAME = "model.pth"
# detectron2's default SCORE_THRESH_TEST. A demo config's higher value would truncate the AP.
MAX_SCORE_THRESHOLD = 0.05
MIN_BOX_SIZE_EPSILON = 1e-6  # detectron2 compares sizes with >, and vda's RPN with >=
STATISTICS_DECIMALS = 9  # removes the rounding error of dividing and multiplying by 255


class _Conv2d(FastConv2d):
    """`FastConv2d` with the norm and activation of detectron2's `Conv2d`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _apply_norm_and_activation(self, super().forward(inputs))


class _DeformConv(nn.Module):
    """Runs on torchvision's operator. detectron2's needs a GPU for gradients and modulation."""

    def forward(self: Any, inputs: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        # The operator has no bfloat16 on a CPU, and may lack MPS kernels for one of the passes.
        device = torch.device("cpu") if inputs.is_mps else inputs.device
        *tensors, mask = (
            None if tensor is None else tensor.to(device, torch.float32)
            for tensor in (inputs, offset, self.weight, self.bias, mask)
        )
        outputs = deform_conv2d(*tensors, self.stride, self.padding, self.dilation, mask)
        return _apply_norm_and_activation(self, outputs.to(inputs.device))


def _apply_norm_and_activation(convolution: Any, outputs: Tensor) -> Tensor:
    """detectron2 stores these optional layers as attributes of the `convolution`."""
    for layer in filter(None, (convolution.norm, convolution.activation)):
        outputs = layer(outputs)
    return outputs


class Detectron2Detector(PyramidDetector):
    """The backbone, serialization and export that all detectron2 detectors have in common.

    Args:
        model: The result of detectron2's `build_model`. Its layers are modified in place.
        config: The config from which it was built.
        output_names: The class name of each of its outputs.
    """

    framework = "detectron2"
    in_features: list[str]  # the names of the backbone outputs that the heads read

    def __init__(self, model: Any, config: CfgNode, output_names: OutputNames) -> None:
        min_size, max_size = config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST
        preprocessing = Preprocessing(
            resize=Resize(min_size=min_size, max_size=max_size, rule="detectron2"),
            mean=tuple(value / 255 for value in config.MODEL.PIXEL_MEAN),
            std=tuple(value / 255 for value in config.MODEL.PIXEL_STD),
            bgr=config.INPUT.FORMAT == "BGR",
        )
        super().__init__(model.requires_grad_(), output_names, preprocessing)
        self.config = config
        self.original_output_names = output_names
        self.size_multiple = model.backbone.size_divisibility or 1
        freeze_norms(model)
        for module in model.modules():
            if type(module) is layers.Conv2d:
                module.__class__ = _Conv2d
                if isinstance(module.norm, FrozenNorm):
                    module.fold(module.norm)
            elif type(module) in (layers.DeformConv, layers.ModulatedDeformConv):
                module.__class__ = _DeformConv

    def run_backbone(self, pixels: Tensor) -> list[Tensor]:
        feature_maps = self.model.backbone(pixels)
        return [feature_maps[name] for name in self.in_features]

    def get_bottom_up(self) -> nn.Module:
        return getattr(self.model.backbone, "bottom_up", self.model.backbone)

    def get_architecture(self) -> dict[str, Any]:
        config, preprocessing = self.config.clone(), self.preprocessing
        config.INPUT.MIN_SIZE_TEST = preprocessing.resize.min_size
        config.INPUT.MAX_SIZE_TEST = preprocessing.resize.max_size
        get_head_section(config).NUM_CLASSES = len(self._get_foreground_names())
        for key, values in ("PIXEL_MEAN", preprocessing.mean), ("PIXEL_STD", preprocessing.std):
            config.MODEL[key] = [round(255 * value, STATISTICS_DECIMALS) for value in values]
        config.MODEL.WEIGHTS = ""
        if self.outputs.names != self.original_output_names:
            # The metadata of these datasets would give the wrong class names.
            config.DATASETS.TRAIN = config.DATASETS.TEST = ()
        # Only a backbone from outside detectron2 can read keys that detectron2 does not define.
        has_custom_backbone = not type(self.get_bottom_up()).__module__.startswith("detectron2.")
        return get_changed_settings(config, include_unknown_keys=has_custom_backbone)

    def export(self, directory: Path, final_directory: Path) -> None:
        settings = self.get_architecture()
        settings["MODEL"]["WEIGHTS"] = str(final_directory.absolute() / WEIGHTS_FILE_NAME)
        settings["MODEL"]["DEVICE"] = "cuda" if torch.cuda.is_available() else "cpu"
        yaml = YAML(typ="safe", pure=True)
        yaml.version = 1, 1  # detectron2 reads with PyYAML, which would parse 1e-05 as a string
        yaml.dump(settings, directory / CONFIG_FILE_NAME)
        checkpoint = {
            "model": self.get_framework_state_dict(),
            "class_names": self._get_foreground_names(),
        }
        save_tensors(directory / WEIGHTS_FILE_NAME, checkpoint)

    def _get_foreground_names(self) -> list[str]:
        """Return the names of all outputs except the background, which is last if there is one."""
        return format_output_names(self.outputs.names[: self.background])


class Detectron2RCNN(Detectron2Detector, FasterRCNN):
    """detectron2's GeneralizedRCNN, box branch only. `output_names` omits the background."""

    background = -1

    def __init__(self, model: Any, config: CfgNode, output_names: OutputNames) -> None:
        super().__init__(model, config, (*output_names, None))
        rpn, heads = model.proposal_generator, model.roi_heads
        predictor, box_head_config = heads.box_predictor, config.MODEL.ROI_BOX_HEAD
        self.in_features = list(rpn.in_features)
        pooled_features = list(config.MODEL.ROI_HEADS.IN_FEATURES)
        if pooled_features != self.in_features[: len(pooled_features)]:
            raise UserError(
                f"MODEL.ROI_HEADS.IN_FEATURES {pooled_features} must be a prefix of "
                f"MODEL.RPN.IN_FEATURES {self.in_features}"
            )
        boundary_threshold = rpn.anchor_boundary_thresh  # negative for no limit
        self.rpn = RegionProposalNetwork(
            tower=rpn.rpn_head.conv,
            objectness=rpn.rpn_head.objectness_logits,
            deltas=rpn.rpn_head.anchor_deltas,
            anchor_generator=_convert_anchor_generator(rpn.anchor_generator),
            sampler=_build_sampler(rpn, rpn.anchor_matcher),
            box_coder=_build_box_coder(rpn, rpn.loss_weight["loss_rpn_loc"]),
            pre_nms_topk=(rpn.pre_nms_topk[False], rpn.pre_nms_topk[True]),
            post_nms_topk=(rpn.post_nms_topk[False], rpn.post_nms_topk[True]),
            nms_threshold=rpn.nms_thresh,
            min_box_size=rpn.min_box_size + MIN_BOX_SIZE_EPSILON,
            objectness_loss_weight=rpn.loss_weight["loss_rpn_cls"],
            boundary_threshold=boundary_threshold if boundary_threshold >= 0 else None,
        )
        self.roi_heads = RoIHeads(
            classifier=predictor.cls_score,
            deltas=predictor.bbox_pred,
            level_count=len(pooled_features),
            pooler_resolution=box_head_config.POOLER_RESOLUTION,
            sampling_ratio=box_head_config.POOLER_SAMPLING_RATIO,
            aligned=box_head_config.POOLER_TYPE == "ROIAlignV2",
            sampler=_build_sampler(heads, heads.proposal_matcher),
            box_coder=_build_box_coder(predictor, predictor.loss_weight["loss_box_reg"]),
            postprocess=_read_postprocess_config(predictor, config),
            class_agnostic=box_head_config.CLS_AGNOSTIC_BBOX_REG,
            append_ground_truth=heads.proposal_append_gt,
        )
        self.finish_initialization()

    def run_box_head(self, pooled: Tensor) -> Tensor:
        heads = self.model.roi_heads
        if hasattr(heads, "res5"):  # Res5ROIHeads, of the C4 models
            return heads.res5(pooled).mean((2, 3))
        return heads.box_head(pooled).flatten(1)


class Detectron2RetinaNet(Detectron2Detector, DenseDetector):
    """detectron2's RetinaNet."""

    background = None

    def __init__(self, model: Any, config: CfgNode, output_names: OutputNames) -> None:
        super().__init__(model, config, output_names)
        self.in_features = list(model.head_in_features)
        self.head = DenseHead(
            class_tower=model.head.cls_subnet,
            classifier=model.head.cls_score,
            box_tower=model.head.bbox_subnet,
            deltas=model.head.bbox_pred,
            anchor_generator=_convert_anchor_generator(model.anchor_generator),
            matcher=_convert_matcher(model.anchor_matcher),
            box_coder=_build_box_coder(model, loss_weight=1.0),
            postprocess=_read_postprocess_config(model, config),
            pre_nms_topk=model.test_topk_candidates,
            focal_alpha=model.focal_loss_alpha,
            focal_gamma=model.focal_loss_gamma,
            clip_before_nms=False,
        )
        self.finish_initialization()


def _convert_anchor_generator(generator: Any) -> AnchorGenerator:
    return AnchorGenerator(generator.cell_anchors, generator.strides, generator.offset)


def _convert_matcher(matcher: Any) -> IoUMatcher:
    # `thresholds` is [-inf, low, high, inf], or [-inf, threshold, inf].
    high_threshold, low_threshold = matcher.thresholds[-2], matcher.thresholds[1]
    return IoUMatcher(high_threshold, low_threshold, matcher.allow_low_quality_matches)


def _build_sampler(module: Any, matcher: Any) -> BalancedSampler:
    return BalancedSampler(
        module.batch_size_per_image, module.positive_fraction, _convert_matcher(matcher)
    )


def _build_box_coder(module: Any, loss_weight: float) -> BoxCoder:
    weights = tuple(module.box2box_transform.weights)
    return BoxCoder(weights, module.box_reg_loss_type, module.smooth_l1_beta, loss_weight)


def _read_postprocess_config(module: Any, config: CfgNode) -> PostprocessConfig:
    max_detections = config.TEST.DETECTIONS_PER_IMAGE  # negative for no limit
    return PostprocessConfig(
        score_threshold=min(module.test_score_thresh, MAX_SCORE_THRESHOLD),
        nms_threshold=module.test_nms_thresh,
        max_detections=MAX_NMS_CANDIDATES if max_detections < 0 else max_detections,
    )

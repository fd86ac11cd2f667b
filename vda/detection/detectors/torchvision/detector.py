"""Wrappers of torchvision's Faster R-CNN, RetinaNet and FCOS, which read the model's settings."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision.models import detection

from vda.data.resize import Resize
from vda.detection.detectors.dense import DenseDetector, DenseHead, EdgeDistanceCoder
from vda.detection.detectors.outputs import OutputNames, format_output_names
from vda.detection.detectors.pyramid import PostprocessConfig, PyramidDetector
from vda.detection.detectors.rcnn import FasterRCNN, RoIHeads
from vda.detection.detectors.rpn import RegionProposalNetwork
from vda.detection.detectors.saved import Preprocessing
from vda.detection.detectors.torchvision import hubconf
from vda.detection.ops.anchors import AnchorGenerator
from vda.detection.ops.boxes import BoxCoder
from vda.detection.ops.matching import BalancedSampler, CentreSamplingMatcher, IoUMatcher
from vda.engine.acceleration.layers import freeze_norms
from vda.engine.checkpoint import save_tensors
from vda.files import write_json

SMOOTH_L1_BETA = 1 / 9  # hard-coded in torchvision's RPN and RoIHeads


def wrap_model(
    model: Any, settings: dict[str, Any], output_names: OutputNames
) -> "TorchvisionDetector":
    """Return a `Detector` that wraps `model`.

    Args:
        model: A torchvision Faster R-CNN, RetinaNet or FCOS. Its layers are modified in place.
        settings: The architecture from which `hubconf.build_model` rebuilds it.
        output_names: The class name of each of its outputs.
    """
    wrapper = TorchvisionRCNN if isinstance(model, detection.FasterRCNN) else TorchvisionDense
    return wrapper(model, settings, output_names)


class TorchvisionDetector(PyramidDetector):
    """The backbone, serialization and export that all torchvision detectors have in common."""

    framework = "torchvision"

    def __init__(self, model: Any, settings: dict[str, Any], output_names: OutputNames) -> None:
        transform = model.transform
        preprocessing = Preprocessing(
            resize=Resize(min_size=transform.min_size[-1], max_size=transform.max_size),
            mean=transform.image_mean,
            std=transform.image_std,
        )
        super().__init__(model, output_names, preprocessing)
        self.settings = settings
        self.background = None if output_names[0] else 0
        self.has_pretrained_backbone = "BUILTIN" in settings or settings["BACKBONE"]["PRETRAINED"]
        if self.has_pretrained_backbone:
            freeze_norms(model)
        model.requires_grad_()

    def run_backbone(self, pixels: Tensor) -> list[Tensor]:
        return list(self.model.backbone(pixels).values())

    def get_bottom_up(self) -> nn.Module:
        return self.model.backbone.body

    def get_architecture(self) -> dict[str, Any]:
        return self.settings

    def export(self, directory: Path, final_directory: Path) -> None:
        metadata = {
            "architecture": self.settings,
            "class_names": format_output_names(self.outputs.names),
            "preprocessing": self.preprocessing.model_dump(),
        }
        write_json(directory / hubconf.METADATA_FILE_NAME, metadata)
        save_tensors(directory / hubconf.WEIGHTS_FILE_NAME, self.get_framework_state_dict())
        shutil.copyfile(hubconf.__file__, directory / "hubconf.py")


class TorchvisionRCNN(TorchvisionDetector, FasterRCNN):
    """torchvision's Faster R-CNN."""

    def __init__(self, model: Any, settings: dict[str, Any], output_names: OutputNames) -> None:
        super().__init__(model, settings, output_names)
        rpn, heads, pooler = model.rpn, model.roi_heads, model.roi_heads.box_roi_pool
        self.rpn = RegionProposalNetwork(
            tower=rpn.head.conv,
            objectness=rpn.head.cls_logits,
            deltas=rpn.head.bbox_pred,
            anchor_generator=AnchorGenerator(rpn.anchor_generator.cell_anchors),
            sampler=_convert_sampler(rpn),
            box_coder=BoxCoder(rpn.box_coder.weights, smooth_l1_beta=SMOOTH_L1_BETA),
            pre_nms_topk=(rpn._pre_nms_top_n["testing"], rpn._pre_nms_top_n["training"]),
            post_nms_topk=(rpn._post_nms_top_n["testing"], rpn._post_nms_top_n["training"]),
            nms_threshold=rpn.nms_thresh,
            min_box_size=rpn.min_size,
            score_threshold=rpn.score_thresh,
        )
        self.roi_heads = RoIHeads(
            classifier=heads.box_predictor.cls_score,
            deltas=heads.box_predictor.bbox_pred,
            level_count=min(len(pooler.featmap_names), len(model.backbone.fpn.layer_blocks)),
            pooler_resolution=pooler.output_size[0],
            sampling_ratio=pooler.sampling_ratio,
            aligned=False,
            sampler=_convert_sampler(heads),
            box_coder=BoxCoder(heads.box_coder.weights, smooth_l1_beta=SMOOTH_L1_BETA),
            postprocess=_read_postprocess_config(heads),
        )
        self.finish_initialization()

    def run_box_head(self, pooled: Tensor) -> Tensor:
        return self.model.roi_heads.box_head(pooled)


class TorchvisionDense(TorchvisionDetector, DenseDetector):
    """torchvision's RetinaNet or FCOS."""

    def __init__(self, model: Any, settings: dict[str, Any], output_names: OutputNames) -> None:
        super().__init__(model, settings, output_names)
        class_head, box_head = model.head.classification_head, model.head.regression_head
        model_specific: dict[str, Any]
        if isinstance(model, detection.FCOS):
            model_specific = {
                "matcher": CentreSamplingMatcher(model.center_sampling_radius),
                "box_coder": EdgeDistanceCoder(weights=(), loss_type="giou"),
                "centredness": box_head.bbox_ctrness,
            }
        else:
            model_specific = {
                "matcher": _convert_matcher(model.proposal_matcher),
                "box_coder": BoxCoder(model.box_coder.weights, box_head._loss_type),
                "normalize_per_image": True,
            }
        self.head = DenseHead(
            class_tower=class_head.conv,
            classifier=class_head.cls_logits,
            box_tower=box_head.conv,
            deltas=box_head.bbox_reg,
            anchor_generator=AnchorGenerator(model.anchor_generator.cell_anchors),
            postprocess=_read_postprocess_config(model),
            pre_nms_topk=model.topk_candidates,
            **model_specific,
        )
        self.finish_initialization()


def _convert_matcher(matcher: Any) -> IoUMatcher:
    return IoUMatcher(
        matcher.high_threshold, matcher.low_threshold, matcher.allow_low_quality_matches
    )


def _convert_sampler(module: Any) -> BalancedSampler:
    """Convert the sampler and matcher of `module`, a torchvision RPN or RoIHeads."""
    sampler, matcher = module.fg_bg_sampler, _convert_matcher(module.proposal_matcher)
    return BalancedSampler(sampler.batch_size_per_image, sampler.positive_fraction, matcher)


def _read_postprocess_config(module: Any) -> PostprocessConfig:
    return PostprocessConfig(module.score_thresh, module.nms_thresh, module.detections_per_img)

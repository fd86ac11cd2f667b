"""The settings of torchvision detectors: built-in models, and models on a timm backbone."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vda.options import Fraction01, Options

FPN_STRIDES = 2, 4, 8, 16, 32


class BackboneOptions(Options):
    """MODEL.BACKBONE: a timm model, frozen up to stride 2 ** `freeze_at`."""

    name: str = "resnet50.a1_in1k"
    pretrained: bool = True
    freeze_at: NonNegativeInt = 2


class FPNOptions(Options):
    """MODEL.FPN: the levels and channels of the feature pyramid."""

    strides: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (4, 8, 16, 32)
    out_channels: PositiveInt = 256

    @model_validator(mode="after")
    def _check_consecutive_strides(self) -> Self:
        level_count = len(self.strides)
        valid_strides = [
            FPN_STRIDES[start : start + level_count] for start in range(len(FPN_STRIDES))
        ]
        if self.strides not in valid_strides:
            raise ValueError("STRIDES must be consecutive among 2, 4, 8, 16, 32")
        return self


class RPNOptions(Options):
    """MODEL.RPN, with detectron2's key names. `anchor_sizes` has one tuple per level."""

    anchor_sizes: tuple[tuple[PositiveInt, ...], ...] | None = None
    aspect_ratios: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.5, 1.0, 2.0)
    batch_size_per_image: PositiveInt = 256
    pre_nms_topk_train: PositiveInt = 2000
    post_nms_topk_train: PositiveInt = 2000
    pre_nms_topk_test: PositiveInt = 1000
    post_nms_topk_test: PositiveInt = 1000


class RoIOptions(Options):
    """MODEL.ROI_HEADS, with detectron2's key names."""

    batch_size_per_image: PositiveInt = 512
    pooler_resolution: PositiveInt = 7
    fc_dim: PositiveInt = 1024
    score_thresh_test: Fraction01 = 0.01


class TimmArchitecture(Options):
    """Faster R-CNN on a timm backbone. The defaults give `fasterrcnn_resnet50_fpn`'s network."""

    backbone: BackboneOptions = BackboneOptions()
    fpn: FPNOptions = FPNOptions()
    rpn: RPNOptions = RPNOptions()
    roi_heads: RoIOptions = RoIOptions()


class BuiltinArchitecture(Options):
    """A model from `torchvision.models.detection`."""

    builtin: str  # its name for `get_model`
    norm_eps: float = 1e-5  # the first COCO checkpoints were trained with 0


class CompactArchitecture(Options):
    """FCOS on the first three stages of a ResNet-18."""

    backbone: BackboneOptions = BackboneOptions(name="resnet18.a1_in1k")
    fpn: FPNOptions = FPNOptions(strides=(8, 16), out_channels=64)
    fcos_convs: PositiveInt = 2  # convolutions in each of the head's towers

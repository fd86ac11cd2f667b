"""The loss and post-processing of each supported transformers model type."""

from dataclasses import replace
from typing import Any, NamedTuple

from vda.data.batches import SIZE_MULTIPLE
from vda.detection.detectors.transformers.input_sizes import SizeConstraint
from vda.detection.ops.set_loss import SetCriterion
from vda.errors import UserError

# Model types, by their classification loss.
SOFTMAX_TYPES = "detr", "table-transformer", "yolos"
FOCAL_TYPES = "conditional_detr", "dab-detr", "deformable_detr"
VARIFOCAL_TYPES = "rt_detr", "rt_detr_v2", "d_fine"
MATCHABILITY_TYPES = ("deimv2",)
IOU_AWARE_TYPES = "lw_detr", "rf_detr"
TRAINABLE_TYPES = (
    SOFTMAX_TYPES + FOCAL_TYPES + VARIFOCAL_TYPES + MATCHABILITY_TYPES + IOU_AWARE_TYPES
)
# Model types that are predictors only.
OWL_TYPES = "owlv2", "owlvit"
TEXT_PROMPTED_TYPES = *OWL_TYPES, "grounding-dino", "mm-grounding-dino"
FOCAL_MAX_DETECTIONS = 100  # the default `top_k` of these models' image processors
# For a model that was saved without its image processor.
DEFAULT_PROCESSORS = {
    "detr": "DetrImageProcessor",
    "table-transformer": "DetrImageProcessor",
    "yolos": "YolosImageProcessor",
    "conditional_detr": "ConditionalDetrImageProcessor",
    "dab-detr": "ConditionalDetrImageProcessor",
    "deformable_detr": "DeformableDetrImageProcessor",
    "lw_detr": "DeformableDetrImageProcessor",
    "rf_detr": "RfDetrImageProcessor",
    **dict.fromkeys(VARIFOCAL_TYPES + MATCHABILITY_TYPES, "RTDetrImageProcessor"),
}
# The (height, width) for models that cannot take their processor's default size. They are those of
# LW-DETR and of RF-DETR Base.
DEFAULT_SIZES = {"lw_detr": (640, 640), "rf_detr": (560, 560)}


class ModelFamily(NamedTuple):
    """The behaviour that differs between model types."""

    criterion: SetCriterion
    uses_pixel_mask: bool  # if so, boxes are normalized by the image size, else by the padded size
    max_detections: int  # per image
    has_auxiliary_losses: bool = False  # on the encoder's proposals and every decoder layer
    # Group DETR (Chen et al. 2023) trains this many groups of queries, and infers with the first.
    group_count: int = 1
    size_constraint: SizeConstraint | None = None

    @property
    def uses_softmax(self) -> bool:
        return self.criterion.class_loss_type == "softmax"


def get_model_family(config: Any, source: object) -> ModelFamily:
    """Return the family of the transformers `config`. An error message names `source`."""
    model_type = config.model_type
    if model_type in TEXT_PROMPTED_TYPES:
        raise UserError(
            f"{source}: is a text-prompted {model_type} model, which vda can run but cannot train "
            "or export. Name its classes with --classes in `vda detect`, or let it teach another "
            "model with `vda adapt --compact` or `--teacher`. In Python, use load_predictor."
        )
    if model_type in VARIFOCAL_TYPES:
        return _get_varifocal_family(config)
    if model_type in MATCHABILITY_TYPES:
        return _get_matchability_family(config)
    if model_type not in TRAINABLE_TYPES:
        supported = ", ".join(TRAINABLE_TYPES)
        raise UserError(f"{source}: is a {model_type} model. vda supports {supported}.")
    cost_weights = config.class_cost, config.bbox_cost, config.giou_cost
    loss_weights = 1.0, config.bbox_loss_coefficient, config.giou_loss_coefficient
    if model_type in IOU_AWARE_TYPES:
        loss_weights = config.class_loss_coefficient, *loss_weights[1:]
        criterion = SetCriterion(
            "iou_aware", cost_weights, loss_weights, focal_alpha=config.focal_alpha
        )
        return ModelFamily(
            criterion,
            # The backbone ignores the mask, and the decoder rounds it to whole patches.
            uses_pixel_mask=False,
            max_detections=FOCAL_MAX_DETECTIONS if model_type == "lw_detr" else config.num_queries,
            has_auxiliary_losses=config.auxiliary_loss,
            group_count=config.group_detr,
            size_constraint=_get_window_constraint(config),
        )
    if model_type in FOCAL_TYPES:
        criterion = SetCriterion(
            "focal", cost_weights, loss_weights, focal_alpha=config.focal_alpha
        )
        return ModelFamily(criterion, uses_pixel_mask=True, max_detections=FOCAL_MAX_DETECTIONS)
    criterion = SetCriterion(
        "softmax", cost_weights, loss_weights, background_weight=config.eos_coefficient
    )
    if model_type == "yolos":
        return ModelFamily(
            criterion, uses_pixel_mask=False, max_detections=config.num_detection_tokens
        )
    return ModelFamily(criterion, uses_pixel_mask=True, max_detections=config.num_queries)


def _get_varifocal_family(config: Any) -> ModelFamily:
    focal_cost_parameters = config.matcher_alpha, config.matcher_gamma
    criterion = SetCriterion(
        "varifocal",
        cost_weights=(
            config.matcher_class_cost,
            config.matcher_bbox_cost,
            config.matcher_giou_cost,
        ),
        loss_weights=(config.weight_loss_vfl, config.weight_loss_bbox, config.weight_loss_giou),
        focal_alpha=config.focal_loss_alpha,
        focal_gamma=config.focal_loss_gamma,
        focal_cost_parameters=focal_cost_parameters if config.use_focal_loss else None,
    )
    return ModelFamily(
        criterion,
        uses_pixel_mask=False,
        max_detections=config.num_queries,
        has_auxiliary_losses=config.auxiliary_loss,
    )


def _get_matchability_family(config: Any) -> ModelFamily:
    family = _get_varifocal_family(config)
    criterion = replace(
        family.criterion,
        class_loss_type="matchability",
        loss_weights=(config.weight_loss_mal, config.weight_loss_bbox, config.weight_loss_giou),
        focal_alpha=1.0 if config.mal_alpha is None else config.mal_alpha,
        shares_box_matches=config.use_dense_one_to_one,
    )
    min_area = config.num_queries * min(config.feat_strides) ** 2
    return family._replace(
        criterion=criterion, size_constraint=SizeConstraint(SIZE_MULTIPLE, min_area)
    )


def _get_window_constraint(config: Any) -> SizeConstraint:
    """Return the sizes that the backbone of LW-DETR or RF-DETR can divide into equal windows."""
    backbone = config.backbone_config
    if config.model_type == "lw_detr":
        stride = backbone.patch_size / max(config.projector_scale_factors)
        window_multiple = backbone.patch_size * backbone.num_windows_side
        return SizeConstraint(window_multiple, round(config.num_queries * stride**2))
    # transformers 5.27 swaps a window's height and width, which permutes a non-square feature map.
    return SizeConstraint(
        backbone.patch_size * backbone.num_windows,
        config.num_queries * backbone.patch_size**2,
        square=backbone.num_windows > 1,
    )

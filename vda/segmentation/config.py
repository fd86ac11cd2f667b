"""The schema of a segmentation training config. docs/segmentation.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from vda.data.augmentation.photometric import PhotometricAugmentation
from vda.engine.run_config import BaseDatasetOptions, RunConfig
from vda.options import Fraction01, Names, Options
from vda.segmentation.methods.adversarial import AdversarialOptions
from vda.segmentation.methods.base import MethodOptions
from vda.segmentation.methods.self_training import MaskedConsistencyOptions, SelfTrainingOptions
from vda.segmentation.models.decoder import DecoderOptions

MAX_CROP = 4096  # pixels
# The classes that a person outlines as a whole, and those that a renderer shows through them.
DEFAULT_HOLES = {
    "vegetation": ("sky", "building", "sidewalk"),
    "fence": ("sky", "building", "sidewalk", "road", "vegetation"),
}


def _check_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("expected [MINIMUM, MAXIMUM]")
    return bounds


Zoom = Annotated[float, Field(ge=1 / 16, le=16)]
ZoomRange = Annotated[tuple[Zoom, Zoom], AfterValidator(_check_range)]


class BackboneOptions(Options):
    """MODEL.BACKBONE. An `lr_multiplier` of 0 freezes the backbone."""

    name: Annotated[str, Field(min_length=1)] = "facebook/dinov2-small"
    pretrained: bool = True
    lr_multiplier: NonNegativeFloat = 0


class ModelOptions(Options):
    """MODEL: the `weights` of a model to load, or else the architecture of a new one."""

    weights: str = ""
    backbone: BackboneOptions = BackboneOptions()
    decoder: DecoderOptions = DecoderOptions()
    device: str = "auto"


class InputOptions(PhotometricAugmentation):
    """INPUT: the image size, the sampling of crops, and their augmentation."""

    min_size: PositiveInt | None = None
    max_size: PositiveInt | None = None
    crop: Annotated[int, Field(ge=8, le=MAX_CROP)] = 512
    zoom: ZoomRange = (0.75, 1.5)
    target_zoom: ZoomRange = (0.9, 1.25)
    flip: Fraction01 = 0.5
    erase: Fraction01 = 0
    rare_class_temperature: PositiveFloat | None = 0.1
    fill_holes: dict[str, Names] | None = DEFAULT_HOLES
    hole_size: Annotated[int, Field(ge=1, le=255)] = 13
    views: NonNegativeInt = 0


class LossOptions(Options):
    """LOSS: the supervised loss."""

    class_balance: Fraction01 = 0.3
    jaccard: NonNegativeFloat = 0


class LabellerOptions(Options):
    """ADAPT.LABELLER: a frozen DINOv2 whose decoder is trained on the source."""

    backbone: Annotated[str, Field(min_length=1)] = "facebook/dinov2-base"
    steps: PositiveInt = 400
    base_lr: PositiveFloat = 4e-3
    dropout: Fraction01 = 0.5
    images: PositiveInt | None = None
    zooms: Annotated[tuple[Zoom, ...], Field(min_length=1)] = (1.5,)
    refinement_steps: NonNegativeInt = 3


class RealLabelOptions(Options):
    """ADAPT.REAL_LABELS: labelled target images in every batch (Ros et al. 2016)."""

    dataset: Annotated[str, Field(min_length=1)]
    images: PositiveInt | None = None
    fraction: Annotated[float, Field(gt=0, lt=1)] = 0.25


class AdaptOptions(Options):
    """ADAPT. Each subsection enables one method, and methods combine."""

    burn_in: Annotated[float, Field(ge=0, lt=1)] = 0.25
    adversarial: AdversarialOptions | None = None
    self_training: SelfTrainingOptions | None = None
    masked_consistency: MaskedConsistencyOptions | None = None
    labeller: LabellerOptions | None = None
    real_labels: RealLabelOptions | None = None

    @property
    def enabled_methods(self) -> dict[str, Options]:
        """The enabled subsections, by name."""
        return {name: options for name, options in self if isinstance(options, Options)}

    @property
    def methods(self) -> dict[str, MethodOptions]:
        """The enabled subsections that add a loss on target images, by name."""
        return {name: options for name, options in self if isinstance(options, MethodOptions)}

    @property
    def needs_target(self) -> bool:
        """Whether any enabled method reads DATASETS.UNLABELED."""
        return bool(self.methods)

    @property
    def uses_real_labels(self) -> bool:
        """Whether training reads labels of the target domain."""
        return self.real_labels is not None

    @model_serializer(mode="wrap")
    def _omit_disabled_methods(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value is not None}


class TrainConfig(RunConfig):
    """All settings of one segmentation run."""

    task: Literal["segmentation"] = "segmentation"
    model: ModelOptions = ModelOptions()
    datasets: BaseDatasetOptions = BaseDatasetOptions()
    input: InputOptions = InputOptions()
    loss: LossOptions = LossOptions()
    adapt: AdaptOptions = AdaptOptions()

    @property
    def burn_in_steps(self) -> int:
        """The number of steps without target images: MAX_ITER if no method needs them."""
        steps = self.solver.max_iter
        return int(self.adapt.burn_in * steps) if self.adapt.needs_target else steps

    @model_validator(mode="after")
    def _check_labeller_is_used(self) -> Self:
        adapt = self.adapt
        if adapt.labeller and not (adapt.self_training or adapt.masked_consistency):
            raise ValueError("ADAPT.LABELLER needs ADAPT.SELF_TRAINING or MASKED_CONSISTENCY")
        return self

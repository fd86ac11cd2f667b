"""The config schema of a pose regression run. docs/pose.md documents every key."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from vda.classification.deep.config import ModelOptions
from vda.data.augmentation.photometric import PhotometricAugmentation
from vda.engine.run_config import RunConfig
from vda.options import Names, Options


class DatasetOptions(Options):
    """The DATASETS section."""

    train: str = ""  # Source images with poses.
    labeled: str = ""  # A few target images with poses.
    unlabeled: str = ""  # Target images, whose poses are not read.
    test: Names = ()


class AdaptOptions(Options):
    """The ADAPT section."""

    method: Literal["source_only", "joint", "domain_confusion", "pairwise"] = "source_only"
    burn_in: Annotated[float, Field(gt=0, lt=1)] = 0.3  # Fraction of the steps on the source only.
    # Both scale the gradient that reaches the network. They are not tuned.
    confusion_weight: PositiveFloat = 0.1
    contrastive_weight: PositiveFloat = 0.3

    @property
    def uses_confusion(self) -> bool:
        return self.method in ("domain_confusion", "pairwise")


class TrainConfig(RunConfig):
    """The complete config of a pose regression run."""

    task: Literal["pose"] = "pose"
    model: ModelOptions = ModelOptions()
    datasets: DatasetOptions = DatasetOptions()
    input: PhotometricAugmentation = PhotometricAugmentation()  # A warp would change the pose.
    adapt: AdaptOptions = AdaptOptions()

    @property
    def burn_in_steps(self) -> int:
        """The number of initial steps on the source only. For the baseline, that is all steps."""
        fraction = 1 if self.adapt.method == "source_only" else self.adapt.burn_in
        return max(1, int(fraction * self.solver.max_iter))

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        method, datasets = self.adapt.method, self.datasets
        if self.model.segments:
            raise ValueError("MODEL.SEGMENTS must be 0: pose regression takes images, not clips")
        if method in ("joint", "pairwise") and not datasets.labeled:
            raise ValueError(f"{method} needs target images with poses in DATASETS.LABELED")
        if self.adapt.uses_confusion and not (datasets.unlabeled or datasets.labeled):
            raise ValueError(f"{method} needs target images in DATASETS.UNLABELED")
        return self

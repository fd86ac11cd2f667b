"""The schema of a detection training config. docs/training.md describes every key."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import (
    AfterValidator,
    PositiveInt,
)

from vda.data.augmentation.geometric import GeometricAugmentation
from vda.data.augmentation.photometric import PhotometricAugmentation
from vda.detection.detectors.torchvision.architectures import TimmArchitecture
from vda.detection.methods.options import AdaptOptions
from vda.engine.run_config import BaseDatasetOptions, RunConfig
from vda.evaluation.average_precision import METRICS, parse_metric_names
from vda.options import Names


class ModelOptions(TimmArchitecture):
    """MODEL: a model to load, or else the architecture of a new one."""

    config: str = ""
    weights: str = ""
    class_names: Names = ()
    keep_classes: bool | None = None
    device: str = "auto"

    @property
    def initial_model(self) -> tuple[str, str]:
        """The name of the model to load and its separate weights file. Either may be empty."""
        return (self.config, self.weights) if self.config else (self.weights, "")


def _validate_metric_names(names: Sequence[str]) -> tuple[str, ...]:
    if not names or not all(name.lower() in METRICS for name in names):
        raise ValueError(f"expected some of {', '.join(METRICS)}")
    return parse_metric_names(names)


class DatasetOptions(BaseDatasetOptions):
    """DATASETS, with the AP protocols of the test datasets."""

    test_metrics: Annotated[Names, AfterValidator(_validate_metric_names)] = ("coco",)


class InputOptions(GeometricAugmentation, PhotometricAugmentation):
    """INPUT: the image size and the augmentation of both domains."""

    min_size: PositiveInt | None = None
    max_size: PositiveInt | None = None
    default_size: tuple[PositiveInt, PositiveInt] | None = None  # overrides the model's sizes


class TrainConfig(RunConfig):
    """All settings of one training run."""

    model: ModelOptions = ModelOptions()
    datasets: DatasetOptions = DatasetOptions()
    input: InputOptions = InputOptions()
    adapt: AdaptOptions = AdaptOptions()

    @property
    def burn_in_steps(self) -> int:
        """The number of source-only steps: MAX_ITER if no method changes training."""
        steps = self.solver.max_iter
        return int(self.adapt.burn_in * steps) if self.adapt.changes_training else steps

"""The config keys that the training configs of all tasks have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from vda.engine.config import build_config
from vda.engine.config_selection import ConfigSelection
from vda.engine.solver import LoaderOptions, SolverOptions
from vda.options import Names, Options

Seed = Annotated[int, Field(ge=0, lt=2**63)]  # a non-negative int64


class BaseDatasetOptions(Options):
    """DATASETS: the source, target and test datasets, and their classes."""

    train: Names = ()
    train_weights: tuple[PositiveFloat, ...] = ()
    unlabeled: Names = ()
    test: Names = ()
    classes: Names = ()
    class_map: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_train_weight_count(self) -> Self:
        if len(self.train_weights) not in (0, len(self.train)):
            raise ValueError(
                f"TRAIN_WEIGHTS has {len(self.train_weights)} values, but needs one for each of "
                f"the {len(self.train)} datasets in TRAIN"
            )
        return self


class RunConfig(Options):
    """The base class of a task's training config."""

    output_dir: Annotated[str, Field(min_length=1)] = "output/run"
    seed: Seed = 0
    dataloader: LoaderOptions = LoaderOptions()
    solver: SolverOptions = SolverOptions()

    @classmethod
    def load(cls, file: str | Path | ConfigSelection, overrides: Sequence[object] = ()) -> Self:
        """Read the YAML config `file`, and apply `overrides`, given as `[KEY, VALUE, ...]`."""
        layers = ConfigSelection.create(file).read_layers(is_study="study" in cls.model_fields)
        return build_config(cls, layers, [str(item) for item in overrides])

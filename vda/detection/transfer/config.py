"""The schema of a detection study's config: a training config plus the rows to compare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from vda.detection.config import TrainConfig
from vda.detection.methods.options import AdaptOptions
from vda.study.config import (
    DROP_DISABLED_ROWS,
    LABELLED_TARGET_FRACTION,
    BaseRowOptions,
    BaseStudyConfig,
    BaseStudyOptions,
    Row,
)


class RowOptions(BaseRowOptions):
    adapt: AdaptOptions = AdaptOptions()


class StudyOptions(BaseStudyOptions):
    methods: Annotated[dict[str, RowOptions], DROP_DISABLED_ROWS] = Field(default_factory=dict)


class StudyConfig(BaseStudyConfig, TrainConfig):
    """All settings of a detection study."""

    run_schema = TrainConfig
    study: StudyOptions = StudyOptions()

    def build_run_config(
        self,
        row: Row,
        seed: int,
        output_directory: Path,
        selection_file: Path | None = None,
        source_sizes: Sequence[int] = (),
    ) -> TrainConfig:
        """Return the config of one run. Runs differ only in method, labels, seed and directory.

        Args:
            row: The row that the run belongs to.
            seed: The run's SEED.
            output_directory: The run's OUTPUT_DIR.
            selection_file: A COCO file of labelled target images to add to DATASETS.TRAIN.
            source_sizes: The image count of each source. With `selection_file`, the sources are
                sampled in these proportions unless DATASETS.TRAIN_WEIGHTS is set.
        """
        datasets = self.get_row_datasets(row)
        if selection_file:
            source_weights = datasets.train_weights or tuple(
                size / sum(source_sizes) for size in source_sizes
            )
            selection_weight = (
                sum(source_weights) * LABELLED_TARGET_FRACTION / (1 - LABELLED_TARGET_FRACTION)
            )
            updates = {
                "train": (*datasets.train, str(selection_file.absolute())),
                "train_weights": (*source_weights, selection_weight),
            }
            datasets = datasets.model_copy(update=updates)
        return self.derive_run_config(row, seed, output_directory, datasets=datasets)

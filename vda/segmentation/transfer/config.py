"""The schema of a segmentation study's config."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from vda.errors import UserError
from vda.segmentation.config import AdaptOptions, RealLabelOptions, TrainConfig
from vda.segmentation.training.build import get_target_input_options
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
    """All settings of a segmentation study."""

    run_schema = TrainConfig
    study: StudyOptions = StudyOptions()

    def build_run_config(self, row: Row, seed: int, output_directory: Path) -> TrainConfig:
        """Return the config of the run of `row` with `seed`, in `output_directory`."""
        adapt, input_options = row.adapt, self.input
        if row.kind == "oracle":  # the source's zoom and hole filling would handicap it
            input_options = get_target_input_options(input_options)
        if row.labelled_images:
            if adapt.real_labels:
                raise UserError(f"STUDY.METHODS: {row.name!r} has LABELLED_IMAGES and REAL_LABELS")
            real_labels = RealLabelOptions(
                dataset=str(self.study.oracle),
                images=row.labelled_images,
                fraction=LABELLED_TARGET_FRACTION,
            )
            adapt = adapt.model_copy(update={"real_labels": real_labels})
        datasets = self.get_row_datasets(row)
        return self.derive_run_config(
            row, seed, output_directory, datasets=datasets, adapt=adapt, input=input_options
        )

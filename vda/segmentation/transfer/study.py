"""The study of a segmentation model: the function behind `vda transfer`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vda.data.classes import format_names, invert_class_map
from vda.detection.training.datasets import open_target_images
from vda.errors import UserError
from vda.segmentation.config import TrainConfig
from vda.segmentation.models import load_segmenter
from vda.segmentation.train import build_checked_trainer, train
from vda.segmentation.training.datasets import (
    RunDatasets,
    list_input_paths,
    open_labelled,
    open_real_labels,
    open_sources,
    open_tests,
)
from vda.segmentation.training.results import write_results
from vda.segmentation.transfer.config import StudyConfig
from vda.segmentation.transfer.results import write_study
from vda.study.base import PlannedRun, StudyTask
from vda.study.config import Row
from vda.study.directory import StudyDirectory
from vda.study.runner import run_study


def transfer(
    config: StudyConfig, overwrite: bool = False, num_gpus: int = 1, ray_address: str = ""
) -> dict[str, Any]:
    """Run or resume the study with `config`. The arguments and result are `vda.transfer`'s."""
    return run_study(SegmentationTask(config), overwrite, num_gpus, ray_address)


class SegmentationTask(StudyTask):
    """The segmentation study with `config`."""

    config: StudyConfig
    train = staticmethod(train)

    def __init__(self, config: StudyConfig) -> None:
        self.config = config

    def list_input_paths(self) -> list[Path]:
        configs = [self.config.build_run_config(row, 0, Path()) for row in self.config.list_rows()]
        return [path for config in (self.config, *configs) for path in list_input_paths(config)]

    def open_datasets(
        self, directory: StudyDirectory, overwrite: bool, frame_directory: Path
    ) -> list[str]:
        options = self.config.datasets
        sources = open_sources(options)
        classes = sources[0].dataset.classes
        self.oracle = None
        if oracle_name := self.config.study.oracle:
            self.oracle = open_labelled(oracle_name, options, classes)
            counts = zip(classes, self.oracle.pixel_counts.sum(0), strict=True)
            if missing_classes := [name for name, count in counts if not count]:
                raise UserError(
                    f"{oracle_name}: STUDY.ORACLE has no pixels of "
                    f"{format_names(missing_classes)}. List the classes that it has in common "
                    "with the source in DATASETS.CLASSES."
                )
        targets = open_target_images(options, frame_directory)
        self.datasets = RunDatasets(sources, None, targets, open_tests(options, classes))
        # The oracle would otherwise train the classes of its own dataset.
        options = options.model_copy(
            update={"classes": invert_class_map(classes, options.class_map)}
        )
        self.config = self.config.model_copy(update={"datasets": options})
        return replace(self.datasets, real_labels=self.oracle).report_problems("STUDY.ORACLE")

    def plan_run(self, row: Row, seed: int, directory: StudyDirectory) -> PlannedRun:
        run_directory = directory.get_run_directory(row, seed)
        config = self.config.build_run_config(row, seed, run_directory.path)
        open_real_labels(config, self.datasets.classes)  # raises UserError for too many images
        return PlannedRun(row, config, run_directory)

    def check_runnable(self, run: PlannedRun) -> None:
        build_checked_trainer(run.config, self._get_run_datasets(run))

    def compute_fingerprints(self, run: PlannedRun) -> dict[str, str]:
        return self._get_run_datasets(run).compute_fingerprints(run.config)

    def evaluate_run(self, run: PlannedRun, history: list[dict[str, float]]) -> None:
        config, directory = run.config, run.directory
        model = load_segmenter(directory.model, config.model.device, config.solver.precision)
        write_results(
            directory, model, self.datasets.tests, config, directory.read_metrics(), history
        )

    def write_results(self, directory: StudyDirectory, data_problems: Sequence[str]) -> None:
        write_study(directory, self.config, self.datasets, data_problems)

    def _get_run_datasets(self, run: PlannedRun) -> RunDatasets:
        config: TrainConfig = run.config
        datasets = self.datasets
        return replace(
            datasets,
            sources=[self.oracle] if self.oracle and run.row.kind == "oracle" else datasets.sources,
            real_labels=open_real_labels(config, datasets.classes),
            targets=datasets.targets if config.adapt.needs_target else [],
        )

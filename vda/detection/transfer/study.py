"""The study of a detector: the function behind `vda transfer`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vda.data.dataset import Dataset
from vda.data.formats import coco
from vda.data.input_paths import resolve_input_paths
from vda.detection.detectors import load_detector
from vda.detection.predictors import require_trainable_model
from vda.detection.select import select_uncertain_images
from vda.detection.train import check_runnable, train
from vda.detection.training.build import migrate_image_size
from vda.detection.training.datasets import open_method_datasets
from vda.detection.training.fingerprints import compute_fingerprints, list_input_paths
from vda.detection.training.results import write_results
from vda.detection.transfer.config import StudyConfig
from vda.detection.transfer.plan import open_study_datasets, pin_common_settings
from vda.detection.transfer.results import write_study
from vda.detection.transfer.reuse import open_run_sources
from vda.study.base import PlannedRun, StudyTask
from vda.study.config import SOURCE_ONLY, Row
from vda.study.directory import StudyDirectory
from vda.study.runner import run_study

log = logging.getLogger(__name__)


def transfer(
    config: StudyConfig, overwrite: bool = False, num_gpus: int = 1, ray_address: str = ""
) -> dict[str, Any]:
    """Train the runs that `config.output_dir` lacks, then compare all rows.

    Args:
        config: The study's settings.
        overwrite: Delete an earlier study in the directory instead of reusing its runs.
        num_gpus: The number of processes for each run.
        ray_address: A Ray cluster whose nodes train the runs. By default this process does.

    Returns:
        The content of the study's metrics.json.
    """
    require_trainable_model(config.model.initial_model[0])
    return run_study(DetectionTask(config), overwrite, num_gpus, ray_address)


class DetectionTask(StudyTask):
    """The detection study with `config`."""

    config: StudyConfig
    train = staticmethod(train)

    def __init__(self, config: StudyConfig) -> None:
        self.config = config
        self.written_selection_files: set[Path] = set()

    def list_input_paths(self) -> list[Path]:
        oracle_paths = resolve_input_paths([self.config.study.oracle or ""])
        return [*list_input_paths(self.config), *oracle_paths]

    def open_datasets(
        self, directory: StudyDirectory, overwrite: bool, frame_directory: Path
    ) -> list[str]:
        config = self.config if overwrite else migrate_image_size(self.config, directory)
        self.datasets = open_study_datasets(config, frame_directory)
        self.config = pin_common_settings(config, self.datasets)
        return self.datasets.report_problems()

    def plan_run(self, row: Row, seed: int, directory: StudyDirectory) -> PlannedRun:
        run_directory = directory.get_run_directory(row, seed)
        selection_file = directory.get_selection_file(row, seed)
        source_sizes = [len(source) for source in self.datasets.sources]
        config = self.config.build_run_config(
            row, seed, run_directory.path, selection_file, source_sizes
        )
        return PlannedRun(row, config, run_directory, selection_file)

    def check_runnable(self, run: PlannedRun) -> None:
        # The run's selection file does not exist yet.
        config = self.config.build_run_config(run.row, run.config.seed, run.directory.path)
        check_runnable(config, self.datasets.sources, [self.datasets.target])

    def compute_fingerprints(self, run: PlannedRun) -> dict[str, str]:
        return compute_fingerprints(
            run.config,
            open_run_sources(run, self.datasets),
            self.datasets.targets if run.config.adapt.needs_target else [],
            self.datasets.tests,
            open_method_datasets(run.config, self.datasets.classes),
        )

    def prepare_run(self, run: PlannedRun, runs: Sequence[PlannedRun]) -> None:
        """Write the selection file of `run`. One that no started run uses may be stale."""
        used_files = {other.selection_file for other in runs if other.has_started()}
        if (
            not run.selection_file
            or run.selection_file in used_files | self.written_selection_files
        ):
            return
        assert self.datasets.oracle is not None  # `list_rows` requires it for LABELLED_IMAGES
        baselines = {other.config.seed: other for other in runs if other.row.kind == "baseline"}
        selection = _select_labelled_images(run, baselines[run.config.seed], self.datasets.oracle)
        coco.write_dataset(selection, run.selection_file)
        self.written_selection_files.add(run.selection_file)

    def evaluate_run(self, run: PlannedRun, history: list[dict[str, float]]) -> None:
        config, directory, datasets = run.config, run.directory, self.datasets
        detector = load_detector(directory.model, config.model.device, config.solver.precision)
        summary = directory.read_metrics()
        write_results(
            directory, detector, datasets.classes, datasets.tests, config, summary, history
        )

    def write_results(self, directory: StudyDirectory, data_problems: Sequence[str]) -> None:
        write_study(directory, self.config, self.datasets, data_problems)


def _select_labelled_images(run: PlannedRun, baseline: PlannedRun, oracle: Dataset) -> Dataset:
    """Return the images of `oracle` that the model of `baseline` selects for labelling in `run`.

    As in a real labelling workflow, the selection does not depend on their labels.
    """
    config, count = run.config, run.row.labelled_images
    log.info("Selecting %d images with the %s model", count, SOURCE_ONLY)
    detector = load_detector(baseline.directory.model, config.model.device, config.solver.precision)
    detector.set_active_classes(oracle.classes)
    selected_files = set(select_uncertain_images(detector, oracle, count))
    selection = oracle.select_images(np.array([file in selected_files for file in oracle.files]))
    # The run applies DATASETS.CLASS_MAP when it reads the file, so store the unmapped names.
    return replace(selection, classes=config.datasets.classes)

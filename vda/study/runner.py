"""Running a study, or resuming an interrupted one."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from vda.engine.checkpoint import load_checkpoint
from vda.engine.ray_cluster import RayCluster, connect_cluster
from vda.engine.run_directory import RESULT_INDEPENDENT_KEYS
from vda.errors import UserError
from vda.study.base import RESTART_ADVICE, PlannedRun, StudyTask
from vda.study.directory import StudyDirectory
from vda.study.jobs import create_jobs, train_run

log = logging.getLogger(__name__)

TEST_KEY = "DATASETS.TEST"


def run_study(task: StudyTask, overwrite: bool, num_gpus: int, ray_address: str) -> dict[str, Any]:
    """Train the runs that the OUTPUT_DIR of `task` lacks, then compare all rows.

    The other arguments and the result are those of `vda.transfer`.
    """
    rows, seeds = task.config.list_rows(), task.config.study.unique_seeds
    inputs = task.list_input_paths()
    directory = StudyDirectory(task.config.output_dir, inputs)
    directory.check_usable(task.config.model.weights, overwrite)
    with ExitStack() as stack:
        ray_cluster = None
        if ray_address:
            connection = connect_cluster(ray_address, task.config.model.device, num_gpus)
            ray_cluster = stack.enter_context(connection)
        frame_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="vda-frames-"))
        # Validate every dataset and method now, so that no error appears hours into the study.
        data_problems = task.open_datasets(directory, overwrite, Path(frame_directory))
        task.config.solver.get_images_per_pass(num_gpus)  # raises UserError if it does not divide
        runs = [task.plan_run(row, seed, directory) for seed in seeds for row in rows]
        # Any row validates the model, so the baseline is built only if no row has a method.
        for row in [row for row in rows if row.adapt.enabled_methods] or rows[:1]:
            row_runs = [run for run in runs if run.row is row]
            if overwrite or not all(run.is_finished() for run in row_runs):
                task.check_runnable(row_runs[0])

        stack.enter_context(directory.lock())
        if ray_cluster:
            stack.enter_context(ray_cluster.share_directory(directory.path, inputs))
        if overwrite:
            directory.delete_study()
        for run in filter(PlannedRun.has_started, runs):
            _check_reusable(task, run)
        directory.remove(*directory.result_files)
        directory.write_config(task.config)
        _complete_runs(task, runs, directory, num_gpus, ray_cluster)
        directory.delete_shared_files()
        task.write_results(directory, data_problems)
    return directory.read_metrics()


def _check_reusable(task: StudyTask, run: PlannedRun) -> None:
    """Raise UserError if `run` started with other settings or data, except its test datasets."""
    directory = run.directory
    if changes := directory.describe_config_changes(
        run.config, (*RESULT_INDEPENDENT_KEYS, TEST_KEY)
    ):
        raise UserError(
            f"{directory.path} was run with other settings: {changes}. {RESTART_ADVICE}"
        )
    if changed_keys := directory.find_changed_inputs(task.compute_fingerprints(run)):
        raise UserError(
            f"{directory.path} was run before the content of {' and '.join(changed_keys)} changed. "
            f"{RESTART_ADVICE}"
        )


def _complete_runs(
    task: StudyTask,
    runs: Sequence[PlannedRun],
    directory: StudyDirectory,
    num_gpus: int,
    ray_cluster: RayCluster | None,
) -> None:
    """Train or resume every unfinished run, and update the evaluation of the finished ones."""
    for number, run in enumerate(runs, 1):
        if run.is_finished():
            _reevaluate_if_tests_changed(task, run)
        elif not ray_cluster:
            log.info("\nRun %d of %d: %s", number, len(runs), run.name)
            task.prepare_run(run, runs)
            train_run(type(task).train, run, directory, directory.shared, num_gpus)
    if ray_cluster:
        unfinished_runs = [run for run in runs if not run.is_finished()]
        prepare_run = partial(task.prepare_run, runs=runs)
        jobs = create_jobs(type(task).train, unfinished_runs, directory, num_gpus, prepare_run)
        ray_cluster.run_jobs(jobs)


def _reevaluate_if_tests_changed(task: StudyTask, run: PlannedRun) -> None:
    """Evaluate the finished `run` again if the test datasets or their settings have changed."""
    directory = run.directory
    saved_fingerprints = directory.read_fingerprints()
    fingerprints = {**saved_fingerprints, TEST_KEY: task.compute_fingerprints(run)[TEST_KEY]}
    config_changes = directory.describe_config_changes(run.config, RESULT_INDEPENDENT_KEYS)
    if fingerprints == saved_fingerprints and not config_changes:
        return
    log.info("Evaluating %s", directory.model)
    history = load_checkpoint(directory.checkpoint)["history"] if directory.is_resumable() else []
    directory.result_files.append(directory.detections)
    with directory.lock():
        directory.remove(directory.detections, directory.confusions, directory.report)
        task.evaluate_run(run, history)
        directory.write_config(run.config, fingerprints)

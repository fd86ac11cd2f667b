"""A study's runs as jobs: their dependencies, and the files that they share."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from vda.engine.distributed import Cluster
from vda.engine.ray_cluster import Job
from vda.engine.ray_worker import JobContext
from vda.files import write_atomically
from vda.outputs import OutputDirectory
from vda.study.base import PlannedRun
from vda.study.directory import StudyDirectory

TrainFunction = Callable[..., object]  # with the parameters of `vda.train`


def train_run(
    train: TrainFunction, run: PlannedRun, study: StudyDirectory, cache: Path, num_gpus: int
) -> None:
    """Train or resume `run`, with the burn-in checkpoints and caches of `study` in `cache`."""
    _link_cached_files(study.list_caches(), cache)
    resume = run.directory.is_resumable()
    train(run.config, resume, not resume, Cluster(num_gpus), cache)


def create_jobs(
    train: TrainFunction,
    runs: Sequence[PlannedRun],
    study: StudyDirectory,
    num_gpus: int,
    prepare_run: Callable[[PlannedRun], None],
) -> list[Job]:
    """Return a job for each of the unfinished `runs`. The driver calls `prepare_run` before it."""
    jobs = []
    for index, run in enumerate(runs):
        cache = study.get_private_cache(run.directory)
        jobs.append(
            Job(
                run.name,
                partial(_run_job, train, run, study.path, study.inputs, cache, num_gpus),
                [run.directory.path, cache],
                [earlier.name for earlier in list_dependencies(run, runs[:index])],
                partial(prepare_run, run),
            )
        )
    return jobs


def list_dependencies(run: PlannedRun, earlier_runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Return the `earlier_runs` that select the labelled images of `run`, or burn in for it."""
    candidates = [other for other in earlier_runs if other.config.seed == run.config.seed]
    selectors = [
        other for other in candidates if run.selection_file and other.row.kind == "baseline"
    ]
    burn_ins = [
        other
        for other in candidates
        if other.config.datasets.train == run.config.datasets.train
        and other.config.burn_in_steps
        and run.config.burn_in_steps
    ]
    return selectors + burn_ins[:1]


def _run_job(
    train: TrainFunction,
    run: PlannedRun,
    study_path: Path,
    inputs: Sequence[Path],
    cache: Path,
    num_gpus: int,
    _: JobContext,
) -> None:
    if not run.is_finished():  # its node may have died just after it finished
        train_run(train, run, StudyDirectory(study_path, inputs), cache, num_gpus)


def _link_cached_files(sources: Sequence[Path], destination: Path) -> None:
    """Hard-link or copy into `destination` the entries of the caches `sources` that it lacks.

    The files of a subdirectory depend on one another, so they all come from one source.
    """
    entries = [entry for source in sources for entry in source.glob("[!.]*")]
    files_by_entry = {
        entry: [*filter(Path.is_file, [entry, *entry.rglob("[!.]*")])]
        for entry in entries
        if not (destination / entry.name).exists()
    }
    for entry in sorted(files_by_entry, key=lambda entry: -len(files_by_entry[entry])):
        if (destination / entry.name).exists():
            continue
        with OutputDirectory(destination).lock():
            for file in files_by_entry[entry]:
                with write_atomically(destination / file.relative_to(entry.parent)) as new_file:
                    try:
                        new_file.hardlink_to(file)
                    except OSError:
                        shutil.copyfile(file, new_file)

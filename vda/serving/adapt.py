"""`vda adapt` on several cameras, or on a Ray cluster."""

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vda.data.camera_list import CAMERAS_DIRECTORY_NAME, Camera
from vda.data.input_paths import resolve_input_paths
from vda.detection.detectors import open_detector
from vda.engine.ray_cluster import Job, run_jobs_locally
from vda.engine.ray_worker import JobContext, Outcome
from vda.engine.run_directory import RunDirectory
from vda.errors import UserError
from vda.outputs import MANIFEST_NAME, OutputDirectory
from vda.redaction import redact_text
from vda.serving.camera_directories import (
    check_camera_directories,
    open_camera_directories,
    raise_for_failed_cameras,
)
from vda.serving.camera_group import get_camera_options
from vda.serving.cluster_jobs import EarlierRuns, connect_for_cameras, list_input_names
from vda.serving.summary import write_summary
from vda.video.adapt import adapt_session, save_pseudo_labels
from vda.video.config import CameraOptions
from vda.video.session import CameraSession
from vda.video.shared_student import SharedStudent, get_frames_per_camera, train_shared_student

log = logging.getLogger(__name__)

NAME_PLACEHOLDER = "{camera}"  # in the path of --labels and --train-labels
SHARED_DIRECTORY_NAME = "shared"
CAMERA_KEYS = "classes", "frame_rate", "ignored_regions"  # options that may differ by camera

JobRunner = Callable[[Sequence[Job]], dict[str, Outcome]]


@dataclass(frozen=True)
class CameraRun:
    """The `camera`, its run `directory`, and its `options` for `CameraSession`."""

    camera: Camera
    directory: Path
    options: dict[str, Any]

    def open_session(self, **flags: Any) -> CameraSession:
        """Return the camera's session, with `flags` in place of those of `options`."""
        values = self.options | flags
        return CameraSession("adapt", input=self.camera.input, output=self.directory, **values)

    def create_job(self, function: Callable[[CameraSession], Any]) -> Job:
        """Return a job that calls `function`. Any run in `directory` is one to resume."""
        return Job(self.camera.name, partial(self._call_resumed, function), [self.directory])

    def _call_resumed(self, function: Callable[[CameraSession], Any], _: JobContext) -> Any:
        return function(self.open_session(resume=True, overwrite=False))


def adapt_cameras(
    model: str | Path,
    cameras: Sequence[Camera],
    output: str | Path,
    ray_address: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Adapt a detector to each of `cameras`, or with `shared_model` one student to all of them.

    Args:
        model: The original model of the cameras that name none.
        cameras: The cameras.
        output: The directory for `cameras/NAME/` and the summary.
        ray_address: A Ray cluster to run the cameras on. By default they run here, in turn.
        **options: The other fields of `CameraOptions`. In `labels` and `train_labels`, `{camera}`
            stands for a camera's name.

    Returns:
        The content of `output/metrics.json`.

    Raises:
        UserError: If a camera has failed, after the others have ended.
    """
    path, settings = OutputDirectory(output).path, CameraOptions(**options)
    runs = _plan_runs(model, cameras, path, options)
    if settings.shared_model:
        _check_shareable(runs)
    inputs = list_input_names(run.options for run in runs)
    arguments = path, cameras, settings.overwrite, settings.resume, inputs
    check_camera_directories(*arguments)
    shared = OutputDirectory(path / SHARED_DIRECTORY_NAME, resolve_input_paths(inputs))
    replaces_student = not settings.resume and (shared.path / MANIFEST_NAME).exists()
    if replaces_student:
        shared.check_replaceable([], settings.overwrite, [shared.path])
    if settings.overwrite and path.exists():
        _check_any_camera_opens(runs)

    with ExitStack() as stack:
        run_jobs: JobRunner = run_jobs_locally
        if ray_address:
            connection = connect_for_cameras(ray_address, path, cameras, [r.options for r in runs])
            run_jobs = partial(stack.enter_context(connection).run_jobs, keep_going=True)
        stack.enter_context(open_camera_directories(*arguments))
        if replaces_student:
            shared.delete()
        outcomes: dict[str, Outcome] = {}
        try:
            student = None
            if settings.shared_model:
                student = _train_student(runs, shared.path, run_jobs, outcomes)
            adapt = partial(adapt_session, shared_student=student)
            jobs = [run.create_job(adapt) for run in runs if run.camera.name not in outcomes]
            outcomes |= run_jobs(jobs)
            if student:
                _save_shared_model(student, path, [row.result or {} for row in outcomes.values()])
        finally:
            results = {
                row.camera.name: _read_result(row, outcomes.get(row.camera.name)) for row in runs
            }
            metrics = {"cameras": results}
            # A summary of nothing would make the corrected command need --overwrite.
            if any(any(run.directory.iterdir()) for run in runs):
                metrics = write_summary(path, "adapt", results)
                log.info("Wrote %s", path / "report.html")
    _raise_for_errors(results)
    return metrics


def adapt_on_cluster(
    model: str | Path, camera: Camera, output: str | Path, ray_address: str, **options: Any
) -> dict[str, Any]:
    """Run `vda.video.adapt.adapt` on the one `camera`, as a job at `ray_address`."""
    run = CameraRun(
        camera, OutputDirectory(output).path, get_camera_options(model, camera, options)
    )
    function = partial(_adapt_alone, run, EarlierRuns([run.directory]))
    with connect_for_cameras(ray_address, run.directory, [camera], [run.options]) as cluster:
        return cluster.run_jobs([Job(camera.name, function, [run.directory])])[camera.name].result


def _adapt_alone(run: CameraRun, earlier_runs: EarlierRuns, context: JobContext) -> dict[str, Any]:
    flags = earlier_runs.get_retry_options({}) if context.is_retry else {}
    return adapt_session(run.open_session(**flags))


def _plan_runs(
    model: str | Path, cameras: Sequence[Camera], path: Path, options: Mapping[str, Any]
) -> list[CameraRun]:
    runs = [
        CameraRun(
            camera,
            path / CAMERAS_DIRECTORY_NAME / camera.name,
            get_camera_options(model, camera, options),
        )
        for camera in cameras
    ]
    for key in filter(options.get, ("labels", "train_labels")):
        flag, template = f"--{key.replace('_', '-')}", str(options[key])
        if NAME_PLACEHOLDER not in template and len(cameras) > 1:
            raise UserError(
                f"{flag} {template}: labels describe one camera. Put {NAME_PLACEHOLDER} in the "
                f"path, where each camera's name goes, as in 'labels/{NAME_PLACEHOLDER}.json'."
            )
        for run in runs:
            name = template.replace(NAME_PLACEHOLDER, run.camera.name)
            run.options[key] = name if resolve_input_paths([name]) else ""
        if not any(run.options[key] for run in runs):
            raise UserError(f"{flag} {template}: exists for no camera, such as {cameras[0].name}")
        if unlabelled := [run.camera.name for run in runs if not run.options[key]]:
            log.warning("%s %s: does not exist for %s", flag, template, ", ".join(unlabelled))
    return runs


def _check_shareable(runs: Sequence[CameraRun]) -> None:
    if any(run.options.get("train_labels") for run in runs):
        raise UserError("Choose --shared-model or --train-labels, not both.")
    first = runs[0]
    if other := next((run for run in runs if run.options["model"] != first.options["model"]), None):
        raise UserError(
            f"--shared-model needs one original model, but {first.camera.name} has "
            f"{first.options['model']} and {other.camera.name} has {other.options['model']}."
        )


def _check_any_camera_opens(runs: Sequence[CameraRun]) -> None:
    """Raise a UserError if no camera can start, so that a wrong argument deletes no result."""
    results = {}
    for run in runs:
        if not (error := Outcome.capture(run.open_session).error):
            return
        results[run.camera.name] = {"error": str(error)}
    _raise_for_errors(results)


def _raise_for_errors(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Run `raise_for_failed_cameras`, but state an error that every camera has only once."""
    errors = {result.get("error") for result in results.values()}
    if len(errors) == 1 and (error := errors.pop()):
        raise UserError(error)
    raise_for_failed_cameras(results)


def _train_student(
    runs: Sequence[CameraRun], path: Path, run_jobs: JobRunner, failures: dict[str, Outcome]
) -> SharedStudent:
    """Pseudo-label `runs`, and train a student in `path`. Failed cameras go into `failures`."""
    if not RunDirectory(path).metrics.exists():
        save = partial(save_pseudo_labels, frame_count=get_frames_per_camera(len(runs)))
        outcomes = run_jobs([run.create_job(save) for run in runs])
        failures |= {name: outcome for name, outcome in outcomes.items() if outcome.error}
    values = {key: value for key, value in runs[0].options.items() if key not in CAMERA_KEYS}
    directories = {run.camera.name: run.directory for run in runs}
    train = partial(_run_training, CameraOptions(command="adapt", **values), directories, path)
    [outcome] = run_jobs([Job("shared student", train, [path])]).values()
    return outcome.unwrap()


def _run_training(
    options: CameraOptions, directories: Mapping[str, Path], path: Path, _: JobContext
) -> SharedStudent:
    return train_shared_student(options, directories, path)


def _save_shared_model(
    student: SharedStudent, path: Path, results: Sequence[Mapping[str, Any]]
) -> None:
    """Save `student` as `path`/model, if it has passed validation in any of the `results`."""
    passes = [
        (result, candidate)
        for result in results
        for candidate in result.get("candidates", ())
        if candidate["accepted"] and candidate["kind"] != "corrected"
    ]
    if student.failure or not passes:
        return
    detector = open_detector(student.directory, "", ())
    thresholds = [result["score_threshold"] for result, candidate in passes if candidate["saved"]]
    detector.score_threshold = statistics.median_low(thresholds) if thresholds else None
    detector.save(path / "model", replace=True)
    log.info("%s passed on %d of %d cameras", path / "model", len(passes), len(results))


def _read_result(run: CameraRun, outcome: Outcome | None) -> dict[str, Any]:
    """Return the entry of `run` in the summary. There is no `outcome` after an interruption."""
    directory, result = RunDirectory(run.directory), {"input": redact_text(run.camera.input)}
    if outcome and outcome.error:
        return result | {"state": "failed", "error": str(outcome.error)}
    if outcome and outcome.result:  # a network file system may not show the new file yet
        return outcome.result | {"state": "finished"}
    if directory.metrics.exists():
        return directory.read_metrics() | {"state": "finished"}
    return result | {"state": "waiting"}

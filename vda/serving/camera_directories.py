"""The output directory of a run on several cameras: `cameras/NAME/` for each, and a summary."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vda.data.camera_list import CAMERAS_DIRECTORY_NAME, Camera, list_camera_directories
from vda.data.input_paths import resolve_input_paths
from vda.errors import UserError, convert_to_user_error
from vda.outputs import MANIFEST_NAME, OutputDirectory

log = logging.getLogger(__name__)

SUMMARY_NAMES = "metrics.json", "report.html"
MAX_LISTED_FAILURES = 10


@contextmanager
def open_camera_directories(
    output: str | Path,
    cameras: Sequence[Camera],
    overwrite: bool = False,
    resume: bool = False,
    inputs: Iterable[str | Path] = (),
) -> Iterator[dict[str, Path]]:
    """Lock `output`, and yield the directory of each of `cameras` by name.

    Each camera's directory has its own lock and manifest, which the code that writes it holds.

    Args:
        output: The output directory.
        cameras: The cameras of this run.
        overwrite: Remove all earlier results in `output`, also those of a run on one input and of
            cameras that are no longer listed. Validate the arguments first.
        resume: Keep all earlier results. Those of cameras that are not listed stay unchanged.
        inputs: The models and other files that the run reads, in addition to those of `cameras`.
    """
    inputs = list(inputs)
    check_camera_directories(output, cameras, overwrite, resume, inputs)
    root = OutputDirectory(output)
    with root.lock():
        # Check again: another run may have finished meanwhile.
        earlier_directories = check_camera_directories(output, cameras, overwrite, resume, inputs)
        paths = {
            camera.name: root.path / CAMERAS_DIRECTORY_NAME / camera.name for camera in cameras
        }
        if unlisted_names := sorted({path.name for path in earlier_directories} - paths.keys()):
            action = "removing" if overwrite else "keeping"
            message = "%s: %s the results of cameras that are no longer listed: %s"
            log.warning(message, root.path, action, ", ".join(unlisted_names))
        if overwrite:
            root.remove(root.path)
            for path in earlier_directories:
                OutputDirectory(path).delete()
        with convert_to_user_error(root.path, "cannot write", UnicodeError):
            for path in paths.values():
                path.mkdir(parents=True, exist_ok=True)
        try:
            yield paths
        finally:
            for path in paths.values():
                with suppress(OSError):  # only the empty directory of a camera that failed
                    path.rmdir()


def check_camera_directories(
    output: str | Path,
    cameras: Sequence[Camera],
    overwrite: bool = False,
    resume: bool = False,
    inputs: Iterable[str | Path] = (),
) -> list[Path]:
    """Raise the errors of `open_camera_directories`, without changing a result.

    Returns:
        The camera directories that have earlier results.
    """
    if resume and overwrite:
        raise UserError("Choose --resume or --overwrite, not both.")
    models = resolve_input_paths([*inputs, *(camera.model for camera in cameras)])
    # A model may be named by its run's directory.
    runs = [run for path in models for run in (path, *list_camera_directories(path))]
    protected_paths = [
        *models,
        *(run / "model" for run in runs),
        *resolve_input_paths(camera.input for camera in cameras),
    ]
    root = OutputDirectory(output, protected_paths)
    root.check_writable(*(root.path / name for name in SUMMARY_NAMES))
    paths = [path for path in list_camera_directories(root.path) if (path / MANIFEST_NAME).exists()]
    directories = [root.open_subdirectory(path) for path in paths]
    earlier_directories = [item for item in directories if item.list_outputs(item.path)]
    has_outputs = bool(root.list_outputs(root.path))
    if overwrite:
        root.check_removable(root.path)
        for directory in earlier_directories:
            with directory.lock():  # a run on this camera alone may be using it
                directory.check_removable(directory.path)
    elif resume:
        if has_outputs and not (root.path / CAMERAS_DIRECTORY_NAME).is_dir():
            raise UserError(
                f"Cannot resume {root.path} with several cameras: it holds a run on one input. "
                "Pass --overwrite to replace it, or choose another --output."
            )
    elif has_outputs or earlier_directories:
        is_resumable = any((item.path / "run.yaml").exists() for item in earlier_directories)
        resume_hint = "--resume to continue them, " if is_resumable else ""
        raise UserError(
            f"{root.path} already holds results. Pass {resume_hint}--overwrite to replace them, "
            "or choose another --output."
        )
    return [directory.path for directory in earlier_directories]


def raise_for_failed_cameras(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise a UserError that names each camera whose entry in `results` has an "error"."""
    lines = [
        f"{name}: {result['error']}" for name, result in results.items() if result.get("error")
    ]
    if not lines:
        return
    heading = f"{len(lines)} of {len(results)} cameras failed."
    if len(lines) < len(results):
        heading += " The results of the others were written."
    if len(lines) > MAX_LISTED_FAILURES:
        lines[MAX_LISTED_FAILURES:] = ["The summary's metrics.json lists the rest."]
    raise UserError("\n  ".join([heading, *lines]))

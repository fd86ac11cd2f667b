"""The directory of a saved `OnlineAdapter`, which is that of `vda stream` with `original/`."""

import json
from pathlib import Path
from typing import Any

from vda.data.input_paths import resolve_input_paths
from vda.detection.detectors.base import Detector
from vda.errors import UserError, convert_to_user_error
from vda.files import write_json
from vda.video.config import CameraOptions
from vda.video.model_selector import ModelSelector
from vda.video.session import CameraRunDirectory
from vda.video.validated_models import ValidatedModels

PROGRESS_ERRORS = ValueError, LookupError, TypeError, AttributeError  # from a damaged file


def save_adapter(
    path: Path,
    selector: ModelSelector,
    state: dict[str, Any],
    saved_options: CameraOptions | None,
    overwrite: bool,
) -> CameraOptions:
    """Write the models of `selector` and `state` to `path`, and return the options in run.yaml.

    Args:
        path: The directory.
        selector: The adapter's selector.
        state: The content of progress.json.
        saved_options: The options in `path`, if it holds an earlier save of the same adapter.
        overwrite: Whether to replace any other run.
    """
    options, original = saved_options or selector.options, selector.original
    is_update = saved_options is not None
    names = [] if is_update else [options.model, options.student, *options.teachers]
    directory = CameraRunDirectory(path, "stream", resolve_input_paths(names))
    if directory.is_resumable() and not (is_update or overwrite):
        raise UserError(
            f"{path} already holds a run. Continue it with OnlineAdapter.resume, or pass "
            "overwrite=True to replace it."
        )
    with directory.start_run(options, is_update, overwrite and not is_update):
        if isinstance(original, Detector) and not directory.list_outputs(directory.original):
            original.save(directory.original)
        open_saved_models(directory, selector).copy_from(selector.models)
        directory.save_model(selector.serving)
        write_json(directory.progress, state, indent=None)
    return options


def open_saved_models(directory: CameraRunDirectory, selector: ModelSelector) -> ValidatedModels:
    """Return the validated models in `directory`, for the classes and device of `selector`."""
    options = selector.options.model_copy(update={"resume": True})
    return ValidatedModels(directory, selector.original, options)


def read_progress(directory: CameraRunDirectory) -> dict[str, Any]:
    """Return the content of progress.json in `directory`."""
    with convert_to_user_error(directory.progress, "cannot resume from it", ValueError):
        return json.loads(directory.progress.read_bytes())

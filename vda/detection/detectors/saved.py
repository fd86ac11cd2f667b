"""The saved model format: a directory with JSON metadata and safetensors weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from vda.data.resize import Resize
from vda.detection.detectors.outputs import OutputNames
from vda.detection.detectors.weights import refuse_lfs_pointer
from vda.errors import UserError, convert_to_user_error
from vda.files import write_atomically, write_text

FORMAT_VERSION = 1
METADATA_FILE_NAME = "model.json"
WEIGHTS_FILE_NAME = "model.safetensors"
STAGING_WEIGHTS_FILE_NAME = "next.safetensors"  # exists only while a model is being replaced


class Preprocessing(BaseModel, frozen=True):
    """The input transform: resize, reorder the channels, then normalize values in [0, 1]."""

    resize: Resize = Resize()
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    bgr: bool = False
    tiled: bool = False  # whether inference splits the resized image into tiles


class ModelMetadata(BaseModel, frozen=True):
    """The content of model.json."""

    format_version: int = FORMAT_VERSION
    framework: str
    architecture: dict[str, Any]
    classes: tuple[str, ...]  # one per named output, so a name may repeat
    unnamed_outputs: tuple[NonNegativeInt, ...] = (0,)  # ids of the background and unused outputs
    preprocessing: Preprocessing
    score_threshold: float | None = None  # recommended by `adapt` and `stream`
    weights: Literal["model.safetensors", "next.safetensors"] = "model.safetensors"

    @property
    def output_names(self) -> OutputNames:
        names: list[str | None] = list(self.classes)
        for index in sorted(self.unnamed_outputs):
            names.insert(index, None)
        return tuple(names)


def write_model(
    directory: Path,
    metadata: ModelMetadata,
    state_dict: Mapping[str, Tensor],
    replace: bool = False,
) -> None:
    """Save a model atomically: an interruption leaves either the old or the new one complete.

    Args:
        directory: A new or empty directory, or one that holds a model with the same `metadata`.
        metadata: The content of model.json.
        state_dict: The weights.
        replace: Whether `directory` may also hold a different model, or other files.
    """
    weights = safetensors.torch.save(
        {key: value.cpu().contiguous() for key, value in state_dict.items()}
    )
    metadata_path = directory / METADATA_FILE_NAME
    is_empty = not directory.exists() or not (directory.is_file() or any(directory.iterdir()))
    # A run's model directory may hold the user's files beside the model.
    if is_empty or (replace and not metadata_path.exists()):
        with write_atomically(directory, merge=not is_empty) as temporary_directory:
            temporary_directory.mkdir()
            (temporary_directory / WEIGHTS_FILE_NAME).write_bytes(weights)
            metadata_json = metadata.model_dump_json(indent=2)
            (temporary_directory / METADATA_FILE_NAME).write_text(metadata_json, "utf-8")
        return

    existing = read_metadata(directory) if metadata_path.exists() else None
    if existing is None or (existing != metadata and not replace):
        raise UserError(f"{directory} already holds something other than this model")
    # Two files cannot be replaced in one atomic step. So a different model's weights are first
    # written under the file name that the existing metadata does not refer to.
    needs_staging = existing != metadata and existing.weights == WEIGHTS_FILE_NAME
    staging_names = [STAGING_WEIGHTS_FILE_NAME] if needs_staging else []
    for file_name in [*staging_names, WEIGHTS_FILE_NAME]:
        with write_atomically(directory / file_name) as temporary_path:
            temporary_path.write_bytes(weights)
        updated_metadata = metadata.model_copy(update={"weights": file_name})
        write_text(metadata_path, updated_metadata.model_dump_json(indent=2))
    (directory / STAGING_WEIGHTS_FILE_NAME).unlink(missing_ok=True)


def read_metadata(directory: Path) -> ModelMetadata:
    """Read and validate `directory`/model.json."""
    path = directory / METADATA_FILE_NAME
    with convert_to_user_error(path, "cannot read the model", ValueError):
        content = json.loads(path.read_bytes())
    version = content.get("format_version") if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise UserError(f"{path}: has model format {version}; this vda reads {FORMAT_VERSION}")
    with convert_to_user_error(path, "cannot read the model", ValidationError):
        return ModelMetadata.model_validate(content)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict in the safetensors file `path`."""
    refuse_lfs_pointer(path)
    with convert_to_user_error(path, "cannot read the weights", SafetensorError):
        return safetensors.torch.load_file(path)

"""Segmentation models, and loading one by name or path."""

import json
import re
from contextlib import suppress
from pathlib import Path

from vda.data.segmentation.encoding import MAX_CLASS_COUNT
from vda.detection.detectors import HUB_NAME_PATTERN
from vda.detection.detectors.saved import METADATA_FILE_NAME, read_metadata, read_weights
from vda.engine.device import Precision, Runtime, reuse_freed_memory
from vda.errors import UserError, convert_to_user_error
from vda.segmentation.models.base import FRAMEWORK, Segmenter
from vda.segmentation.models.decoder import BackboneSegmenter


def load_segmenter(
    model: str | Path, device: str = "auto", precision: Precision = "auto"
) -> Segmenter:
    """Load a trained segmentation model for inference.

    Args:
        model: A saved model or run directory, or a Hugging Face name or directory.
        device: A torch device name, or "auto".
        precision: The precision of `predict`.

    Returns:
        The model on `device`, in evaluation mode.
    """
    runtime = Runtime.choose(device, precision)
    reuse_freed_memory()
    segmenter = open_segmenter(model)
    if not getattr(segmenter, "has_trained_head", True):
        raise UserError(f"{model}: has weights for its backbone only. Train it with vda train.")
    if len(segmenter.classes) > MAX_CLASS_COUNT:
        raise UserError(
            f"{model}: its {len(segmenter.classes)} classes exceed the limit of {MAX_CLASS_COUNT}"
        )
    segmenter.precision = precision
    return segmenter.to(runtime.device).eval().requires_grad_(False)


def open_segmenter(model: str | Path) -> Segmenter:
    """Return `model`, as in `load_segmenter`, on the CPU. Its head may be untrained."""
    path = Path(model).expanduser()
    if directory := _find_saved_model(path):
        return _load_saved_model(directory)
    is_local = (path / "config.json").is_file()
    # If the parent directory exists, this is a mistyped local path. Do not send it to the hub.
    if not is_local and (not re.fullmatch(HUB_NAME_PATTERN, str(model)) or path.parent.exists()):
        raise UserError(
            f"{path}: not a model. Expected a directory with {METADATA_FILE_NAME}, or a Hugging "
            "Face name or directory."
        )
    from vda.segmentation.models.hugging_face import TransformersSegmenter  # a slow import

    return TransformersSegmenter.load(str(path if is_local else model))


def is_segmentation_model(model: str | Path) -> bool:
    """Return whether `model` is a local directory with a segmentation model."""
    with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError, UserError):
        path = Path(model).expanduser()
        if directory := _find_saved_model(path):
            return read_metadata(directory).framework == FRAMEWORK
        architectures = json.loads((path / "config.json").read_bytes())["architectures"]
        return architectures[0].endswith("ForSemanticSegmentation")
    return False


def _find_saved_model(path: Path) -> Path | None:
    directories = path, path / "model"
    return next((parent for parent in directories if (parent / METADATA_FILE_NAME).is_file()), None)


def _load_saved_model(directory: Path) -> Segmenter:
    metadata = read_metadata(directory)
    if metadata.framework != FRAMEWORK:
        raise UserError(f"{directory} is a detector, not a segmentation model. Use vda detect.")
    architecture, weights_path = metadata.architecture, directory / metadata.weights
    segmenter: Segmenter
    with convert_to_user_error(
        directory / METADATA_FILE_NAME, "cannot build the model", ValueError, LookupError, TypeError
    ):
        if architecture["kind"] == BackboneSegmenter.kind:
            segmenter = BackboneSegmenter.restore(architecture, metadata.classes)
        else:
            from vda.segmentation.models.hugging_face import TransformersSegmenter

            segmenter = TransformersSegmenter.restore(architecture, metadata.preprocessing)
        segmenter.image_size = architecture["image_size"] and tuple(architecture["image_size"])
    segmenter.preprocessing = metadata.preprocessing
    with convert_to_user_error(weights_path, f"does not fit {METADATA_FILE_NAME}", RuntimeError):
        segmenter.load_state_dict(read_weights(weights_path))
    return segmenter

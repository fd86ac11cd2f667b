"""The `Detector` implementations of each framework, and loading a model by name or path."""

import os
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from vda.detection.detectors.base import Detector
from vda.detection.detectors.outputs import UNKNOWN_CLASS_PREFIX
from vda.detection.detectors.saved import METADATA_FILE_NAME, read_metadata, read_weights
from vda.detection.detectors.weights import is_ultralytics_checkpoint, read_checkpoint
from vda.engine.device import Precision, Runtime, reuse_freed_memory
from vda.errors import UserError, convert_to_user_error
from vda.installation import format_install_command

# Each framework's subpackage, and the file that identifies a model directory in its format. The
# subpackage's `loading` module defines `open_model` and `restore_model`, and is imported lazily.
FRAMEWORKS = {
    "torchvision": "detector.json",
    "transformers": "config.json",
    "detectron2": "config.yaml",
    "ultralytics": "",  # a model is one file
}
DETECTRON2_ZOO_PATTERN = r"(COCO|LVISv[\d.]+|PascalVOC|Detectron1)-\w+/.*|(Cityscapes|Misc)/.*"
HUB_NAME_PATTERN = r"\w[\w.-]*/[\w.-]+"


def load_detector(
    model: str | Path,
    device: str = "auto",
    precision: Precision = "auto",
    weights: str | Path = "",
    class_names: Sequence[str] = (),
) -> Detector:
    """Load a trained detector for inference.

    Args:
        model: A saved model or run directory, a Hugging Face name or directory, an
            Ultralytics .pt file, `torchvision:NAME`, or a detectron2 config or model zoo name.
        device: A torch device name, or "auto".
        precision: The precision of `predict`.
        weights: A weights file, for torchvision and detectron2 models.
        class_names: Class names in output order, for weights that store none.

    Returns:
        The detector on `device`, in evaluation mode.
    """
    runtime = Runtime.choose(device, precision)
    reuse_freed_memory()
    detector = open_detector(model, weights, class_names)
    if not detector.has_trained_heads:
        raise UserError(f"{model}: has weights for its backbone only. Give a trained --weights.")
    detector.precision = precision
    return detector.to(runtime.device).eval()


def open_detector(model: str | Path, weights: str | Path, class_names: Sequence[str]) -> Detector:
    """Return a detector on the CPU, in training mode. Its heads may be untrained.

    `model`, `weights` and `class_names` are as for `load_detector`.
    """
    path = Path(model).expanduser()
    for directory in path, path / "model":
        if (directory / METADATA_FILE_NAME).is_file():
            if weights or class_names:
                raise UserError(f"{directory} has its own weights and class names, so give neither")
            return _load_saved_model(directory)
    framework, name = resolve_framework(str(model), path)
    weights = os.path.expanduser(weights)  # noqa: PTH111 - Path would collapse the // of a URL
    return _import_loader(framework).open_model(name, weights, class_names)


def has_class_names(detector: Detector) -> bool:
    """Return whether `detector` has any class name other than the default `LABEL_n`."""
    return not all(name.startswith(UNKNOWN_CLASS_PREFIX) for name in detector.classes)


def resolve_framework(model: str, path: Path) -> tuple[str, str]:
    """Return the framework of `model`, and the name to pass to its `open_model`."""
    framework, _, name = model.partition(":")
    if framework in FRAMEWORKS and name:
        return framework, name
    for framework, marker_file_name in FRAMEWORKS.items():
        if marker_file_name and (path / marker_file_name).is_file():
            return framework, str(path)
    if path.suffix.lower() in (".yaml", ".yml") or re.fullmatch(DETECTRON2_ZOO_PATTERN, model):
        return "detectron2", str(path)
    if path.suffix.lower() in (".pth", ".pt", ".pkl", ".safetensors"):
        if is_ultralytics_checkpoint(path):
            return "ultralytics", str(path)
        if not path.exists():
            raise UserError(f"{path}: no such file. vda does not download weights by file name.")
        read_checkpoint(path)  # reports a damaged file, or a model of another framework
        raise UserError(
            f"{path}: holds only weights. Name the model too, as a detectron2 config or "
            "torchvision:NAME, and pass this file as --weights (in training: MODEL.CONFIG and "
            "MODEL.WEIGHTS)."
        )
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path}: an ONNX file cannot be trained. Load it with vda.load_predictor.")
    # If the parent directory exists, this is a mistyped local path. Do not send it to the hub.
    if re.fullmatch(HUB_NAME_PATTERN, model) and not path.parent.exists():
        return "transformers", model
    raise UserError(
        f"{path}: not a model. Expected a directory with {METADATA_FILE_NAME}, a Hugging Face name "
        "or directory, an Ultralytics .pt file, a detectron2 config, or torchvision:NAME."
    )


def _import_loader(framework: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{framework}.loading")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "ultralytics":
            raise UserError(
                "This model needs Ultralytics, which is optional because it is licensed under the "
                f"AGPL-3.0. Install it with: {format_install_command('ultralytics')}"
            ) from error
        if package != "detectron2":
            raise
        raise UserError(
            "This model needs detectron2, which is not on PyPI. Install it with `micromamba "
            "install -c conda-forge detectron2` (or conda), or create vda's environment.yml."
        ) from error


def _load_saved_model(directory: Path) -> Detector:
    metadata = read_metadata(directory)
    metadata_path, weights_path = directory / METADATA_FILE_NAME, directory / metadata.weights
    if metadata.framework == "segmentation":
        raise UserError(f"{directory} is a segmentation model, not a detector. Use vda segment.")
    if metadata.framework == "pose":
        raise UserError(
            f"{directory} is a pose regressor, not a detector. Run it with vda train --eval-only."
        )
    if metadata.framework not in FRAMEWORKS:
        raise UserError(f"{metadata_path}: unknown framework {metadata.framework!r}")
    with (
        convert_to_user_error(metadata_path, "cannot build the model", ValueError, LookupError),
        convert_to_user_error(weights_path, f"does not fit {METADATA_FILE_NAME}", RuntimeError),
    ):
        loader = _import_loader(metadata.framework)
        detector = loader.restore_model(metadata, read_weights(weights_path))
    detector.preprocessing = metadata.preprocessing
    detector.score_threshold = metadata.score_threshold
    return detector

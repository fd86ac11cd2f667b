"""`vda export`: write a model in a format that runs without vda."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.detection.detectors.saved import METADATA_FILE_NAME
from vda.detection.predictors import require_trainable_model
from vda.errors import UserError, convert_to_user_error
from vda.files import write_atomically
from vda.fingerprints import list_model_files
from vda.outputs import LOCK_NAME, PARTIAL_SUFFIX, OutputDirectory, check_output_file

log = logging.getLogger(__name__)

# The file names in the exports of all frameworks.
EXPORT_NAMES = (
    *("model.pth", "config.yaml", "hubconf.py", "detector.json"),
    *("model.safetensors", "config.json", "preprocessor_config.json"),
)
# The formats that are one file, and its name if the output is a directory.
FILE_NAMES_BY_FORMAT = {"onnx": "model.onnx", "ultralytics": "model.pt"}


def export(
    model: str | Path,
    format: str,
    output: str | Path,
    overwrite: bool = False,
    weights: str | Path = "",
    class_names: Sequence[str] = (),
    size: tuple[int, int] | None = None,
    batch_size: int | Literal["dynamic"] | None = None,
    check_images: str | Path = "",
) -> Path:
    """Export a model to ONNX or to its original framework.

    Args:
        model: A model name or path that `load_detector` accepts.
        format: "onnx", or the model's framework: "ultralytics", "torchvision", "transformers" or
            "detectron2".
        output: The output directory. For ONNX and Ultralytics, a file, or an existing directory
            for model.onnx or model.pt.
        overwrite: Whether to replace an earlier export.
        weights: Passed to `load_detector`.
        class_names: Passed to `load_detector`.
        size: The only (width, height) that an ONNX graph accepts. None accepts any size.
        batch_size: The length of an ONNX graph's batch dimension, or "dynamic". None omits it.
        check_images: An image, a directory or a video, on which an ONNX graph must reproduce the
            model. The default is described in `read_check_images`.

    Returns:
        The path of the file or of the directory.
    """
    require_trainable_model(model)
    path, input_paths = check_export_arguments(
        [model, weights], format, output, overwrite, size, batch_size, check_images
    )
    detector = load_detector(model, "cpu", "float32", weights, class_names)
    if format == "onnx":
        from vda.detection.onnx import InputShape, read_check_images, write_onnx  # a slow import

        input_shape = InputShape(size, batch_size)
        write_onnx(detector, path, input_shape, read_check_images(check_images, model))
        return path
    if format != detector.framework:
        raise UserError(
            f"{model} is a {detector.framework} model. Export it as {detector.framework} or onnx."
        )
    if format in FILE_NAMES_BY_FORMAT:
        _write_framework_file(detector, path)
    else:
        write_export_directory(
            lambda files: detector.export(files, path), path, input_paths, overwrite
        )
    if detector.preprocessing.tiled:
        log.warning(
            "%s runs on tiles, but %s will run it on whole images of the same scale. "
            "An ONNX export includes the tiling.",
            model,
            format,
        )
    return path


def check_export_arguments(
    model_names: Sequence[str | Path],
    format: str,
    output: str | Path,
    overwrite: bool,
    size: tuple[int, int] | None,
    batch_size: int | Literal["dynamic"] | None,
    check_images: str | Path,
) -> tuple[Path, list[Path]]:
    """Check the arguments of `export`, with `model_names` for the model and its weights.

    Returns:
        The path to write, and the input files that it must not replace.
    """
    onnx_options = {"--size": size, "--batch-size": batch_size, "--check-images": check_images}
    for option, value in onnx_options.items():
        if value and format != "onnx":
            raise UserError(f"{option} is for ONNX alone")
    path = Path(output).expanduser()
    if format in FILE_NAMES_BY_FORMAT and path.is_dir():
        path /= FILE_NAMES_BY_FORMAT[format]
    if format == "ultralytics" and path.suffix != ".pt":
        raise UserError(f"--output {output}: Ultralytics loads only a file whose name ends in .pt")
    input_paths = [file for name in model_names for file in list_model_files(name)]
    if Path(check_images).expanduser().is_file():
        input_paths.append(Path(check_images).expanduser())
    is_empty = path.is_dir() and {file.name for file in path.iterdir()} <= {LOCK_NAME}
    check_output_file(path, overwrite or is_empty, input_paths)
    return path, input_paths


def _write_framework_file(detector: Detector, path: Path) -> None:
    """Export a model that is one file to `path`."""
    with write_atomically(path) as partial_path, TemporaryDirectory() as temporary_directory:
        detector.export(Path(temporary_directory), path.parent)
        shutil.move(
            Path(temporary_directory, FILE_NAMES_BY_FORMAT[detector.framework]), partial_path
        )


def write_export_directory(
    write_files: Callable[[Path], None], path: Path, input_paths: list[Path], overwrite: bool
) -> None:
    """Call `write_files` on a temporary directory, and then move the files into `path`.

    `input_paths` and `overwrite` are as in `check_export_arguments`.
    """
    if (path / METADATA_FILE_NAME).exists() or path.is_file():
        raise UserError(f"{path} is a file or a saved model. Choose another --output.")
    directory = OutputDirectory(path, input_paths)
    with directory.lock(), TemporaryDirectory(PARTIAL_SUFFIX, ".", path) as temporary_directory:
        with convert_to_user_error(path, "cannot write"):
            write_files(Path(temporary_directory))
        destinations = {file: path / file.name for file in Path(temporary_directory).iterdir()}
        # An earlier export for another framework has other file names.
        earlier_files = [path / name for name in EXPORT_NAMES]
        directory.check_replaceable([*destinations.values()], overwrite, earlier_files)
        directory.remove(*earlier_files)
        for file, destination in destinations.items():
            with write_atomically(destination) as partial_path:
                file.replace(partial_path)

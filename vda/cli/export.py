"""`vda export`."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from vda.cli.common import ClassNames, Model, Overwrite, Weights, parse_name_list
from vda.errors import UserError


def export(
    model: Model,
    format: Annotated[
        Literal["onnx", "detectron2", "torchvision", "transformers", "ultralytics"],
        Option(help="ONNX, or the model's own framework."),
    ],
    output: Annotated[
        Path, Option(metavar="PATH", help="A file for ONNX or Ultralytics, else a directory.")
    ],
    weights: Weights = "",
    class_names: ClassNames = "",
    size: Annotated[
        str, Option(metavar="WxH", help="Make an ONNX graph for one fixed image size.")
    ] = "",
    batch_size: Annotated[
        str, Option(metavar="N|dynamic", help="Give an ONNX graph a batch dimension.")
    ] = "",
    check_images: Annotated[
        str,
        Option(metavar="PATH", help="Images or a video on which to verify an ONNX graph."),
    ] = "",
    overwrite: Overwrite = False,
) -> None:
    """Write a model so that it runs without vda."""
    from vda.detection.export import export
    from vda.segmentation.export import export_segmenter
    from vda.segmentation.models import is_segmentation_model

    size_match = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", size.lower())
    if size and not size_match:
        raise UserError(f"--size {size}: expected a width and height below 10000, as in 1280x720")
    fixed_size = (int(size_match[1]), int(size_match[2])) if size_match else None
    onnx_options = fixed_size, _parse_batch_size(batch_size), check_images
    if not is_segmentation_model(model):
        names = parse_name_list(class_names)
        path = export(model, format, output, overwrite, weights, names, *onnx_options)
    elif weights or class_names:
        raise UserError(f"{model} has its own weights and class names, so give neither")
    else:
        path = export_segmenter(model, format, output, overwrite, *onnx_options)
    print(f"Wrote {path}")


def _parse_batch_size(text: str) -> int | Literal["dynamic"] | None:
    if text == "dynamic":
        return "dynamic"
    if text and not re.fullmatch(r"[1-9]\d{0,2}", text):
        raise UserError(f"--batch-size {text}: expected a number from 1 to 999, or 'dynamic'")
    return int(text) if text else None

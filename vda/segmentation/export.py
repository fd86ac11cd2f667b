"""`vda export` for segmentation models: an ONNX graph, or the files of transformers."""

import json
import logging
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

from vda.data.images import ImageArray
from vda.detection.export import check_export_arguments, write_export_directory
from vda.errors import UserError
from vda.files import write_atomically
from vda.segmentation.models import load_segmenter
from vda.segmentation.models.base import Segmenter
from vda.segmentation.onnx import INPUT_NAME, OUTPUT_NAME, OnnxSegmenter

log = logging.getLogger(__name__)

# The graph must give this fraction of pixels the model's class. Rounding may flip ties.
MIN_AGREEMENT = 0.995


def export_segmenter(
    model: str | Path,
    format: str,
    output: str | Path,
    overwrite: bool = False,
    size: tuple[int, int] | None = None,
    batch_size: int | Literal["dynamic"] | None = None,
    check_images: str | Path = "",
) -> Path:
    """Export `model` as "onnx" or, if it comes from there, as "transformers".

    The arguments and the result are those of `vda.export`. An ONNX graph maps uint8 RGB images to
    masks of the same size. Its network has one input size, that for `size` or else for the images
    that the model was trained for, and images of another aspect ratio are stretched to it.
    """
    path, input_paths = check_export_arguments(
        [model], format, output, overwrite, size, batch_size, check_images
    )
    segmenter: Any = load_segmenter(model, "cpu", "float32")
    if format == segmenter.kind == "transformers":
        write_export_directory(segmenter.export, path, input_paths, overwrite)
        return path
    if format != "onnx":
        raise UserError(f"{model} cannot be exported as {format}. Use --format onnx.")
    from vda.detection.onnx import InputShape, read_check_images  # a slow import

    images = read_check_images(check_images, model).images
    input_shape = InputShape(size, batch_size)
    image_size = size or segmenter.image_size or input_shape.trace_size
    content = _build_graph(segmenter, input_shape, image_size)
    _verify_graph(OnnxSegmenter(path, "cpu", content), segmenter, images, image_size)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    return path


class _MaskGraph(nn.Module):
    """Maps uint8 ([N,] H, W, 3) images to uint8 ([N,] H, W) masks, through `input_size`."""

    def __init__(self, segmenter: Segmenter, input_size: tuple[int, int]) -> None:
        super().__init__()
        self.segmenter = segmenter
        self.input_size = input_size

    def forward(self, images: Tensor) -> Tensor:
        from vda.detection.onnx.resampling import resize_antialiased

        batch = images if images.ndim == 4 else images[None]
        pixels = resize_antialiased(batch.float(), *self.input_size, quantize=True) / 255
        logits = F.interpolate(self.segmenter(pixels), batch.shape[1:3], mode="bilinear")
        masks = logits.argmax(1).to(torch.uint8)
        return masks if images.ndim == 4 else masks[0]


def _build_graph(segmenter: Segmenter, input_shape: Any, image_size: tuple[int, int]) -> bytes:
    """Return the serialized graph for an `InputShape`, with the network size for `image_size`."""
    import onnx

    from vda.detection.onnx.tracing import trace_module

    input_size = segmenter.compute_input_size(*image_size)
    log.info("The network runs at %dx%d, for %dx%d images", *input_size, *image_size)
    batch_shape = [input_shape.trace_batch_size] if input_shape.batch_size else []
    example = torch.zeros(*batch_shape, *input_shape.trace_size[::-1], 3, dtype=torch.uint8)
    dynamic_axes = input_shape.get_dynamic_batch_axis()
    if not input_shape.size:
        dynamic_axes |= {len(batch_shape): Dim("height"), len(batch_shape) + 1: Dim("width")}
    module = _MaskGraph(segmenter, input_size)
    graph = trace_module(module, (example,), [dynamic_axes], [INPUT_NAME], [OUTPUT_NAME])
    onnx.helper.set_model_props(graph, {"classes": json.dumps(segmenter.classes)})
    return graph.SerializeToString()


def _verify_graph(
    graph: OnnxSegmenter, segmenter: Segmenter, images: list[ImageArray], size: tuple[int, int]
) -> None:
    """Raise a UserError unless `graph` reproduces `segmenter` on `images`, resized to `size`."""
    images = [np.asarray(cv2.resize(image, size), np.uint8) for image in images]
    agreement = np.mean([graph.predict(image) == segmenter.predict(image) for image in images])
    if agreement < MIN_AGREEMENT:
        raise UserError(
            f"The ONNX graph agrees with the model on only {agreement:.1%} of the pixels, so it "
            "was not written."
        )
    log.info("The graph agrees with the model on %.2f%% of the pixels", 100 * agreement)

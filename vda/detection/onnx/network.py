"""The part of an exported graph that maps resized images to detections."""

import copy
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from vda.data.batches import ImageBatch, batch_images
from vda.detection.detectors.base import Detector
from vda.detection.onnx.preprocessing import INTERMEDIATE_NAMES
from vda.detection.onnx.tracing import InputShape, trace_module
from vda.detection.predictors.onnx_vda import OUTPUT_NAMES
from vda.engine.acceleration.layers import merge_folded_norms


class _Network(nn.Module):
    """Maps the preprocessor's outputs to boxes, labels and scores.

    With a batch dimension they are padded, as in `Detections`, and their padding boxes are zero.
    """

    def __init__(self, detector: Detector, has_batch_dimension: bool) -> None:
        super().__init__()
        self.detector = detector
        self.has_batch_dimension = has_batch_dimension

    def forward(self, pixels: Tensor, size: Tensor, scale: Tensor) -> Sequence[Tensor]:
        images = ImageBatch(pixels, size.expand(pixels.shape[0], 2))
        boxes, labels, scores = self.detector.detect_images(images)
        boxes, valid_mask = boxes * scale.repeat(2), labels >= 0
        if self.has_batch_dimension:
            return boxes.where(valid_mask[..., None], 0), labels, scores
        indices = valid_mask[0].float().nonzero()[:, 0]
        return [field[0].index_select(0, indices) for field in (boxes, labels, scores)]


def export_network(detector: Detector, input_shape: InputShape) -> onnx.ModelProto:
    """Return the graph from `INTERMEDIATE_NAMES` to `OUTPUT_NAMES`."""
    multiple, resize = detector.size_multiple, detector.preprocessing.resize
    width, height = input_shape.trace_size
    if input_shape.size or resize.rule in ("stretch", "fit"):
        width, height = resize.compute_output_size(width, height)
    dynamic_axes = input_shape.get_dynamic_batch_axis()
    if not input_shape.size and resize.rule != "stretch":
        for axis in 2, 3:
            dynamic_axes[axis] = Dim.AUTO if multiple == 1 else multiple * Dim(f"n{axis}", min=2)
    images = [torch.zeros(3, height, width)] * input_shape.trace_batch_size
    pixels, sizes = batch_images(images, multiple)
    # Tracing takes time for every operator and tensor, and for channels-last strides.
    detector = copy.deepcopy(detector)
    merge_folded_norms(detector)
    detector.to(memory_format=torch.contiguous_format)
    pixels = pixels.contiguous()
    return trace_module(
        _Network(detector, has_batch_dimension=input_shape.batch_size is not None),
        example_inputs=(pixels, sizes[0], torch.ones(2)),
        dynamic_shapes=[dynamic_axes or None, None, None],
        input_names=INTERMEDIATE_NAMES,
        output_names=OUTPUT_NAMES,
    )

"""The part of an exported graph that resizes and pads images as `Detector.predict` does."""

from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

from vda.detection.detectors.base import Detector
from vda.detection.onnx.resampling import resize_antialiased
from vda.detection.onnx.tracing import InputShape, trace_module

INTERMEDIATE_NAMES = ["pixels", "size", "scale"]  # the outputs of `_Preprocessor`
FLOAT_INPUT_NAME = "grey_levels"
BELOW_FLOAT32_RESOLUTION = 2.0**-30
FLOAT32_ERROR_BOUND = 3 * 2.0**-23  # relative, of the few operations that compute a resized side


class _Preprocessor(nn.Module):
    """Resizes and pads images for `detector`. `input_size` is their fixed size, if any."""

    def __init__(self, detector: Detector, input_size: tuple[int, int] | None) -> None:
        super().__init__()
        self.resize = detector.preprocessing.resize
        self.size_multiple = detector.size_multiple
        # Constants, because OpenVINO and TensorRT would compute them in float32.
        self.fixed_size = None
        if input_size or (self.resize.rule == "stretch" and self.resize.min_size):
            self.fixed_size = self.resize.compute_output_size(*input_size or (1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Preprocess (N, H, W, 3) or (H, W, 3) `images` of float grey levels.

        Returns:
            The padded (N, 3, H', W') pixels from 0 to 1, their (2,) width and height before
            padding, and the (2,) scale back to `images`.
        """
        images = images if images.ndim == 4 else images[None]
        original_size = _stack_integers(images.shape[2], images.shape[1])
        if self.fixed_size:
            size, (width, height) = torch.tensor(self.fixed_size), self.fixed_size
        else:
            size = self.resize.compute_output_size_tensor(
                original_size, _compute_rounding_guard(original_size)
            )
            width, height = _read_size(size)
        if self.resize.antialiased:
            uses_torch = self.resize.rule != "detectron2"  # which resizes with Pillow
            pixels = resize_antialiased(images, width, height, quantize=uses_torch)
        else:
            pixels = images.permute(0, 3, 1, 2)
            inputs = [pixels, None, None, _stack_integers(images.shape[0], 3, height, width)]
            pixels = _call_onnx_operator("Resize", inputs, width, height, mode="linear")
        padded_width, padded_height = (
            (side + self.size_multiple - 1) // self.size_multiple * self.size_multiple
            for side in (width, height)
        )
        # ONNX takes the padding before each of N, C, H and W, and then the padding after each.
        pads = F.pad(_stack_integers(padded_height - height, padded_width - width), (6, 0))
        pixels = _call_onnx_operator("Pad", [pixels / 255, pads], padded_width, padded_height)
        return pixels, size.float(), original_size / size


def export_preprocessor(detector: Detector, input_shape: InputShape) -> onnx.ModelProto:
    """Return the graph from the uint8 input, `image` or `images`, to `INTERMEDIATE_NAMES`."""
    width, height = input_shape.trace_size
    batch_shape = [input_shape.trace_batch_size] if input_shape.batch_size else []
    dynamic_axes = input_shape.get_dynamic_batch_axis()
    if not input_shape.size:
        dynamic_axes |= {len(batch_shape): Dim("height"), len(batch_shape) + 1: Dim("width")}
    model = trace_module(
        _Preprocessor(detector, input_shape.size),
        example_inputs=(torch.zeros(*batch_shape, height, width, 3),),
        dynamic_shapes=[dynamic_axes or None],
        input_names=[FLOAT_INPUT_NAME],
        output_names=INTERMEDIATE_NAMES,
    )
    # TensorRT allows uint8 only as the input of a Cast, so that must be the first node.
    [graph_input] = model.graph.input
    graph_input.name = "images" if batch_shape else "image"
    graph_input.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    cast = onnx.helper.make_node(
        "Cast", [graph_input.name], [FLOAT_INPUT_NAME], "cast_input", to=onnx.TensorProto.FLOAT
    )
    model.graph.node.insert(0, cast)
    # The network's graph uses the same symbolic names for other lengths.
    model.graph.ClearField("value_info")
    return model


def _stack_integers(*values: int) -> Tensor:
    """Return `values` as a tensor. `torch.tensor` would turn traced sizes into constants."""
    return torch.stack([torch.full((), value, dtype=torch.int64) for value in values])


def _compute_rounding_guard(size: Tensor) -> Any:
    """Return a zoom that is 1 in float64, and slightly more in a runtime that substitutes float32.

    There, a resized side that should be an integer could fall just below it, and be truncated.
    The test depends on the (2,) `size`, so that the exporter does not evaluate it.
    """
    width = size[0].double()
    is_float32 = width + BELOW_FLOAT32_RESOLUTION == width
    return 1 + is_float32.double() * FLOAT32_ERROR_BOUND


def _read_size(size: Tensor) -> tuple[int, int]:
    """Return the (2,) `size` as a symbolic width and height."""
    width, height = size.tolist()
    for side in width, height:
        torch._check(side >= 1)
    return width, height


def _call_onnx_operator(
    name: str, inputs: list[Any], width: int, height: int, **attributes: Any
) -> Tensor:
    """Emit the ONNX operator `name`, which maps `inputs[0]` to images of `width` and `height`.

    The equivalent torch operators need their output size at trace time.
    """
    shape = *inputs[0].shape[:2], height, width
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=torch.float32, shape=shape)

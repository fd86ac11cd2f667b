"""Translations of the torch operators that the ONNX exporter has none for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset18

from vda.detection.ops.boxes import compute_exported_nms_mask

op: Any = opset18  # its annotations do not cover the values that the exporter traces with

# Without a threshold, TensorRT discards negative scores, such as an RPN's logits.
NMS_SCORE_THRESHOLD = float(np.finfo(np.float32).min)


def _translate_nms_mask(boxes: Any, scores: Any, nms_threshold: float, topk: int) -> Any:
    """Translate `compute_exported_nms_mask`."""
    selections = op.NonMaxSuppression(  # rows of (image, class, box) indices
        boxes,
        op.Unsqueeze(scores, [1]),
        op.Constant(value_ints=[topk]),
        op.Constant(value_floats=[nms_threshold]),
        op.Constant(value_floats=[NMS_SCORE_THRESHOLD]),
    )
    indices = op.Gather(selections, op.Constant(value_ints=[0, 2]), axis=1)
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(indices, end=1))
    zeros = op.Expand(op.Constant(value_float=0.0), op.Shape(scores))
    return op.Greater(op.ScatterND(zeros, indices, ones), op.Constant(value_float=0.0))


def _assume_true(condition: Any) -> Any:
    """Translate transformers' tensor assertions to a constant, since ONNX has no assertions."""
    return op.Constant(value=onnx.helper.make_tensor("true", onnx.TensorProto.BOOL, [], [1]))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._is_all_true.default: _assume_true,
    compute_exported_nms_mask._opoverload: _translate_nms_mask,
}

"""Recognizing the exporter of an ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vda.detection.predictor import Predictor
from vda.detection.predictors.onnx_session import OnnxSession
from vda.detection.predictors.onnx_vda import VdaOnnxPredictor, is_vda_export
from vda.detection.predictors.onnx_yolo import YoloOnnxPredictor, has_yolo_interface
from vda.errors import UserError


def load_onnx_predictor(path: Path, device: str, class_names: Sequence[str]) -> Predictor:
    """Load the ONNX file at `path`. `device` and `class_names` are as for `load_predictor`."""
    session = OnnxSession(path, device)
    if is_vda_export(session):
        return VdaOnnxPredictor(session, class_names)
    if has_yolo_interface(session):
        return YoloOnnxPredictor(session, class_names)
    raise UserError(
        f"{path}: not a detector that vda or Ultralytics exported. It maps "
        f"{_format_values(session.inputs)} to {_format_values(session.outputs)}. For another "
        "graph, subclass vda.Predictor."
    )


def _format_values(values: Sequence[Any]) -> str:
    """Return the names, types and shapes of a graph's inputs or outputs."""
    return ", ".join(f"{value.name} {value.type} {value.shape}" for value in values) or "nothing"

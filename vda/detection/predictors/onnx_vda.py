"""Running the graphs that `vda export` writes, which include their pre- and postprocessing."""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vda.detection.detectors.outputs import assign_output_names
from vda.detection.predictor import Prediction
from vda.detection.predictors.letterbox import Letterbox
from vda.detection.predictors.onnx_base import OnnxPredictor
from vda.detection.predictors.onnx_session import OnnxSession
from vda.errors import UserError

OUTPUT_NAMES = ["boxes", "labels", "scores"]


def is_vda_export(session: OnnxSession) -> bool:
    """Return whether the graph of `session` has the inputs and outputs of vda's exports."""
    inputs = [(input.name, input.type, len(input.shape)) for input in session.inputs]
    has_input = inputs in ([("image", "tensor(uint8)", 3)], [("images", "tensor(uint8)", 4)])
    return has_input and [output.name for output in session.outputs] == OUTPUT_NAMES


class VdaOnnxPredictor(OnnxPredictor):
    """A graph for which `is_vda_export` holds.

    Args:
        session: The graph.
        class_names: Names that replace those in its metadata.
        dynamic_batch_size: The batch size for a graph that accepts any; by default, the session's.
    """

    def __init__(
        self, session: OnnxSession, class_names: Sequence[str] = (), dynamic_batch_size: int = 0
    ) -> None:
        *batch_shape, height, width, _ = session.get_fixed_input_shape()
        self.has_batch_dimension = bool(batch_shape)
        self.fixed_size = (width, height) if width and height else None
        fixed_batch_size = batch_shape[0] if batch_shape else 1
        stored_names = session.read_metadata("classes", list[str], json.loads) or class_names
        if not stored_names:
            raise UserError(f"{session.path}: has no metadata 'classes'. Give --class-names.")
        super().__init__(
            session,
            assign_output_names(class_names or stored_names, len(stored_names), session.path),
            batch_size=fixed_batch_size or dynamic_batch_size or session.preferred_batch_size,
            has_fixed_batch_size=bool(fixed_batch_size),
        )
        self.score_threshold = session.read_metadata("score_threshold", float, json.loads)

    def create_letterbox(self, width: int, height: int) -> Letterbox | None:
        if not self.fixed_size or self.fixed_size == (width, height):
            return None
        return Letterbox.fit((width, height), self.fixed_size)

    def run_batch(self, images: NDArray[np.uint8]) -> list[Prediction]:
        if not self.has_batch_dimension:
            return [Prediction(*self.session.run(images[0]))]
        predictions = map(Prediction, *self.session.run(images))
        return [prediction.select(prediction.labels >= 0) for prediction in predictions]

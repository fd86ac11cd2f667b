"""Exporting a detector as one ONNX graph, from uint8 images to boxes in those images' pixels."""

import json
from pathlib import Path

import onnx

from vda.detection.detectors.base import Detector
from vda.detection.onnx.check_images import CheckImages, read_check_images
from vda.detection.onnx.network import export_network
from vda.detection.onnx.preprocessing import INTERMEDIATE_NAMES, export_preprocessor
from vda.detection.onnx.tracing import InputShape
from vda.detection.onnx.verification import verify_graph
from vda.detection.predictors.onnx_session import OnnxSession
from vda.files import write_atomically

__all__ = ["InputShape", "build_graph", "read_check_images", "write_onnx"]


def write_onnx(
    detector: Detector, path: Path, input_shape: InputShape, check_images: CheckImages
) -> None:
    """Export `detector`, verify the graph in ONNX Runtime, and write it to `path`.

    Args:
        detector: The model, on the CPU.
        path: The output file.
        input_shape: The inputs that the graph accepts.
        check_images: The images on which the graph must reproduce `detector`.
    """
    content = build_graph(detector, input_shape).SerializeToString()
    verify_graph(OnnxSession(path, "cpu", content), detector, input_shape, check_images)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def build_graph(detector: Detector, input_shape: InputShape) -> onnx.ModelProto:
    """Return the graph of `detector` for inputs of `input_shape`, with its metadata.

    Preprocessing and the network are exported separately and merged, because the exporter cannot
    propagate sizes that the graph computes through a network.
    """
    preprocessor = onnx.compose.add_prefix(
        export_preprocessor(detector, input_shape), "prepare/", rename_inputs=False
    )
    connections = [(f"prepare/{name}", name) for name in INTERMEDIATE_NAMES]
    network = export_network(detector, input_shape)
    model = onnx.compose.merge_models(preprocessor, network, connections)
    properties = {"classes": detector.classes, "score_threshold": detector.score_threshold}
    onnx.helper.set_model_props(
        model, {key: json.dumps(value) for key, value in properties.items() if value is not None}
    )
    return model

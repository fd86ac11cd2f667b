"""Score a model and its ONNX export, in ONNX Runtime and OpenVINO, on half of a labelled video.

    python tools/benchmarks/onnx_runtimes.py MODEL CAMERA [--size 768x576] [--output DIRECTORY]

CAMERA is a directory with video.mp4 and gt.txt, whose second half is scored. Everything runs in
float32 on the CPU, with torch's thread count. Times are of this process, and include decoding.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

import vda
from vda.detection.predictors.onnx_session import OnnxSession
from vda.detection.predictors.onnx_vda import VdaOnnxPredictor

MAX_AP50_DIFFERENCE = 0.3


class OpenVinoSession(OnnxSession):
    """Runs the graph at `path` in OpenVINO. ONNX Runtime only reads its metadata."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "cpu")
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it sends events
        import openvino

        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        self.compiled_model = openvino.Core().compile_model(path, "CPU", settings)

    def run(self, input: NDArray[Any]) -> list[NDArray[Any]]:
        return list(self.compiled_model(input).to_tuple())


def run_benchmark(arguments: argparse.Namespace, directory: Path) -> bool:
    """Print each runtime's scores. Return whether all are within `MAX_AP50_DIFFERENCE` of vda's."""
    video = arguments.camera / "video.mp4"
    frame_count = vda.open_source(video).count or 0
    frames = range(frame_count // 2 + 1, frame_count + 1)
    size = None
    if arguments.size:
        width, height = map(int, arguments.size.split("x"))
        size = width, height
    path = arguments.graph or vda.export(
        arguments.model, "onnx", directory / "model.onnx", True, size=size, check_images=video
    )
    predictors = {
        "vda": vda.load_predictor(arguments.model, "cpu", "float32"),
        "onnxruntime": vda.load_predictor(path, "cpu"),
        "openvino": VdaOnnxPredictor(OpenVinoSession(path)),
    }
    ap50_values = []
    for name, predictor in predictors.items():
        start_time = time.process_time()
        detections = vda.detect(
            predictor, video, directory / name, [arguments.class_name], frames, overwrite=True
        )
        milliseconds = 1000 * (time.process_time() - start_time) / len(frames)
        scores = vda.evaluate(arguments.camera / "gt.txt", detections, frames=frames)
        ap50_values.append(scores["AP50"])
        print(
            f"{name}: AP50 {scores['AP50']:.2f}, AP {scores['AP']:.2f}, "
            f"{milliseconds:.0f} ms of CPU time a frame",
            flush=True,
        )
    return all(abs(value - ap50_values[0]) <= MAX_AP50_DIFFERENCE for value in ap50_values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("camera", type=Path)
    parser.add_argument("--class-name", default="person")
    parser.add_argument("--size", metavar="WxH", help="export for this fixed size")
    parser.add_argument("--graph", type=Path, help="an existing export of MODEL")
    parser.add_argument("--output", type=Path, help="keep the graph and the detections here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if not run_benchmark(arguments, arguments.output or Path(temporary_directory)):
            sys.exit(f"A runtime's AP50 differs from vda's by more than {MAX_AP50_DIFFERENCE}.")


if __name__ == "__main__":
    main()

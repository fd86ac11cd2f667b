"""Time `vda detect` beside the model's own framework, on the same weights and frames.

    python tools/benchmarks/detect.py MODEL INPUT [--frames 1:20] [--compact DIRECTORY]

Each implementation has its own process, and they run alternately. Decoding is included.
The total adds start-up and model loading. With --compact, vda runs that model instead, and the
stock one gets only the first few frames.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROUNDS = 3
STOCK_FRAME_LIMIT = 10


def load_stock_detector(framework: str, export_directory: Path) -> Callable[[Any], object]:
    """Return inference as the framework's documentation shows it, on OpenCV's BGR images."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if framework == "detectron2":
        from detectron2.config import get_cfg
        from detectron2.engine import DefaultPredictor

        config = get_cfg()
        config.merge_from_file(str(export_directory / "config.yaml"))
        predictor = DefaultPredictor(config)
        return lambda image: predictor(image)["instances"].to("cpu")
    if framework == "torchvision":
        model = torch.hub.load(str(export_directory), "detector", source="local").to(device)
        return lambda image: model(
            [torch.from_numpy(image).to(device).permute(2, 0, 1).flip(0) / 255]
        )[0]["boxes"].cpu()

    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    processor = AutoImageProcessor.from_pretrained(export_directory)
    model = AutoModelForObjectDetection.from_pretrained(export_directory).to(device)

    def detect_image(image: Any) -> object:
        inputs = processor(images=image[..., ::-1].copy(), return_tensors="pt").to(device)
        detections = processor.post_process_object_detection(model(**inputs), 0, [image.shape[:2]])
        return detections[0]["boxes"].cpu()

    return detect_image


def read_images(input: Path, frames: range) -> Iterator[Any]:
    import cv2

    if input.is_dir():
        files = sorted(input.iterdir())
        yield from (cv2.imread(str(files[number - 1])) for number in frames)
        return
    video = cv2.VideoCapture(str(input))
    for number in range(1, frames[-1] + 1):
        video.grab()
        if number in frames:
            yield video.retrieve()[1]


def time_detection(
    name: str, model: str, input: Path, frames: range, temporary_directory: Path, precision: Any
) -> float:
    """Seconds from the loaded model to the last frame."""
    if name == "vda":
        from vda.detection.detect import detect
        from vda.detection.detectors import load_detector

        detector = load_detector(model, precision=precision)
        start_time = time.perf_counter()
        detect(detector, input, temporary_directory / "detections", frames=frames, overwrite=True)
        return time.perf_counter() - start_time
    import torch

    detect_image = load_stock_detector(name, temporary_directory / "exported")
    start_time = time.perf_counter()
    with torch.inference_mode():
        for image in read_images(input, frames):
            detect_image(image)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input", type=Path)
    parser.add_argument("--frames", default="1:20")
    parser.add_argument("--compact", default="")
    parser.add_argument("--precision", default="auto", help="vda's")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--implementation", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    first, last, *step = map(int, arguments.frames.split(":"))
    frames = range(first, last + 1, *step)
    if arguments.implementation:
        name, temporary_directory = arguments.implementation
        frames = frames[:STOCK_FRAME_LIMIT] if arguments.compact and name != "vda" else frames
        model = arguments.compact or arguments.model
        seconds = time_detection(
            name, model, arguments.input, frames, Path(temporary_directory), arguments.precision
        )
        print(seconds / len(frames))
        return

    from vda.detection.detectors import load_detector
    from vda.detection.export import export
    from vda.engine.device import Runtime

    framework = load_detector(arguments.model).framework
    times: dict[str, list[tuple[float, float]]] = {framework: [], "vda": []}
    with tempfile.TemporaryDirectory() as temporary_directory:
        export(arguments.model, framework, Path(temporary_directory, "exported"))
        for name in list(times) * arguments.rounds:
            start_time = time.perf_counter()
            command = [sys.executable, *sys.argv, "--implementation", name, temporary_directory]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            milliseconds = 1000 * float(output.splitlines()[-1])
            times[name].append((milliseconds, time.perf_counter() - start_time))
    (stock_milliseconds, stock_total), (vda_milliseconds, vda_total) = (
        [*map(statistics.median, zip(*rounds, strict=True))] for rounds in times.values()
    )
    runtime = Runtime.choose(precision=arguments.precision)
    print(f"stock {framework} in float32: {stock_milliseconds:.0f} ms a frame, {stock_total:.1f} s")
    print(f"vda on {runtime}: {vda_milliseconds:.0f} ms a frame, {vda_total:.1f} s")
    total_ratio = "" if arguments.compact else f", {stock_total / vda_total:.2f} in total"
    print(f"{stock_milliseconds / vda_milliseconds:.2f} times as fast a frame{total_ratio}")


if __name__ == "__main__":
    main()

"""How many streams of 30 frames a second one process carries, beside Ultralytics. See gpu.py."""

import importlib.util
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch
from streams import Benchmark

from vda.data.resize import Resize
from vda.detection.detectors.torchvision.architectures import CompactArchitecture
from vda.detection.detectors.torchvision.loading import create_detector

FRAME_RATE = 30
CAMERA_COUNTS = 4, 8, 16, 32, 64, 100
MIN_PROCESSED_FRACTION = 0.95  # of the frames, for the streams to count as carried
COMPACT_SIZE = Resize(min_size=410, max_size=730, rule="fit")  # a compact model's largest input


def save_compact_model(path: Path) -> Path:
    """Save a compact detector with random weights to `path`, and return that."""
    torch.manual_seed(0)
    detector = create_detector(CompactArchitecture(), ["car"], download=False)
    detector.preprocessing = detector.preprocessing.model_copy(update={"resize": COMPACT_SIZE})
    detector.save(path)
    return path


def find_capacity(
    benchmark: Benchmark, measure_rate: Callable[[list[str]], float], counts: tuple[int, ...]
) -> float:
    """Add cameras until `measure_rate` falls behind, and return its best rate, in streams."""
    best_rate = 0.0
    with benchmark.serve_cameras(FRAME_RATE) as urls:
        for count in counts:
            best_rate = max(best_rate, rate := measure_rate(urls[:count]))
            if rate < MIN_PROCESSED_FRACTION * count * FRAME_RATE:
                break
    return best_rate / FRAME_RATE


def compare_stream_capacity(video: Path, directory: Path, device: str, yolo: str = "") -> None:
    """Print the capacity on `video` of a compact model and, in both tools, of the file `yolo`."""
    counts, seconds = ((1,), 3) if device == "cpu" else (CAMERA_COUNTS, 8)

    def create_benchmark(model: Path | str) -> Benchmark:
        arguments = Namespace(
            model=model,
            video=video,
            cameras=counts[-1],
            seconds=seconds,
            warmup=seconds / 2,
            http=True,
        )
        return Benchmark(arguments, ["--device", device, "--no-adapt", "--overwrite"], directory)

    def measure_vda(model: Path | str) -> float:
        benchmark = create_benchmark(model)
        return find_capacity(
            benchmark, lambda urls: benchmark.measure_frame_rate(urls, f"vda-{len(urls)}"), counts
        )

    capacities = {"vda, compact model": measure_vda(save_compact_model(directory / "compact"))}
    if yolo and importlib.util.find_spec("ultralytics"):
        benchmark = create_benchmark(yolo)
        capacities["vda, YOLO"] = measure_vda(yolo)
        capacities["Ultralytics, YOLO"] = find_capacity(
            benchmark, benchmark.measure_ultralytics, counts
        )
    else:
        print("Ultralytics is not measured: that needs its package, and --yolo MODEL.pt")
    print(f"\n| With tracking | Streams of {FRAME_RATE} frames a second |\n|---|---|")
    for name, capacity in capacities.items():
        print(f"| {name} | {capacity:.1f} |", flush=True)

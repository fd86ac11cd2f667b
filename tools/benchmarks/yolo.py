"""Time vda against Ultralytics on one of its models: tracking in a video, and a training step.

    python tools/benchmarks/yolo.py MODEL.pt CAMERA CLASS [--frames 390] [--steps 4]

CAMERA is a directory with video.mp4 and gt.txt, whose last frames are used. `vda detect --track`
and `model.track` each run in a new process with default settings, including their numbers of
threads; OMP_NUM_THREADS=1 limits both to one. The frame rate excludes the start-up, which is the
time of the same command on one frame. The training steps alternate in one process, on a CPU.
Some of Ultralytics' trackers need the package `lap`.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from vda.data.batches import batch_images, batch_targets
from vda.data.frames import open_source, write_video
from vda.detection.detectors import load_detector
from vda.evaluation.average_precision import evaluate

TRACK_SCRIPT = """
import sys
from ultralytics import YOLO
model, video, output, class_name = sys.argv[1:]
model = YOLO(model)
with open(output, "w") as file:
    for number, result in enumerate(model.track(video, stream=True, verbose=False), 1):
        for x1, y1, x2, y2, *_, score, label in result.boxes.data.tolist():
            if model.names[int(label)] == class_name:
                print(number, -1, x1, y1, x2 - x1, y2 - y1, score, sep=",", file=file)
"""
BATCH_SIZE, IMAGE_SIZE, BOXES_PER_IMAGE = 4, 320, 8


def write_clip(camera: Path, frame_count: int, directory: Path) -> None:
    """Write the last `frame_count` frames of `camera` to `directory`, with their labels."""
    source = open_source(camera / "video.mp4")
    first_frame = (source.count or 0) - frame_count + 1
    images = [frame.picture for frame in source.frames(range(first_frame, sys.maxsize))]
    for name, clip in ("clip.mp4", images), ("frame.mp4", images[:1]):
        write_video(directory / name, clip, images[0].shape[1::-1], source.rate)
    rows = np.loadtxt(camera / "gt.txt", delimiter=",")
    rows[:, 0] -= first_frame - 1
    np.savetxt(directory / "gt.txt", rows[rows[:, 0] >= 1], "%g", ",")


def time_command(*arguments: object) -> np.ndarray:
    """Return the wall-clock and CPU seconds of a Python process with `arguments`."""
    cpu_start, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start
    return np.array([time.perf_counter() - start, cpu_seconds])


def compare_tracking(model: str, class_name: str, frame_count: int, directory: Path) -> None:
    """Print the speed and the AP50 of both trackers on the clip in `directory`."""
    outputs = {"ultralytics": directory / "tracks.txt", "vda": directory / "vda/tracks.txt"}
    options = ["--track", "--classes", class_name, "--output", directory / "vda", "--overwrite"]
    commands: dict[str, Callable[[Path], list[object]]] = {
        "ultralytics": lambda video: [
            *("-c", TRACK_SCRIPT, model, video, outputs["ultralytics"], class_name)
        ],
        "vda": lambda video: ["-m", "vda", "detect", model, video, *options],
    }
    seconds = {}
    for name, make_command in commands.items():
        start_up, total = (
            time_command(*make_command(directory / video)) for video in ("frame.mp4", "clip.mp4")
        )
        wall_seconds, cpu_seconds = per_frame = (total - start_up) / (frame_count - 1)
        seconds[name] = np.append(per_frame, total[0])
        print(
            f"{name}: {1 / wall_seconds:.1f} frames/s, {1000 * cpu_seconds:.0f} ms of CPU a frame, "
            f"{total[0]:.1f} s with start-up, "
            f"AP50 of tracks {evaluate(directory / 'gt.txt', outputs[name])['AP50']:.1f}",
            flush=True,
        )
    scores = evaluate(directory / "gt.txt", directory / "vda/detections.txt")
    print(f"vda: AP50 of detections {scores['AP50']:.1f}")
    ratios = seconds["ultralytics"] / seconds["vda"]
    print(
        "speed-up: {:.2f} in frame rate, {:.2f} in CPU time, {:.2f} with start-up".format(*ratios)
    )


def compare_training_steps(model: str, step_count: int) -> None:
    """Print the median times of a forward pass, loss, backward pass and AdamW update."""
    detector = load_detector(model, "cpu", "float32").train()
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    reference: Any = YOLO(model).model.train().requires_grad_()
    reference.args = get_cfg()
    pixels = torch.rand(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)
    centres_and_sizes = torch.rand(BATCH_SIZE, BOXES_PER_IMAGE, 4) * 0.3
    centres_and_sizes += torch.tensor([0.35, 0.35, 0.05, 0.05])
    labels = torch.zeros(BATCH_SIZE, BOXES_PER_IMAGE, dtype=torch.int64)
    images = batch_images([*pixels])
    boxes = box_convert(centres_and_sizes * IMAGE_SIZE, "cxcywh", "xyxy")
    targets = batch_targets([*boxes], [*labels])
    batch = {
        "img": pixels,
        "bboxes": centres_and_sizes.flatten(0, 1),
        "cls": labels.flatten().float(),
        "batch_idx": torch.arange(BATCH_SIZE).repeat_interleave(BOXES_PER_IMAGE).float(),
    }
    loss_functions: dict[str, Callable[[], Any]] = {
        "ultralytics": lambda: reference.loss(batch)[0].sum(),
        "vda": lambda: sum(detector.losses(detector.encode(images), targets).values()),
    }
    optimizer = torch.optim.AdamW(
        [*reference.parameters(), *detector.parameters()], 1e-5, fused=True
    )
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in loss_functions}
    for _ in range(step_count + 1):
        for name, compute_loss in loss_functions.items():
            start, cpu_start = time.perf_counter(), time.process_time()
            compute_loss().backward()
            optimizer.step()  # skips the other model, which has no gradients
            optimizer.zero_grad()
            seconds[name].append((time.perf_counter() - start, time.process_time() - cpu_start))
    for name, (_, *measurements) in seconds.items():
        wall_seconds, cpu_seconds = map(statistics.median, zip(*measurements, strict=True))
        print(f"{name}: training step {wall_seconds:.3f} s, {cpu_seconds:.3f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("camera", type=Path)
    parser.add_argument("class_name")
    parser.add_argument("--frames", type=int, default=390, help="0 omits tracking")
    parser.add_argument("--steps", type=int, default=4, help="0 omits training")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ.update(
            YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=temporary_directory
        )
        if frame_count := arguments.frames:
            write_clip(arguments.camera, frame_count, directory := Path(temporary_directory))
            compare_tracking(arguments.model, arguments.class_name, frame_count, directory)
        if arguments.steps:
            compare_training_steps(arguments.model, arguments.steps)

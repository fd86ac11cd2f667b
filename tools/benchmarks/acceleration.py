"""Measure the CPU time that the Winograd convolution saves on a float32 training step.

One trainer runs on one thread, and Winograd alternates with torch's direct convolution step by
step, so that drift in the machine's speed affects them equally.

    VDA_DATASETS=... python tools/benchmarks/acceleration.py CONFIG [--steps 3] [KEY VALUE ...]
"""

import argparse
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from vda.detection.config import TrainConfig
from vda.detection.train import build_trainer
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine.acceleration import layers

# The value of layers.WINOGRAD_MIN_PIXELS in each variant.
VARIANTS = {"Winograd": layers.WINOGRAD_MIN_PIXELS, "Direct": math.inf}
FIXED_SETTINGS = ["MODEL.DEVICE", "cpu", "SOLVER.PRECISION", "float32", "SOLVER.MAX_ITER", "10000"]


def time_step(steps: Iterator[object], min_pixels: float) -> float:
    """Return the process CPU seconds of the next of `steps`, with Winograd from `min_pixels`."""
    with mock.patch.object(layers, "WINOGRAD_MIN_PIXELS", min_pixels):
        start_time = time.process_time()
        next(steps)
        return time.process_time() - start_time


def compare_variants(config: TrainConfig, step_count: int) -> None:
    """Time `step_count` steps of each variant, after one warm-up step, and print a table."""
    timings = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary_directory:
        targets = open_targets(config, Path(temporary_directory))
        steps = iter(build_trainer(config, open_sources(config.datasets), targets).iterate_steps())
        next(steps)
        for _ in range(step_count):
            for name, min_pixels in VARIANTS.items():
                timings[name].append(time_step(steps, min_pixels))

    medians = {name: statistics.median(seconds) for name, seconds in timings.items()}
    print(f"1 CPU thread, torch {torch.__version__}, median of {step_count}")
    print("| Convolution | CPU s/step | Range |\n|---|---|---|")
    for name, seconds in timings.items():
        print(f"| {name} | {medians[name]:.3g} | {min(seconds):.3g} to {max(seconds):.3g} |")
    print(f"Winograd saves {1 - medians['Winograd'] / medians['Direct']:.0%} of the step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config_file")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE")
    arguments = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    config = TrainConfig.load(arguments.config_file, [*FIXED_SETTINGS, *arguments.settings])
    compare_variants(config, arguments.steps)


if __name__ == "__main__":
    main()

"""Time vda's mean-teacher step against stock torchvision's, with the same weights and images.

Each variant runs in a separate process, so that its peak memory is measured separately. The
variants alternate step by step, so that drift in the machine's speed affects them equally. The
times include loading the images.

    VDA_DATASETS=... python tools/benchmarks/train_step.py [--steps 5] [KEY VALUE ...]
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from stock_step import run_stock_steps

from vda.detection.config import TrainConfig
from vda.detection.training.build import build_detector
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine.acceleration import cuda_graphs
from vda.engine.device import Runtime

CONFIG_FILE = "configs/speed/r50_fpn_mean_teacher.yaml"
WEIGHTS_FILE_NAME = "weights"
WARMUP_MEASUREMENTS = {"cpu": 1, "cuda": 2}
# Synchronizing after every GPU step would prevent consecutive steps from overlapping.
GPU_STEPS_PER_MEASUREMENT = 10

STOCK, VDA, VDA_WITH_GRAPHS = "stock", "vda", "vda with CUDA graphs"


class Variant(NamedTuple):
    implementation: str
    dtype: torch.dtype

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Measurement(NamedTuple):
    step_seconds: float
    data_wait_seconds: float  # per step; 0 for the stock implementation
    peak_bytes: int


def start_training(
    variant: Variant, config: TrainConfig, work_directory: Path
) -> Iterator[float | None]:
    """Return an iterator over the steps of `variant`. vda's yield the total data wait so far."""
    sources, targets = open_sources(config.datasets), open_targets(config, work_directory)
    if variant.implementation != STOCK:
        from vda.detection.train import build_trainer

        use_graphs = variant.implementation == VDA_WITH_GRAPHS
        os.environ[cuda_graphs.ENABLE_ENVIRONMENT_VARIABLE] = "1" if use_graphs else "0"
        updates = {"precision": variant.precision, "max_iter": 10_000}
        solver = config.solver.model_copy(update=updates)
        trainer = build_trainer(config.model_copy(update={"solver": solver}), sources, targets)
        return (trainer.data_wait_seconds for _ in trainer.iterate_steps())
    records = (sources[0][index] for index in range(len(sources[0])))
    return run_stock_steps(
        safetensors.torch.load_file(work_directory / WEIGHTS_FILE_NAME),
        [(record.path, torch.tensor(record.boxes).float()) for record in records],
        [Path(file) for file in targets[0].files],
        Runtime.choose(config.model.device).device,
        None if variant.dtype == torch.float32 else variant.dtype,
    )


def get_peak_bytes(is_cuda: bool) -> int:
    """Return this process's peak GPU memory if `is_cuda`, and else its peak resident memory."""
    if is_cuda:
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def run_worker(
    variant: Variant, config: TrainConfig, work_directory: Path, connection: Connection
) -> None:
    """Train `variant`, and answer each request on `connection` with a `Measurement`."""
    is_cuda = Runtime.choose(config.model.device).device.type == "cuda"
    steps = start_training(variant, config, work_directory)
    step_count = GPU_STEPS_PER_MEASUREMENT if is_cuda else 1
    total_wait = 0.0
    while connection.recv():
        start_time, previous_wait = time.perf_counter(), total_wait
        for _ in range(step_count):
            total_wait = next(steps) or 0
        if is_cuda:
            torch.cuda.synchronize()
        step_seconds = (time.perf_counter() - start_time) / step_count
        wait_seconds = (total_wait - previous_wait) / step_count
        connection.send(Measurement(step_seconds, wait_seconds, get_peak_bytes(is_cuda)))


def measure_variants(
    variants: Sequence[Variant], config: TrainConfig, measurement_count: int
) -> dict[Variant, list[Measurement]]:
    """Return `measurement_count` measurements of each of `variants`, taken alternately."""
    measurements: dict[Variant, list[Measurement]] = {variant: [] for variant in variants}
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        state = build_detector(config, config.datasets.classes).state_dict()
        weights = {key.removeprefix("model."): value.contiguous() for key, value in state.items()}
        safetensors.torch.save_file(weights, work_directory / WEIGHTS_FILE_NAME)
        context = multiprocessing.get_context("spawn")
        connections = {}
        for variant in variants:
            connections[variant], child_connection = context.Pipe()
            arguments = variant, config, work_directory, child_connection
            context.Process(target=run_worker, args=arguments).start()
            child_connection.close()
        try:
            for _ in range(measurement_count):
                for variant, connection in connections.items():
                    connection.send(True)
                    measurements[variant].append(connection.recv())
        finally:
            for process in multiprocessing.active_children():
                process.terminate()
    return measurements


def compare_training_steps(config: TrainConfig, measurement_count: int) -> None:
    """Print a table of step times for `config`, as medians of `measurement_count`."""
    runtime = Runtime.choose(config.model.device, config.solver.precision)
    is_cuda = runtime.device.type == "cuda"
    dtypes = dict.fromkeys([torch.float32, runtime.dtype])
    variants = [Variant(name, dtype) for name in (STOCK, VDA) for dtype in dtypes]
    if is_cuda:
        variants.append(Variant(VDA_WITH_GRAPHS, runtime.dtype))
    warmup_count = WARMUP_MEASUREMENTS[runtime.device.type]
    measurements = measure_variants(variants, config, warmup_count + measurement_count)
    step_seconds = {
        variant: [measurement.step_seconds for measurement in measurements[variant][warmup_count:]]
        for variant in variants
    }
    medians = {variant: statistics.median(step_seconds[variant]) for variant in variants}

    hardware = torch.cuda.get_device_name() if is_cuda else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, median of {measurement_count}")
    print("| Step | s/step | Range | Times stock float32 | Peak GB |\n|---|---|---|---|---|")
    for variant, seconds in step_seconds.items():
        speedup = medians[Variant(STOCK, torch.float32)] / medians[variant]
        peak_gigabytes = measurements[variant][-1].peak_bytes / 1e9
        print(
            f"| {variant.implementation}, {variant.precision} | {medians[variant]:.3g} "
            f"| {min(seconds):.3g} to {max(seconds):.3g} | {speedup:.2f} | {peak_gigabytes:.2f} |"
        )
    vda_variant, stock_variant = Variant(VDA, runtime.dtype), Variant(STOCK, runtime.dtype)
    speedup = medians[stock_variant] / medians[vda_variant]
    wait_seconds = statistics.mean(
        measurement.data_wait_seconds for measurement in measurements[vda_variant][warmup_count:]
    )
    print(f"vda is {speedup:.2f} times stock in {vda_variant.precision}.")
    print(f"Its host waits for data {wait_seconds / medians[vda_variant]:.1%} of the time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE")
    arguments = parser.parse_args()
    compare_training_steps(TrainConfig.load(CONFIG_FILE, arguments.settings), arguments.steps)


if __name__ == "__main__":
    main()

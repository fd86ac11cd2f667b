"""Compute costs estimated from FLOP counts, so that a run on a file is reproducible.

Costs and budgets are in reference seconds: the time that two CPU cores take in float32.
"""

import math
import timeit
from collections.abc import Callable, Generator
from typing import TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Predictor
from vda.engine.device import Runtime

Result = TypeVar("Result")
# A computation that yields the cost of each step, so that a stream can pause it between frames.
IncrementalTask = Generator[float, None, Result]

# All values are empirical.
REFERENCE_FLOPS = 130e9  # floating-point operations per reference second
FORWARD_OVERHEAD_SECONDS = 0.015  # the fixed cost of a forward pass
TRAINING_COST_RATIO = 3.0  # the cost of a forward and backward pass, in forward passes
# Lower than the hardware's speed-up, so that faster hardware also finishes sooner.
GPU_BUDGET_MULTIPLIER, REDUCED_PRECISION_BUDGET_MULTIPLIER = 8.0, 2.0
GPU_INFERENCE_BATCH_SIZE = 16  # images
# The limits on one training batch on a GPU: its pixels, and the GPU memory for each of them.
MAX_GPU_BATCH_PIXELS, GPU_BYTES_PER_PIXEL = 2_240_000, 10_000


def estimate_inference_cost(model: Predictor, image: ImageArray) -> float:
    """Return the cost of running `model` on the (H, W, 3) `image`, in reference seconds.

    A predictor that runs outside torch is timed instead. The result is rounded to a power of two,
    so that repeated runs usually get the same one.
    """
    flop_count = _count_flops(model, image)
    if flop_count or isinstance(model, Detector):
        return FORWARD_OVERHEAD_SECONDS + flop_count / REFERENCE_FLOPS
    seconds = timeit.timeit(lambda: next(model.predict([image])), number=1)
    return 2.0 ** round(math.log2(FORWARD_OVERHEAD_SECONDS + seconds))


def _count_flops(model: Predictor, image: ImageArray) -> int:
    # The counter hooks each module's inputs, and fails on a view of a weight that needs a gradient.
    parameters = model.parameters() if isinstance(model, Detector) else ()
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        with FlopCounterMode(display=False) as counter:
            next(model.predict([image]))
    finally:
        for parameter in trainable:
            parameter.requires_grad_()
    return counter.get_total_flops()


def run_to_completion(
    task: IncrementalTask[Result], on_step: Callable[[], object] = lambda: None
) -> Result:
    """Run all steps of `task`, calling `on_step` after each, and return its result."""
    try:
        while True:
            next(task)
            on_step()
    except StopIteration as stop:
        return stop.value


def get_budget_multiplier(runtime: Runtime) -> float:
    """Return the factor on compute budgets for the device and precision of `runtime`."""
    if runtime.device.type != "cpu":
        return GPU_BUDGET_MULTIPLIER
    return 1.0 if runtime.dtype == torch.float32 else REDUCED_PRECISION_BUDGET_MULTIPLIER


def get_inference_batch_size(runtime: Runtime) -> int:
    """Return the images per forward pass. On a CPU, a batch would only lengthen a task's steps."""
    return 1 if runtime.device.type == "cpu" else GPU_INFERENCE_BATCH_SIZE


def get_max_batch_pixels(runtime: Runtime) -> int:
    """Return the pixels to which a training batch may be enlarged, which is 0 unless on CUDA."""
    if runtime.device.type != "cuda":
        return 0
    # The total memory, since the free memory would make the step count vary between runs.
    memory = torch.cuda.get_device_properties(runtime.device).total_memory
    return min(MAX_GPU_BATCH_PIXELS, memory // GPU_BYTES_PER_PIXEL)

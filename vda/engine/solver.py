"""The SOLVER and DATALOADER config sections: the optimizer and the learning-rate schedule."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from vda.engine.device import Precision, Runtime
from vda.errors import UserError
from vda.options import Fraction01, Options

SGD_MOMENTUM = 0.9  # detectron2's default
FINAL_LR_FRACTION = 0.05  # of BASE_LR, where the cooldown ends; empirical
MAX_DEFAULT_WORKERS = 8  # empirical
# By default a run saves this many checkpoints, with a period between these bounds, in steps.
DEFAULT_CHECKPOINT_COUNT = 10
MIN_CHECKPOINT_PERIOD = 20
MAX_CHECKPOINT_PERIOD = 1000


class LoaderOptions(Options):
    """The DATALOADER section. A `num_workers` of None selects the number by device."""

    num_workers: NonNegativeInt | None = None

    def get_worker_count(self, runtime: Runtime) -> int:
        """Return the number of data loader processes for training on `runtime`."""
        if self.num_workers is not None:
            return self.num_workers
        if runtime.device.type == "cpu":
            return 0  # workers would compete with training for the cores
        return min(MAX_DEFAULT_WORKERS, torch.get_num_threads())


class SolverOptions(Options):
    """The SOLVER section.

    Attributes:
        max_iter: The number of optimizer steps.
        ims_per_batch: Images per step, over both domains and all processes and passes.
        accumulate: Forward passes per step, for gradient accumulation.
        optimizer: AdamW, or SGD with momentum.
        base_lr: The learning rate between warmup and cooldown.
        weight_decay: The optimizer's weight decay.
        clip_norm: The maximum gradient norm, or None for no clipping.
        warmup: The fraction of `max_iter` over which the learning rate rises.
        cooldown: The fraction of `max_iter` over which it falls.
        average_window: The EMA window, as a fraction of `max_iter`.
        precision: The autocast dtype.
        checkpoint_period: Steps between checkpoints, or 0 to derive it from `max_iter`.
    """

    max_iter: PositiveInt = 10000
    ims_per_batch: PositiveInt = 8
    accumulate: PositiveInt = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    base_lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 1e-4
    clip_norm: PositiveFloat | None = 10.0
    warmup: Fraction01 = 0.05
    cooldown: Fraction01 = 0.3
    average_window: Fraction01 = 0.1
    precision: Precision = "auto"
    checkpoint_period: NonNegativeInt = 0

    def get_images_per_pass(self, world_size: int) -> int:
        """Return the batch size of one forward pass in each of `world_size` processes."""
        batch_size, remainder = divmod(self.ims_per_batch, world_size * self.accumulate)
        if remainder:
            raise UserError(
                f"SOLVER.IMS_PER_BATCH {self.ims_per_batch} does not divide among {world_size} "
                f"processes times SOLVER.ACCUMULATE {self.accumulate}"
            )
        return batch_size

    def build_optimizer(self, modules: Iterable[nn.Module]) -> torch.optim.Optimizer:
        """Return an optimizer with one group for the trainable parameters of each of `modules`."""
        groups = [
            {"params": [parameter for parameter in module.parameters() if parameter.requires_grad]}
            for module in modules
        ]
        # The fused MPS kernels do not accept the gradient scale that float16 needs.
        fused = all(
            parameter.is_cpu or parameter.is_cuda
            for group in groups
            for parameter in group["params"]
        )
        if self.optimizer == "sgd":
            optimizer = torch.optim.SGD(
                groups, self.base_lr, SGD_MOMENTUM, weight_decay=self.weight_decay, fused=fused
            )
            optimizer.register_step_pre_hook(_initialize_momentum_buffers)
            return optimizer
        return torch.optim.AdamW(groups, self.base_lr, weight_decay=self.weight_decay, fused=fused)

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at `step`, counted from 0: linear warmup, constant, linear cooldown."""
        warmup_factor = (step + 1) / max(1.0, self.warmup * self.max_iter)
        cooldown_factor = (self.max_iter - step) / max(1.0, self.cooldown * self.max_iter)
        return self.base_lr * min(1.0, warmup_factor, max(cooldown_factor, FINAL_LR_FRACTION))

    def is_checkpoint_due(self, global_step: int) -> bool:
        """Return whether to save a checkpoint after `global_step` completed steps."""
        period = self.checkpoint_period
        if not period:
            period = math.ceil(self.max_iter / DEFAULT_CHECKPOINT_COUNT)
            period = min(MAX_CHECKPOINT_PERIOD, max(MIN_CHECKPOINT_PERIOD, period))
        return global_step % period == 0 or global_step == self.max_iter


def _initialize_momentum_buffers(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Give each parameter a zero momentum buffer before its first update.

    Fused SGD allocates a group's buffers only once, so it fails on a parameter whose first gradient
    comes after burn-in. It also leaves them uninitialized if float16 overflows in the first step,
    which is common.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

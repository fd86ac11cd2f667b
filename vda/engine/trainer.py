"""The training loop that every task uses."""

import logging
import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from vda.engine import distributed
from vda.engine.checkpoint import load_checkpoint, save_checkpoint
from vda.engine.device import Runtime, reuse_freed_memory
from vda.engine.metric_logger import MetricHistory, MetricLogger
from vda.engine.run_directory import RunDirectory
from vda.engine.solver import SolverOptions
from vda.errors import UserError, convert_to_user_error

log = logging.getLogger(__name__)

LOG_PERIOD = 10  # steps; each log entry synchronizes with the device
MAX_LOSS_GROWTH = 1000  # empirical: a loss this many times the first one means divergence
OUT_OF_MEMORY_MESSAGE = "does not fit in memory, so raise SOLVER.ACCUMULATE or reduce INPUT.CROP"


class DivergenceError(UserError):
    """The loss exploded, or a loss or a weight is not finite."""


class Objective(nn.Module, ABC):
    """A model together with its losses. Its state dict holds all that it needs to resume."""

    @abstractmethod
    def forward(self, batch: Any, step: int) -> dict[str, Tensor]:
        """Return named scalar losses for `batch` at `step`. The trainer minimizes their sum."""

    def split_batch(self, batch: Any) -> list[Any]:
        """Return sub-batches whose losses sum to those of `batch`.

        Each gets its own backward pass, so only one autograd graph is in memory at a time.
        """
        return [batch]

    def get_lr_multipliers(self, step: int) -> dict[nn.Module, float]:
        """Return the learning-rate multiplier of each module at `step`.

        The modules cover all parameters, and are the optimizer's parameter groups in order.
        """
        return {self: 1.0}

    def convert_burn_in_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the state dict to load, given another run's `state` after the same burn-in."""
        return state

    def convert_resumed_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the state dict to load, given this run's saved `state`. MAX_ITER may differ."""
        return state

    def after_step(self, step: int) -> None:
        """Run after the optimizer update of `step`, counted from 0."""

    def get_statistics(self) -> dict[str, Tensor]:
        """Return scalars about the last batch, to log beside the losses."""
        return {}


class Trainer:
    """Trains an `Objective` with gradient accumulation, mixed precision and DDP.

    A step is one optimizer update, and consists of `solver.accumulate` forward passes. Each pass
    seeds torch's generator afresh, so a checkpoint needs no generator state.

    Args:
        objective: What to train. It is moved to `runtime.device`.
        batches: Maps the index of a forward pass in the run to this process's batch.
        solver: The optimizer, schedule and run length.
        runtime: The device and the autocast dtype.
        seed: The run's random seed.
        num_workers: The number of data loader processes.
        single_process: Train in this process only, without DDP, even inside a process group.

    Attributes:
        global_step: The number of completed steps.
        seconds: The training time up to the last checkpoint, including that before a resume.
        data_wait_seconds: The time spent waiting for batches.
        history: The logged losses and statistics.
    """

    def __init__(
        self,
        objective: Objective,
        batches: Callable[[int], Any],
        solver: SolverOptions,
        runtime: Runtime,
        seed: int,
        num_workers: int = 0,
        single_process: bool = False,
    ) -> None:
        reuse_freed_memory()
        self.objective = objective.to(runtime.device).train()
        self.batches = batches
        self.solver = solver
        self.runtime = runtime
        self.seed = seed
        self.num_workers = num_workers
        self.optimizer = solver.build_optimizer(objective.get_lr_multipliers(0))
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self.ddp_objective = None
        if distributed.get_world_size() > 1 and not single_process:
            # The warning is spurious for 1x1 convolutions, whose two memory formats are identical.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            self.ddp_objective = DistributedDataParallel(
                objective,
                find_unused_parameters=True,  # a method's parameters are unused during burn-in
                gradient_as_bucket_view=True,
            )
        self.global_step = 0
        self.seconds = 0.0
        self.data_wait_seconds = 0.0
        self.history: MetricHistory = []

    def fit(self, run_directory: RunDirectory, until: int | None = None) -> None:
        """Train with logging and checkpoints.

        Args:
            run_directory: Receives the checkpoint and the TensorBoard events. Training resumes
                from its checkpoint if it has one.
            until: The `global_step` at which to stop. The default is `solver.max_iter`.

        Raises:
            DivergenceError: If training diverges. The last checkpoint is left unchanged.
        """
        self.resume(run_directory)
        last_step = self.solver.max_iter if until is None else until
        if self.global_step >= last_step:
            return
        start_time = time.perf_counter() - self.seconds
        with MetricLogger(
            run_directory.tensorboard, self.history, self.global_step, self.solver.max_iter
        ) as metric_logger:
            for metrics in self.iterate_steps(last_step):
                metric_logger.add_step(metrics)
                step = self.global_step
                should_save = step == last_step or self.solver.is_checkpoint_due(step)
                if should_save or step == 1 or step % LOG_PERIOD == 0:
                    means = metric_logger.pop_means()
                    self._check_divergence(means, run_directory, check_weights=should_save)
                    metric_logger.write_means(step, means, self.solver.get_learning_rate(step - 1))
                if should_save:
                    self.seconds = time.perf_counter() - start_time
                    if distributed.get_rank() == 0:
                        save_checkpoint(run_directory.checkpoint, self._get_checkpoint_state())

    def iterate_steps(self, last_step: int | None = None) -> Iterator[dict[str, Tensor]]:
        """Train up to `last_step` (by default `solver.max_iter`), without writing files.

        Yields:
            After each step, its `loss/NAME` values, `loss/total` and the objective's statistics.
            They stay on the device, so that yielding does not synchronize with it.
        """
        passes_per_step = self.solver.accumulate
        last_step = last_step or self.solver.max_iter
        loader = iter(
            DataLoader(
                _BatchDataset(self.batches),
                batch_size=None,
                sampler=range(self.global_step * passes_per_step, last_step * passes_per_step),
                num_workers=self.num_workers,
                pin_memory=self.runtime.device.type == "cuda",
            )
        )
        while self.global_step < last_step:
            losses: dict[str, Tensor] = {}
            for accumulation_index in range(passes_per_step):
                batch = self._load_next_batch(loader)
                for name, loss in self._accumulate_gradients(batch, accumulation_index):
                    losses[name] = losses[name] + loss if name in losses else loss
            self._apply_gradients()
            total_loss = torch.stack(list(losses.values())).sum()
            yield losses | {"loss/total": total_loss} | self.objective.get_statistics()

    def resume(self, run_directory: RunDirectory) -> None:
        """Load the checkpoint of `run_directory`, if it has one and no step has run yet."""
        checkpoint = run_directory.checkpoint
        if self.global_step or (state := _broadcast_checkpoint(checkpoint)) is None:
            return
        if state["steps_done"] > self.solver.max_iter:
            raise UserError(f"{checkpoint} is at step {state['steps_done']}, past MAX_ITER")
        state["objective"] = self.objective.convert_resumed_state(state["objective"])
        self._load_checkpoint_state(state, checkpoint)
        log.info("Resuming %s at step %d", run_directory.path, self.global_step)

    def load_burn_in_checkpoint(self, checkpoint: Path) -> None:
        """Load `checkpoint`, if it exists and no step has run yet, to skip burn-in.

        It must come from a run whose burn-in is identical to this run's.
        """
        if self.global_step or (state := _broadcast_checkpoint(checkpoint)) is None:
            return
        state["objective"] = self.objective.convert_burn_in_state(state["objective"])
        state["optimizer"]["param_groups"] = self.optimizer.state_dict()["param_groups"]
        self._load_checkpoint_state(state, checkpoint)
        log.info("Reusing the first %d steps of an earlier run", self.global_step)

    def _load_next_batch(self, loader: Iterator[Any]) -> Any:
        start_time = time.perf_counter()
        batch = next(loader)
        self.data_wait_seconds += time.perf_counter() - start_time
        if isinstance(batch, UserError):
            raise batch
        return batch

    def _accumulate_gradients(
        self, batch: Any, accumulation_index: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Run forward and backward on `batch`, and yield its contribution to each named loss."""
        self._seed_forward_pass(accumulation_index)
        is_last_pass = accumulation_index + 1 == self.solver.accumulate
        sub_batches = self.objective.split_batch(batch)
        for sub_batch in sub_batches:
            with (
                self._set_gradient_sync(is_last_pass and sub_batch is sub_batches[-1]),
                convert_to_user_error(
                    "SOLVER.IMS_PER_BATCH", OUT_OF_MEMORY_MESSAGE, torch.OutOfMemoryError
                ),
            ):
                with self.runtime.autocast():
                    losses = (self.ddp_objective or self.objective)(sub_batch, self.global_step)
                loss_values = torch.stack([loss.float() for loss in losses.values()])
                loss_values = loss_values / self.solver.accumulate
                self.scaler.scale(loss_values.sum()).backward()
            yield from zip((f"loss/{name}" for name in losses), loss_values.detach(), strict=True)

    def _seed_forward_pass(self, accumulation_index: int) -> None:
        index_in_step = accumulation_index * distributed.get_world_size() + distributed.get_rank()
        seed_sequence = np.random.SeedSequence((self.seed, self.global_step, index_in_step))
        seed = int(seed_sequence.generate_state(1)[0])
        if self.runtime.device.type == "cpu":
            # `torch.manual_seed` formats a stack trace for each accelerator that is not in use.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _set_gradient_sync(self, enabled: bool) -> AbstractContextManager[object]:
        """Return a context in which DDP all-reduces gradients only if `enabled`."""
        return self.ddp_objective.no_sync() if self.ddp_objective and not enabled else nullcontext()

    def _apply_gradients(self) -> None:
        """Apply the accumulated gradients, and advance `global_step`."""
        groups = self.optimizer.param_groups
        learning_rate = self.solver.get_learning_rate(self.global_step)
        multipliers = self.objective.get_lr_multipliers(self.global_step).values()
        for group, multiplier in zip(groups, multipliers, strict=True):
            group["lr"] = learning_rate * multiplier
        if self.solver.clip_norm:
            self.scaler.unscale_(self.optimizer)
            parameters = [parameter for group in groups for parameter in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self.solver.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.objective.after_step(self.global_step)
        self.global_step += 1

    def _check_divergence(
        self, means: dict[str, float], run_directory: RunDirectory, check_weights: bool
    ) -> None:
        total_loss = means["loss/total"]
        initial_loss = self.history[0]["loss/total"] if self.history else total_loss
        if non_finite_names := [name for name, mean in means.items() if not math.isfinite(mean)]:
            cause = f"{non_finite_names[0]} became NaN or infinite"
        elif total_loss > MAX_LOSS_GROWTH * max(1.0, initial_loss):
            cause = f"the loss grew from {initial_loss:.3g} to {total_loss:.3g}"
        elif check_weights and not _has_finite_state(self.objective):
            cause = "the weights became NaN or infinite"
        else:
            return
        message = f"Training diverged by step {self.global_step}: {cause}."
        if run_directory.checkpoint.exists():
            message += f" {run_directory.checkpoint} holds the last good weights."
        raise DivergenceError(f"{message} Try a lower SOLVER.BASE_LR than {self.solver.base_lr:g}.")

    def _get_checkpoint_state(self) -> dict[str, Any]:
        return {
            "steps_done": self.global_step,
            "seconds": self.seconds,
            "history": self.history,
            "objective": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def _load_checkpoint_state(self, state: dict[str, Any], checkpoint: Path) -> None:
        for group in state["optimizer"]["param_groups"]:  # it may be from another device type
            group["fused"] = self.optimizer.defaults["fused"]
        with convert_to_user_error(checkpoint, "does not fit this model", RuntimeError, ValueError):
            self.objective.load_state_dict(state["objective"])
            self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.global_step = state["steps_done"]
        self.seconds = state["seconds"]
        self.history = state["history"]


def _broadcast_checkpoint(path: Path) -> dict[str, Any] | None:
    """Load `path` on rank 0, if it exists, and broadcast it: machines may not share a disk."""
    should_load = distributed.get_rank() == 0 and path.exists()
    return distributed.broadcast_object(load_checkpoint(path) if should_load else None)


def _has_finite_state(model: nn.Module) -> bool:
    finite_flags = [tensor.isfinite().all() for tensor in model.state_dict().values()]
    return bool(torch.stack(finite_flags).all())


class _BatchDataset(Dataset):
    """Presents a function from a pass index to a batch as a `Dataset`."""

    def __init__(self, load_batch: Callable[[int], Any]) -> None:
        self.load_batch = load_batch

    def __getitem__(self, pass_index: int) -> Any:
        try:
            return self.load_batch(pass_index)
        except UserError as error:
            return error  # DataLoader would add a worker's traceback to the message if it is raised

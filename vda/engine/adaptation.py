"""Burn-in, batch splitting and EMA, which the adaptation objectives of all tasks use.

A run first trains on the source domain alone ("burn-in"), and then on both domains. Throughout, it
keeps an exponential moving average (EMA) of the weights, which is the model that it saves.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from torch import nn

from vda.core.ema import Model, ModelEMA, list_ema_tensors
from vda.engine import distributed
from vda.engine.solver import SolverOptions
from vda.engine.trainer import Objective


def split_batch_size(batch_size: int, is_adapting: bool) -> tuple[int, int]:
    """Return the numbers of source and target images in a forward pass of `batch_size` images.

    While `is_adapting`, half of the images come from the target, so that a method and its
    source-only baseline train on equally many. A `batch_size` of 1 then gives one of each.
    """
    if not is_adapting:
        return batch_size, 0
    return batch_size - batch_size // 2, max(1, batch_size // 2)


class BatchSchedule(NamedTuple):
    """Assigns the samples of each domain to forward passes. Processes read disjoint ranges.

    Attributes:
        images_per_pass: The batch size of one process in one forward pass.
        burn_in_passes: The number of initial forward passes that use only the source.
        rank: The rank of this process.
        world_size: The number of processes.
    """

    images_per_pass: int
    burn_in_passes: int
    rank: int = 0
    world_size: int = 1

    def get_sample_ranges(self, pass_index: int) -> tuple[range, range]:
        """Return this process's source and target sample indices in the pass `pass_index`."""
        is_adapting = pass_index >= self.burn_in_passes
        source_count, target_count = split_batch_size(self.images_per_pass, is_adapting)
        earlier_passes = self.burn_in_passes if is_adapting else 0
        # The index among the batches that all processes load in this stage.
        batch_index = (pass_index - earlier_passes) * self.world_size + self.rank
        burn_in_image_count = earlier_passes * self.world_size * self.images_per_pass
        source_start = burn_in_image_count + batch_index * source_count
        target_start = batch_index * target_count
        return (
            range(source_start, source_start + source_count),
            range(target_start, target_start + target_count),
        )


def synchronize_statistics(model: nn.Module) -> None:
    """Average the batch-norm statistics of `model` over all processes."""
    if distributed.get_world_size() > 1:
        tensors = list_ema_tensors(model, reference=model)
        running_statistics = [tensor for tensor in tensors if not tensor.requires_grad]
        distributed.average_across_processes(running_statistics)


class AdaptationObjective(Objective, Generic[Model]):
    """An objective with a source-only burn-in and an EMA of the trained model.

    A subclass registers `model` under an attribute of its choice, which is the model's prefix in
    checkpoints, and calls `average.update` in `after_step`.

    Args:
        model: The model to train.
        solver: Its `average_window` and `max_iter` set the EMA window.
        burn_in_steps: The number of initial steps that use only the source domain.
        shared_modules: Frozen parts of `model` that the EMA does not copy.

    Attributes:
        average: The EMA of `model`. Checkpoints store it under the prefix `average.`.
    """

    def __init__(
        self,
        model: Model,
        solver: SolverOptions,
        burn_in_steps: int,
        shared_modules: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.burn_in_steps = burn_in_steps
        self.average = ModelEMA(model, solver.average_window * solver.max_iter, shared_modules)

    def is_burn_in(self, step: int) -> bool:
        """Return whether `step`, counted from 0, trains on the source domain alone."""
        return step < self.burn_in_steps

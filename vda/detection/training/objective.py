"""The training objective of a detector, and the batches that it receives."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vda.core.ema import ModelEMA
from vda.data.batches import ImageBatch, Targets
from vda.data.sampling import BatchSampler
from vda.detection.config import TrainConfig
from vda.detection.detectors.base import Detector
from vda.detection.methods.base import Batch, Method, SourceBatch
from vda.engine.adaptation import AdaptationObjective, BatchSchedule, synchronize_statistics

_UNADAPTED_PREFIX = re.compile(r"^unadapted\.")


class LoadedBatch(NamedTuple):
    """The inputs of one forward pass, on the CPU."""

    source: ImageBatch  # source-domain images
    targets: Targets  # the ground truth of `source`
    target: ImageBatch | None  # target-domain images; None during burn-in
    with_source_losses: bool = True  # whether to compute the supervised losses on `source`


@dataclass(frozen=True)
class DetectionBatchLoader:
    """Maps the index of a forward pass to this process's `LoadedBatch`.

    Attributes:
        source: The sampler of the labelled source domain.
        target: The sampler of the target domain, or None for source-only training.
        images_per_pass: The batch size of one process in one forward pass.
        burn_in_passes: The number of initial forward passes that use only `source`.
        rank: The rank of this process.
        processes: The world size. Processes read disjoint ranges of each sampler.
    """

    source: BatchSampler
    target: BatchSampler | None
    images_per_pass: int
    burn_in_passes: int
    rank: int = 0
    processes: int = 1

    def __call__(self, pass_index: int) -> LoadedBatch:
        burn_in_passes = self.burn_in_passes if self.target else pass_index + 1
        schedule = BatchSchedule(self.images_per_pass, burn_in_passes, self.rank, self.processes)
        source_range, target_range = schedule.get_sample_ranges(pass_index)
        target_images = None
        if self.target and target_range:
            target_images, _ = self.target.batch(target_range.start, len(target_range))
        return LoadedBatch(*self.source.batch(source_range.start, len(source_range)), target_images)


class DetectionObjective(AdaptationObjective[Detector]):
    """The supervised losses on the source domain, plus each method's losses after burn-in.

    Args:
        student: The detector to train. Its EMA, `average.model`, is the methods' teacher.
        config: The run's config, whose ADAPT section names the methods.

    Attributes:
        methods: The adaptation methods, by name.
        method_weights: The same methods, registered so that their parameters train and are saved.
        unadapted: The EMA at the end of burn-in, as a fallback if adaptation collapses. It is None
            if nothing adapts, or if the detector would still be untrained at that step.
    """

    def __init__(self, student: Detector, config: TrainConfig) -> None:
        super().__init__(student.train(), config.solver, config.burn_in_steps)
        self.config = config
        self.student = student
        self.methods = {
            name: options.build(student) for name, options in config.adapt.methods.items()
        }
        self.method_weights = nn.ModuleDict(self.methods)
        self.is_adapting = False  # whether the last batch had target images
        self.unadapted: ModelEMA[Detector] | None = None
        if config.adapt.changes_training and (config.burn_in_steps or student.has_trained_heads):
            self.unadapted = ModelEMA(student, self.average.window)

    def convert_burn_in_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the models from `state`, with `unadapted` equal to `average`.

        The methods keep their initial weights, since they do not train during burn-in.
        """
        converted_state = {}
        for key, initial_value in self.state_dict().items():
            if key.startswith("method_weights."):
                converted_state[key] = initial_value
            else:
                converted_state[key] = state[_UNADAPTED_PREFIX.sub("average.", key)]
        return converted_state

    def convert_resumed_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Fill `unadapted` from `average` if `state` is from a run too short to have a burn-in."""
        if self.unadapted is None:
            return state
        fallback_state = {
            key.replace("average.", "unadapted.", 1): value
            for key, value in state.items()
            if key.startswith("average.")
        }
        return fallback_state | state

    def split_batch(self, batch: LoadedBatch) -> list[LoadedBatch]:
        """Separate the supervised pass from the methods' pass, unless a method reads the source."""
        if batch.target is None or any(method.reads_source for method in self.methods.values()):
            return [batch]
        return [batch._replace(target=None), batch._replace(with_source_losses=False)]

    def forward(self, batch: LoadedBatch, step: int) -> dict[str, Tensor]:
        """Return the detector's losses, and each method's weighted losses as `METHOD/LOSS`."""
        device, augmentation = self.student.device, self.config.input
        source = SourceBatch(
            self.student, batch.source.to(device), augmentation, batch.targets.to(device)
        )
        losses = {}
        if batch.with_source_losses:
            losses = self.student.losses(source.features, source.targets)
        self.is_adapting = batch.target is not None
        if batch.target is None:
            return losses

        target = Batch(self.student, batch.target.to(device), augmentation)
        for method_name, options in self.config.adapt.methods.items():
            method_losses = self.methods[method_name](source, target, self.average.model)
            for loss_name, loss in method_losses.items():
                losses[f"{method_name}/{loss_name}"] = options.weight * loss
        return losses

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Synchronize batch-norm statistics, update the EMAs, and notify the methods."""
        synchronize_statistics(self.student)
        self.average.update(self.student, step)
        if self.unadapted is not None and self.is_burn_in(step):
            self.unadapted.update(self.student, step)
        for method in self._get_active_methods().values():
            method.after_step()

    def get_statistics(self) -> dict[str, Tensor]:
        """Return the active methods' statistics as `METHOD/STATISTIC`."""
        return {
            f"{method_name}/{key}": value
            for method_name, method in self._get_active_methods().items()
            for key, value in method.get_statistics().items()
        }

    def _get_active_methods(self) -> dict[str, Method]:
        return self.methods if self.is_adapting else {}

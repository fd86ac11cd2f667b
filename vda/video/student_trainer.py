"""The training stage: train a student on pseudo-labels with the shared `Trainer`."""

import math
import multiprocessing
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vda.core.ema import ModelEMA
from vda.data.augmentation.photometric import PhotometricAugmentation
from vda.data.batches import ImageBatch, Targets
from vda.detection.detectors.base import Detector
from vda.engine.device import Runtime
from vda.engine.run_directory import RunDirectory
from vda.engine.solver import LoaderOptions, SolverOptions
from vda.engine.trainer import LOG_PERIOD, DivergenceError, Objective, Trainer
from vda.logs import create_progress_bar
from vda.video.compact import fit_contrast
from vda.video.compute_budget import (
    TRAINING_COST_RATIO,
    IncrementalTask,
    estimate_inference_cost,
    get_max_batch_pixels,
    run_to_completion,
)
from vda.video.contrast import ContrastNormalization
from vda.video.recipe import Recipe
from vda.video.student_batches import PseudoLabelBatchSampler, TrainingSet

UNLIMITED_STEPS = 10**9

# All values below are empirical.
PHOTOMETRIC_AUGMENTATION = PhotometricAugmentation(colour=0.5, grey=0.1, blur=0.1, erase=0.2)
FROZEN_STAGE_COUNT = 2
UNTRAINED_HEADS_LEARNING_RATE = 5e-4
NEW_CLASS_LR_MULTIPLIER = 30.0
MAX_WARMUP_FRACTION, MAX_WARMUP_STEPS = 0.1, 30
COOLDOWN_FRACTION = 0.5
CHECKPOINT_COUNT = 3
MAX_EMA_WINDOW_FRACTION, MAX_EMA_WINDOW_STEPS = 1 / 8, 60
MAX_CURRICULUM_STEPS = 300  # a shorter run includes all tracks by its middle
MIN_ENLARGED_STEPS = 200  # a GPU's batches grow only while this many steps remain


class PseudoLabelObjective(Objective):
    """The student's supervised losses on pseudo-labels. `average` is the EMA of its weights.

    Args:
        student: The model to train.
        ema_window: The length of the average, in steps.
        contrast: Photometric augmentation acts on images normalized by this, so that its strength
            is relative to the camera's contrast.
        new_classes: Classes whose output weights start at random, and so take larger steps.
    """

    def __init__(
        self,
        student: Detector,
        ema_window: float,
        contrast: ContrastNormalization,
        new_classes: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.student = student.train()
        self.average = ModelEMA(student, ema_window)
        self._gain = contrast.gain
        self._offsets = torch.tensor(contrast.offsets, device=student.device)[:, None, None] / 255
        self._new_classes = new_classes if student.has_trained_heads else ()
        self._previous_new_rows: list[tuple[Tensor, Tensor]] = []  # views, and their values

    def forward(self, batch: tuple[ImageBatch, Targets], step: int) -> dict[str, Tensor]:
        new_rows = self.student.get_class_rows(self._new_classes)
        self._previous_new_rows = [(rows, rows.clone()) for rows in new_rows]
        images, targets = batch[0].to(self.student.device), batch[1].to(self.student.device)
        normalized = (images.pixels * self._gain + self._offsets).clamp_(0, 1)
        augmented = PHOTOMETRIC_AUGMENTATION(images._replace(pixels=normalized)).pixels
        images = images._replace(pixels=(augmented - self._offsets) / self._gain)
        return self.student.losses(self.student.encode(images), targets)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        for rows, previous in self._previous_new_rows:
            rows.copy_(previous.lerp(rows, NEW_CLASS_LR_MULTIPLIER))
        self.average.update(self.student, step)


class StudentTrainer:
    """Trains a student, either to the end of a budget or a few steps at a time.

    Args:
        student: The model to train, in place. Its first `FROZEN_STAGE_COUNT` stages are frozen.
        training_set: The frames to train on.
        budget: The total training cost, which sets the step count. None means unlimited.
            A GPU spends it on fewer and larger steps, since the host limits its steps per second.
        max_epochs: Limits `budget` to this many forward passes over `training_set`.
        runtime: The device and precision.
        recipe: Its `paste` and `easy_first` apply.
        new_classes: The classes that the original model lacks.

    Attributes:
        inference_cost: The cost of the student's forward pass on a full frame.
        step_cost: The cost of one training step.
    """

    def __init__(
        self,
        student: Detector,
        training_set: TrainingSet,
        budget: float | None,
        max_epochs: float,
        runtime: Runtime,
        recipe: Recipe,
        new_classes: Sequence[str] = (),
    ) -> None:
        student.requires_grad_().freeze_stages(FROZEN_STAGE_COUNT)
        self.inference_cost = estimate_inference_cost(student, training_set.frames[0].image)
        sampler = PseudoLabelBatchSampler(training_set, student, recipe.paste)
        self.step_cost = TRAINING_COST_RATIO * self.inference_cost * sampler.frames_per_batch
        step_count, worker_count = UNLIMITED_STEPS, 0
        if budget is not None:
            budget = min(budget, max_epochs * training_set.epoch_length * self.inference_cost)
            max_multiplier = get_max_batch_pixels(runtime) // sampler.batch_pixels
            multiplier = int(budget / self.step_cost) // MIN_ENLARGED_STEPS
            sampler.batch_multiplier = max(1, min(multiplier, max_multiplier))
            self.step_cost *= sampler.batch_multiplier
            step_count = max(1, int(budget / self.step_cost))
            worker_count = _get_worker_count(runtime)
        if recipe.easy_first:
            sampler.curriculum_steps = min(step_count // 2, MAX_CURRICULUM_STEPS)

        learning_rate = UNTRAINED_HEADS_LEARNING_RATE
        if student.has_trained_heads:
            learning_rate = student.finetune_learning_rate
        # Enlarged steps take seconds in total, and a checkpoint about one.
        checkpoint_count = CHECKPOINT_COUNT if sampler.batch_multiplier == 1 else 1
        solver = SolverOptions(
            max_iter=step_count,
            base_lr=learning_rate * sampler.batch_multiplier**0.5,  # the scaling rule for Adam
            clip_norm=1.0,
            warmup=min(MAX_WARMUP_FRACTION, MAX_WARMUP_STEPS / step_count),
            cooldown=0 if budget is None else COOLDOWN_FRACTION,
            checkpoint_period=math.ceil(step_count / checkpoint_count),
        )
        ema_window = min(MAX_EMA_WINDOW_FRACTION * step_count, MAX_EMA_WINDOW_STEPS)
        contrast = fit_contrast(training_set.frames)
        self._objective = PseudoLabelObjective(student, ema_window, contrast, new_classes)
        self._trainer = Trainer(self._objective, sampler, solver, runtime, 0, worker_count)
        # Reading a loss waits for the device, which a CPU does anyway.
        self._check_period = 1 if runtime.device.type == "cpu" else LOG_PERIOD
        self._step_metrics: Iterator[dict[str, Tensor]] | None = None

    @property
    def ema_model(self) -> Detector:
        """The EMA of the student's weights, which is the candidate for validation."""
        return self._objective.average.model

    def fit(self, run_directory: RunDirectory | None) -> bool:
        """Spend the whole budget, with any checkpoints in `run_directory`. False is divergence."""
        if run_directory is None:
            with create_progress_bar("training", "step", self._trainer.solver.max_iter) as bar:
                budget = (self._trainer.solver.max_iter - 0.5) * self.step_cost
                return run_to_completion(self.train_incrementally(budget), bar.update)
        try:
            self._trainer.fit(run_directory)
        except DivergenceError:
            return False
        return True

    def train_incrementally(self, budget: float) -> IncrementalTask[bool]:
        """Run further steps until `budget` is spent. False means divergence."""
        self._step_metrics = self._step_metrics or self._trainer.iterate_steps()
        step_count, losses = math.ceil(budget / self.step_cost), []
        for step in range(1, step_count + 1):
            losses.append(next(self._step_metrics)["loss/total"])
            if step % self._check_period == 0 or step == step_count:
                if not torch.stack(losses).isfinite().all():
                    return False
                losses.clear()
            yield self.step_cost
        return True


def _get_worker_count(runtime: Runtime) -> int:
    """Return the number of processes that sample batches. Only forked ones share the frames."""
    default_method = multiprocessing.get_all_start_methods()[0]
    can_fork = (multiprocessing.get_start_method(allow_none=True) or default_method) == "fork"
    is_daemon = multiprocessing.current_process().daemon  # which must not have children
    return LoaderOptions().get_worker_count(runtime) if can_fork and not is_daemon else 0

"""The trainer, mostly on a linear regression."""

import gc
import tracemalloc
from functools import partial

import pytest
import torch
from torch import nn

from tests.helpers.support import ALL_METHODS, toy_config
from vda.detection.train import build_trainer
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine import distributed
from vda.engine.checkpoint import load_checkpoint
from vda.engine.device import Runtime
from vda.engine.run_directory import RunDirectory
from vda.engine.solver import SolverOptions
from vda.engine.trainer import Objective, Trainer
from vda.errors import UserError

# Two inputs and one regression target in each row.
SAMPLES = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
CPU_RUNTIME = Runtime.choose("cpu", "float32")


class RegressionObjective(Objective):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, samples, step):
        return {"squares": (samples[:, :2] @ self.weight - samples[:, 2]).square().mean()}


def create_solver(**settings):
    defaults = {"max_iter": 8, "optimizer": "sgd", "base_lr": 0.05, "warmup": 0.25, "cooldown": 0.5}
    return SolverOptions(**defaults | settings)


def fit_regression(output_directory, solver):
    chunks = SAMPLES.split(8 // (solver.accumulate * distributed.get_world_size()))

    def load_batch(pass_index):
        index = pass_index * distributed.get_world_size() + distributed.get_rank()
        return chunks[index % len(chunks)]

    trainer = Trainer(RegressionObjective(), load_batch, solver, CPU_RUNTIME, seed=0)
    trainer.fit(RunDirectory(output_directory))
    return trainer


@pytest.mark.parametrize(("accumulate", "world_size"), [(1, 1), (4, 1), (2, 2)])
def test_accumulation_and_ddp_match_reference_sgd(tmp_path, accumulate, world_size):
    # The reference: SGD with momentum, clipping and weight decay, on whole batches of 8.
    weight, velocity = torch.zeros(2), torch.zeros(2)
    for samples, lr_factor in zip(
        SAMPLES.split(8), [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25], strict=True
    ):
        gradient = 2 * samples[:, :2].T @ (samples[:, :2] @ weight - samples[:, 2]) / 8
        velocity = 0.9 * velocity + gradient * min(1, 0.5 / gradient.norm()) + 1e-4 * weight
        weight = weight - 0.05 * lr_factor * velocity

    main_function = partial(
        fit_regression, tmp_path, create_solver(accumulate=accumulate, clip_norm=0.5)
    )
    distributed.launch(main_function, "cpu", distributed.Cluster(num_gpus=world_size))
    torch.testing.assert_close(
        load_checkpoint(tmp_path / "checkpoint.pt")["objective"]["weight"], weight
    )


def test_sgd_updates_parameter_unused_during_burn_in():
    class LateParameterObjective(RegressionObjective):
        def __init__(self):
            super().__init__()
            self.late_weight = nn.Parameter(torch.zeros(1))

        def forward(self, samples, step):
            return super().forward(samples, step) | (
                {"late": self.late_weight.sum()} if step else {}
            )

    trainer = Trainer(
        LateParameterObjective(), lambda _: SAMPLES, create_solver(), CPU_RUNTIME, seed=0
    )
    list(trainer.iterate_steps(2))
    assert trainer.objective.late_weight.item() == pytest.approx(-0.05)


def test_sgd_momentum_is_initialized_after_first_step_overflow(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", partial(torch.full_like, fill_value=torch.nan))
    float16_runtime = Runtime.choose("cpu", "float16")
    trainer = Trainer(
        RegressionObjective(), lambda _: 4 * SAMPLES, create_solver(), float16_runtime, seed=0
    )
    steps, weight = trainer.iterate_steps(), trainer.objective.weight
    next(steps)
    assert not weight.any()
    list(steps)
    assert weight.all() and weight.isfinite().all()


def test_finite_loss_explosion_stops_training(tmp_path):
    with pytest.raises(UserError, match="diverged by step 8: the loss grew from"):
        fit_regression(tmp_path, create_solver(base_lr=30, clip_norm=None))
    assert not (tmp_path / "checkpoint.pt").exists()


def count_live_tensors():
    gc.collect()
    return sum(type(instance) is torch.Tensor for instance in gc.get_objects())


def test_trainer_memory_does_not_grow_with_steps(tmp_path):
    tensor_counts, traced_bytes = {}, {}

    class MemoryProbeObjective(RegressionObjective):
        def after_step(self, step):
            if step in (500, 3000):
                tensor_counts[step] = count_live_tensors()
                traced_bytes[step] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        Trainer(
            MemoryProbeObjective(), lambda _: SAMPLES, create_solver(max_iter=3001), CPU_RUNTIME, 0
        ).fit(RunDirectory(tmp_path))
    finally:
        tracemalloc.stop()
    assert tensor_counts[3000] <= tensor_counts[500]
    assert traced_bytes[3000] - traced_bytes[500] < 300_000


def test_detection_steps_leak_no_tensors(toy_data, tmp_path):
    config = toy_config(
        toy_data, tmp_path, ALL_METHODS | {"SOLVER.MAX_ITER": 25, "ADAPT.BURN_IN": 0}
    )
    trainer = build_trainer(config, open_sources(config.datasets), open_targets(config, tmp_path))
    counts = [
        count_live_tensors() for _ in trainer.iterate_steps() if trainer.global_step in (3, 25)
    ]
    assert counts[0] == counts[1]

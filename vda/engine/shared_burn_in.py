"""Burn-in checkpoints that the runs of a study have in common."""

import shutil
from pathlib import Path
from typing import Any

from vda.engine import distributed
from vda.engine.run_directory import RunDirectory
from vda.engine.trainer import Trainer
from vda.files import write_atomically

# Config fields that do not affect the weights during burn-in, in pydantic's `exclude` format.
BURN_IN_INDEPENDENT_FIELDS: Any = {
    "adapt": True,
    "output_dir": True,
    "dataloader": True,
    "datasets": {"unlabeled", "test", "test_metrics"},
}


def run_shared_burn_in(
    trainer: Trainer, run_directory: RunDirectory, shared_directory: Path, key: str, config: Any
) -> None:
    """Load the latest usable burn-in checkpoint, finish burn-in, and save it for other runs.

    Args:
        trainer: The run's trainer.
        run_directory: The run's output directory.
        shared_directory: The directory of the checkpoints.
        key: A digest of the settings and inputs that determine the weights during burn-in.
        config: The run's config, which has `burn_in_steps` and ADAPT.BURN_IN.
    """
    saved_steps = [
        int(path.stem.partition("-")[2]) for path in shared_directory.glob(f"{key}-*.pt")
    ]
    latest_step = max((step for step in saved_steps if step <= config.burn_in_steps), default=0)
    trainer.load_burn_in_checkpoint(shared_directory / f"{key}-{latest_step}.pt")

    # A source-only run is all burn-in, but also saves the step at which methods would start.
    adaptation_step = int(config.adapt.burn_in * config.solver.max_iter)
    for step in sorted({adaptation_step, config.burn_in_steps}):
        if step <= trainer.global_step:
            continue
        trainer.fit(run_directory, step)
        if distributed.get_rank() == 0:
            with write_atomically(shared_directory / f"{key}-{step}.pt") as temporary_path:
                shutil.copyfile(run_directory.checkpoint, temporary_path)

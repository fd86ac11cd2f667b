"""Logging training metrics to the progress bar, TensorBoard and the report's history."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from vda.engine import distributed
from vda.logs import create_progress_bar
from vda.outputs import find_locked_directory

MetricHistory = list[dict[str, float]]  # each entry has `step` and the means since the previous one

MAX_HISTORY_LENGTH = 1000  # bounds the size of the checkpoint and of the report's plots


class MetricLogger:
    """A context manager that collects metrics on the device, and reads them only in `pop_means`.

    Args:
        log_directory: The TensorBoard directory, which only rank 0 writes.
        history: The list that `write_means` appends to.
        first_step: The number of steps already completed. Later TensorBoard events are purged.
        last_step: The total number of steps, for the progress bar.
    """

    def __init__(
        self, log_directory: Path, history: MetricHistory, first_step: int, last_step: int
    ) -> None:
        self.history = history
        self.pending_values: dict[str, list[Tensor]] = {}
        self.progress_bar = create_progress_bar("training", "step", last_step, first_step)
        self.writer = None
        if distributed.get_rank() == 0:
            existing_files = set(log_directory.glob("*"))
            self.writer = SummaryWriter(str(log_directory), purge_step=first_step + 1)
            # TensorBoard chooses the file name, so the file is recorded after it is created.
            if output_directory := find_locked_directory(log_directory):
                output_directory.record(*set(log_directory.glob("*")) - existing_files)

    def __enter__(self) -> "MetricLogger":
        return self

    def __exit__(self, *_: object) -> None:
        self.progress_bar.close()
        if self.writer:
            self.writer.close()

    def add_step(self, metrics: dict[str, Tensor]) -> None:
        """Collect one step's scalar `metrics`, and advance the progress bar."""
        for name, value in metrics.items():
            self.pending_values.setdefault(name, []).append(value)
        self.progress_bar.update()

    def pop_means(self) -> dict[str, float]:
        """Return each metric's mean over all processes and over the steps since the last call."""
        means = torch.stack([torch.stack(values).mean() for values in self.pending_values.values()])
        distributed.average_across_processes([means])
        means_by_name = dict(zip(self.pending_values, means.tolist(), strict=True))
        self.pending_values = {}
        return means_by_name

    def write_means(self, step: int, means: dict[str, float], learning_rate: float) -> None:
        """Log `means`, which include `loss/total`, and `learning_rate` at `step`."""
        self.progress_bar.set_postfix(loss=f"{means['loss/total']:.3f}", refresh=False)
        if self.writer:
            for name, value in {**means, "learning_rate": learning_rate}.items():
                self.writer.add_scalar(name, value, step)
        self.history.append({"step": step, **means})
        if len(self.history) > MAX_HISTORY_LENGTH:
            del self.history[-2:0:-2]  # every second entry, but never the first or the last

"""What a task provides to a study, and the runs that a study plans."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from vda.engine.run_directory import RunDirectory
from vda.study.config import Row
from vda.study.directory import StudyDirectory

RESTART_ADVICE = (
    "Delete that directory, choose another OUTPUT_DIR, or pass --overwrite to restart the whole "
    "study."
)


class PlannedRun(NamedTuple):
    """The training run of one row with one seed."""

    row: Row
    config: Any  # the task's training config
    directory: RunDirectory
    selection_file: Path | None = None  # labelled target images that the baseline selects

    @property
    def name(self) -> str:
        return f"{self.row.name}, seed {self.config.seed}"

    def has_started(self) -> bool:
        """Return whether the run has a checkpoint or has finished."""
        return self.directory.is_resumable() or self.is_finished()

    def is_finished(self) -> bool:
        """Return whether the run has written its metrics.json."""
        return self.directory.metrics.exists()


class StudyTask(ABC):
    """The parts of a study that depend on its task. `open_datasets` precedes the later methods.

    Attributes:
        config: The task's subclass of `BaseStudyConfig`.
        train: The task's training function, as a `staticmethod`.
    """

    config: Any
    train: ClassVar[Callable[..., object]]

    @abstractmethod
    def list_input_paths(self) -> list[Path]:
        """Return the local datasets and models of all rows."""

    @abstractmethod
    def open_datasets(
        self, directory: StudyDirectory, overwrite: bool, frame_directory: Path
    ) -> list[str]:
        """Open and validate the datasets, and make the settings of all rows explicit in `config`.

        Args:
            directory: The study's directory.
            overwrite: Whether the earlier study in it is to be deleted.
            frame_directory: A temporary directory for the frames of videos.

        Returns:
            The `data_problems` of metrics.json.
        """

    @abstractmethod
    def plan_run(self, row: Row, seed: int, directory: StudyDirectory) -> PlannedRun:
        """Return the run of `row` with `seed` in the study's `directory`."""

    @abstractmethod
    def check_runnable(self, run: PlannedRun) -> None:
        """Raise the UserError that training would for the model or the methods of `run`."""

    @abstractmethod
    def compute_fingerprints(self, run: PlannedRun) -> dict[str, str]:
        """Return the digests of the inputs that the started `run` would have now."""

    def prepare_run(self, run: PlannedRun, runs: Sequence[PlannedRun]) -> None:  # noqa: B027
        """Write any input of `run`, one of `runs`, that depends on its finished baseline."""

    @abstractmethod
    def evaluate_run(self, run: PlannedRun, history: list[dict[str, float]]) -> None:
        """Replace the results of the finished and locked `run`, whose losses were `history`."""

    @abstractmethod
    def write_results(self, directory: StudyDirectory, data_problems: Sequence[str]) -> None:
        """Compare the finished runs, and write the results to the locked `directory`."""

"""The layout of a study's output directory."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vda.engine.run_directory import RunDirectory
from vda.errors import UserError
from vda.files import compute_digest
from vda.outputs import Manifest, OutputDirectory
from vda.study.config import Row

MAX_SLUG_LENGTH = 40  # characters of a row's name in its directory's name
SLUG_DIGEST_LENGTH = 6


class StudyDirectory(RunDirectory):
    """The directory `path` of a study, with one run per row and seed in runs/ROW/seedN.

    No file in `inputs` is ever replaced or deleted.
    """

    def __init__(self, path: str | Path, inputs: Sequence[Path] = ()) -> None:
        super().__init__(path, inputs)
        self.inputs = inputs
        self.table = self.path / "table.md"
        self.csv_table = self.path / "table.csv"
        self.latex_table = self.path / "table.tex"
        self.runs = self.path / "runs"
        self.shared = self.runs / "shared"  # burn-in checkpoints and caches, until the study ends
        self.result_files += [self.table, self.csv_table, self.latex_table]

    def get_run_directory(self, row: Row, seed: int) -> RunDirectory:
        """Return the directory of the run of `row` with `seed`."""
        slug = re.sub(r"[^a-z0-9]+", "_", row.name.lower())[:MAX_SLUG_LENGTH]
        # A row's name is arbitrary text, so a digest distinguishes names with the same slug.
        if slug != row.name.replace(" ", "_") or "_" in row.name:
            slug += f"-{compute_digest(row.name)[:SLUG_DIGEST_LENGTH]}"
        return RunDirectory(self.runs / slug / f"seed{seed}", self.inputs)

    def get_selection_file(self, row: Row, seed: int) -> Path | None:
        """Return the COCO file of the labelled target images of `row` and `seed`, if it has any."""
        if not row.labelled_images:
            return None
        return self.runs / f"labelled-{row.labelled_images}-seed{seed}.json"

    def get_private_cache(self, run: RunDirectory) -> Path:
        """Return what replaces `shared` for a `run` on a cluster, since a run locks that."""
        return self.runs / f"{self.shared.name}.{run.path.parent.name}.{run.path.name}"

    def list_caches(self) -> list[Path]:
        """Return `shared`, and the existing results of `get_private_cache`."""
        return [self.shared, *sorted(self.runs.glob(f"{self.shared.name}.*"))]

    def list_runs(self) -> list[RunDirectory]:
        """Return every run in the directory, including those of rows no longer in the config."""
        runs = [RunDirectory(path, self.inputs) for path in sorted(self.runs.glob("*/seed*"))]
        for run in runs:
            run.result_files.append(run.detections)
        return [run for run in runs if run.has_run_config()]

    def infer_manifest(self) -> Manifest:
        selections = self.runs.glob("labelled-*-seed*.json") if self.has_run_config() else ()
        return super().infer_manifest() | {f"runs/{file.name}": None for file in selections}

    def check_usable(self, initial_weights: str, overwrite: bool) -> None:
        """Raise UserError if the study would replace an input, a user's file or a training run.

        Args:
            initial_weights: The study's MODEL.WEIGHTS.
            overwrite: Whether the earlier study in this directory is to be deleted.
        """
        weights_path = Path(initial_weights).expanduser().resolve()
        if initial_weights and self.runs.resolve() in weights_path.parents:
            raise UserError(f"{initial_weights} lies inside the study. Change OUTPUT_DIR.")
        self._check_no_foreign_files()
        for path in self.model, self.checkpoint:
            if path.exists():
                raise UserError(f"{path} is not from a study. Choose another OUTPUT_DIR.")
        self.check_writable(*self.result_files)
        if overwrite:
            for directory in self, *self.list_runs():
                directory.check_removable(directory.path)

    def delete_shared_files(self) -> None:
        """Delete the burn-in checkpoints and caches that the runs have in common."""
        for cache in self.list_caches():
            OutputDirectory(cache).delete()

    def delete_study(self) -> None:
        """Delete everything that an earlier study wrote here. The directory must be locked."""
        for run in self.list_runs():
            run.delete()
            with suppress(OSError):  # it still holds other seeds or the user's files
                run.path.parent.rmdir()
        self.delete_shared_files()
        self.remove(self.path)

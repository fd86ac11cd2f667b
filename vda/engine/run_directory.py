"""A run's output directory: its files, and the rules for starting, resuming and overwriting."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from vda.data.documents import read_json
from vda.engine.config import Schema, flatten_settings, format_config
from vda.errors import UserError, convert_to_user_error
from vda.files import write_json, write_text
from vda.options import SAVED_RUN_CONTEXT, Options
from vda.outputs import Manifest, OutputDirectory
from vda.redaction import redact_values

log = logging.getLogger(__name__)

# Prefixes of the config keys that do not affect a run's results.
RESULT_INDEPENDENT_KEYS = "DATALOADER.", "MODEL.DEVICE", "OUTPUT_DIR", "SOLVER.CHECKPOINT_PERIOD"
# A checkpoint stays valid when these change.
KEYS_CHANGEABLE_ON_RESUME = (
    *RESULT_INDEPENDENT_KEYS,
    "ADAPT.BOX_SVM.METHOD",  # these two act after the last checkpoint
    "ADAPT.SUBSPACE.LAYER",
    "DATASETS.TEST",
    "SOLVER.ACCUMULATE",
    "SOLVER.BASE_LR",
    "SOLVER.CLIP_NORM",
    "SOLVER.MAX_ITER",
    "SOLVER.PRECISION",
)

SCORING_INPUTS = "DATASETS.TEST", "--labels"  # inputs that do not affect the weights
MODEL_FILE_NAMES = "model.json", "model.safetensors", "classifier.json", "classifier.safetensors"

# Stored as the first line of run.yaml, by which a run directory is recognized.
RUN_CONFIG_HEADER = "# Written by vda: every setting of the run in this folder.\n"


# Every file that a run of format version 1 could write. Such runs have no manifest.
VERSION_1_OUTPUTS = (
    "run.yaml",
    "checkpoint.pt",
    "model/next.safetensors",
    *(f"model/{name}" for name in MODEL_FILE_NAMES),
    "tensorboard/events.out.tfevents.*",
    "pseudo_labels/step*[0-9].json",
    "pseudo_labels/cache/opinions-*.json",
    "pseudo_labels/cache/patches-*/*.safetensors",
)


class RunDirectory(OutputDirectory):
    """The output directory of one training or adaptation run.

    Its attributes, such as `checkpoint` and `model`, are the paths of the run's files, which need
    not exist. The arguments are those of `OutputDirectory`.
    """

    option_name = "OUTPUT_DIR"

    def __init__(self, path: str | Path, inputs: Iterable[str | Path] = ()) -> None:
        super().__init__(path, inputs)
        self.config = self.path / "run.yaml"
        self.fingerprints = self.path / ".vda-inputs.json"
        self.checkpoint = self.path / "checkpoint.pt"
        self.tensorboard = self.path / "tensorboard"
        self.labels = self.path / "pseudo_labels"
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.detections = self.path / "detections.json"
        self.confusions = self.path / "confusions.npy"
        self.evaluation = self.path / "evaluation"
        # Files that the run will write. A conflict with a user's file is reported before training.
        self.result_files = [self.metrics, self.report]
        self.state_files = [self.checkpoint]  # the files from which the run resumes

    def read_metrics(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        with convert_to_user_error(self.metrics, "cannot read", ValueError):
            return json.loads(self.metrics.read_bytes())

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Write `metrics` to metrics.json, which marks the run as finished."""
        write_json(self.metrics, redact_values(metrics))

    def is_resumable(self) -> bool:
        """Return whether the directory has a checkpoint."""
        return self.checkpoint.exists()

    def has_training_run(self) -> bool:
        """Return whether the directory has a run.yaml or a saved model."""
        return self.config.exists() or self.model.exists()

    def has_run_config(self) -> bool:
        """Return whether run.yaml is vda's. Users may edit it, so its header decides."""
        return self.config.is_file() and self.config.read_bytes().startswith(
            RUN_CONFIG_HEADER.strip().encode()
        )

    def infer_manifest(self) -> Manifest:
        """Return the existing files that a run of format version 1 could have written."""
        if not self.has_run_config():
            return {}
        names = [file.name for file in (*self.result_files, *self.state_files)]
        patterns = *VERSION_1_OUTPUTS, *names, *(f"evaluation/{name}" for name in names)
        files = [file for pattern in patterns for file in self.path.glob(pattern)]
        return dict.fromkeys(file.relative_to(self.path).as_posix() for file in files)

    @contextmanager
    def start_run(
        self, config: Options, resume: bool, overwrite: bool, fingerprints: Mapping[str, str] = {}
    ) -> Iterator[None]:
        """Lock the directory, remove an earlier run unless it is resumed, and write run.yaml.

        `check_available` is repeated under the lock, since another run may have finished meanwhile.

        Args:
            config: The settings of this run.
            resume: Continue from the checkpoint, if there is one.
            overwrite: Allow an earlier run to be replaced.
            fingerprints: A digest of each input, by config key or flag. A run resumes only if
                they equal those that it started with.
        """
        with self.lock():
            self.check_available(config, resume, overwrite)
            if resume and self.is_resumable():
                if changed_keys := self.find_changed_inputs(fingerprints):
                    raise UserError(
                        f"Cannot resume {self.path}: the content of {' and '.join(changed_keys)} "
                        f"has changed. Pass --overwrite to start again, or choose another "
                        f"{self.option_name}."
                    )
                self.record(*filter(self.is_recorded, self.state_files))
            else:
                self.remove(*self._list_earlier_run_files())
            self.write_config(config, fingerprints)
            yield

    @contextmanager
    def start_evaluation(self, overwrite: bool) -> Iterator["RunDirectory"]:
        """Lock the directory, remove an earlier evaluation, and yield the directory of its results.

        That is evaluation/ if this directory holds a run. Otherwise it is this directory, and
        earlier results are replaced only with `overwrite`.
        """
        with self.lock():
            has_run = self.has_training_run()
            destination = RunDirectory(self.evaluation) if has_run else self
            files = [destination.metrics, destination.report]
            files += [destination.detections, destination.confusions]
            self.check_replaceable(files, overwrite or has_run)
            self.remove(*files)
            yield destination

    def check_available(self, config: Options, resume: bool, overwrite: bool) -> None:
        """Raise a UserError if `config`, `resume` and `overwrite` conflict with the contents."""
        if resume and overwrite:
            raise UserError("Choose --resume or --overwrite, not both.")
        self._check_no_foreign_files()
        model_files = [self.model / name for name in MODEL_FILE_NAMES]
        self.check_writable(*self.result_files, *model_files)
        if resume and self.is_resumable():
            self.check_writable(*filterfalse(self.is_recorded, self.state_files))
            self.check_removable(self.evaluation, self.detections, self.confusions)
            if changes := self.describe_config_changes(config, KEYS_CHANGEABLE_ON_RESUME):
                raise UserError(f"Cannot resume {self.path} with other settings: {changes}")
            return
        self.check_writable(*self.state_files)
        earlier_files = self._list_earlier_run_files()
        self.check_removable(*earlier_files)
        # Files that a run writes before its first checkpoint are replaced without --overwrite.
        disposable_files = self.list_outputs(self.fingerprints, self.tensorboard, self.labels)
        if set(earlier_files) - set(disposable_files) and not overwrite:
            resume_hint = "--resume to continue it, " if self.is_resumable() else ""
            raise UserError(
                f"{self.path} already holds a run. Pass {resume_hint}--overwrite to replace it, or "
                f"choose another {self.option_name}."
            )

    def _list_earlier_run_files(self) -> list[Path]:
        return [file for file in self.list_outputs(self.path) if file != self.config]

    def write_config(self, config: Options, fingerprints: Mapping[str, str] = {}) -> None:
        """Write `config` to run.yaml and save `fingerprints`. The directory must be locked."""
        self.record(self.config, self.fingerprints)
        write_text(self.config, RUN_CONFIG_HEADER + format_config(config))
        write_json(self.fingerprints, dict(fingerprints))

    def read_config(self, schema: type[Schema]) -> Schema:
        """Return the settings in run.yaml, as an instance of `schema`."""
        with convert_to_user_error(
            self.config, "cannot read the run's settings", YAMLError, ValueError
        ):
            settings = YAML(typ="safe", pure=True).load(self.config)
            return schema.model_validate(settings, context=SAVED_RUN_CONTEXT)

    def read_fingerprints(self) -> dict[str, str]:
        """Return the saved fingerprints. A run of format version 1 has none."""
        if not self.fingerprints.exists():
            return {}
        return read_json(self.fingerprints, dict[str, str], "the fingerprints of a run's inputs")

    def find_changed_inputs(self, fingerprints: Mapping[str, str]) -> list[str]:
        """Return the keys of `fingerprints` whose saved digest differs, except SCORING_INPUTS."""
        if fingerprints and not self.fingerprints.exists():
            log.warning("%s has no fingerprints, so its inputs are assumed unchanged", self.path)
        saved_fingerprints = self.read_fingerprints()
        return [
            key
            for key, value in fingerprints.items()
            if saved_fingerprints.get(key, value) != value and key not in SCORING_INPUTS
        ]

    def check_starting_model(self, model_name: str) -> None:
        """Raise a UserError if this run would overwrite its initial model, `model_name`."""
        path = Path(model_name).expanduser().resolve()
        if model_name and (
            path == self.path.resolve() or path.is_relative_to(self.model.resolve())
        ):
            raise UserError(
                f"This run would replace its own starting model, {path}. Change {self.option_name}."
            )

    def _check_no_foreign_files(self) -> None:
        """Raise a UserError if a path has the name of a run's file but vda did not write it."""
        for path in self.config, self.checkpoint, self.model, self.tensorboard:
            if path.exists() and not self.has_run_config():
                raise UserError(f"{path} is not from a vda run. Choose another {self.option_name}.")

    def describe_config_changes(self, config: Options, ignored_prefixes: tuple[str, ...]) -> str:
        """Describe how `config` differs from run.yaml, except in keys with `ignored_prefixes`.

        Returns:
            One clause for each changed key, or an empty string if there are none.
        """
        previous = flatten_settings(self.read_config(type(config)).model_dump(mode="json"))
        current = flatten_settings(config.model_dump(mode="json"))
        return "; ".join(
            f"{key} was {previous.get(key)} and is now {current.get(key)}"
            for key in sorted(previous.keys() | current.keys())
            if previous.get(key) != current.get(key) and not key.startswith(ignored_prefixes)
        )

"""The models that have passed validation, stored in `models/` whichever one is serving."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from vda.data.classes import find_missing_classes
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.detection.detectors.saved import METADATA_FILE_NAME
from vda.detection.predictor import Predictor
from vda.engine.run_directory import RunDirectory
from vda.errors import UserError, convert_to_user_error
from vda.files import write_json
from vda.video.camera_models import has_same_weights
from vda.video.config import CameraOptions
from vda.video.drift import Appearance

log = logging.getLogger(__name__)

# A corrected model has an `InputAdaptation`, and has not been trained.
ModelKind = Literal["corrected", "adapted", "compact", "distilled"]
DISTILLED_KINDS = "compact", "distilled"
# A regressed model serves again only if it passes validation. A user withdraws a model for good.
ModelStatus = Literal["valid", "regressed", "withdrawn"]


def get_student_kind(options: CameraOptions) -> ModelKind:
    """Return the kind of the student that `options` ask for."""
    return "compact" if options.compact else "distilled" if options.student else "adapted"


@dataclass(frozen=True)
class ValidatedModel:
    """An entry of `models/validated.json`.

    Attributes:
        frame: The number of the last frame before validation.
        kind: How the model was made.
        appearance: That of the validation frames, if known.
        agreement: The AP50 against the pseudo-labels of the validation frames, if known.
        is_by_consistency: Whether it passed on flip consistency, which widens its rollback limits.
        status: Whether it has been rolled back since.
    """

    frame: int
    kind: ModelKind
    appearance: Appearance | None = None
    agreement: float | None = None
    is_by_consistency: bool = field(default=False, compare=False)
    status: ModelStatus = field(default="valid", compare=False)

    @property
    def name(self) -> str:
        return f"frame-{self.frame:06}"

    def supersedes(self, earlier: "ValidatedModel") -> bool:
        """Return whether this replaces `earlier`; a corrected model replaces no trained one."""
        same_appearance = self.appearance is not None and self.appearance == earlier.appearance
        return same_appearance and (self.kind != "corrected" or earlier.kind == "corrected")


_INDEX = TypeAdapter(list[ValidatedModel])


class ValidatedModels:
    """The latest validated model for each appearance of a camera.

    A model inherits the recorded appearance of the one that it supersedes. Recorded appearances
    therefore stay one unit of drift apart, which bounds their number, and a slow dusk cannot
    replace the day's model step by step. Any thread may call it.

    Args:
        run_directory: The directory that contains `models/`.
        original: The original model.
        options: With `resume`, the existing entries are read. Models load on its `device`.
    """

    def __init__(
        self, run_directory: RunDirectory, original: Predictor, options: CameraOptions
    ) -> None:
        self._run_directory, self._original, self._options = run_directory, original, options
        self._directory = run_directory.path / "models"
        self._index_file = self._directory / "validated.json"
        self._lock = threading.RLock()
        self._unsaved: dict[ValidatedModel, Detector] = {}
        self.entries = self._read_index() if options.resume else []  # oldest first

    def _read_index(self) -> list[ValidatedModel]:
        if not (self._run_directory.is_recorded(self._index_file) and self._index_file.exists()):
            return []
        with convert_to_user_error(self._index_file, "cannot resume from it", ValueError):
            entries = _INDEX.validate_json(self._index_file.read_bytes())
        return [entry for entry in entries if (self.get_path(entry) / METADATA_FILE_NAME).exists()]

    def get_path(self, entry: ValidatedModel) -> Path:
        """Return the model directory of `entry`."""
        return self._directory / entry.name

    def add(self, entry: ValidatedModel, detector: Detector) -> ValidatedModel:
        """Save `detector`, remove the models that it supersedes, and return its recorded entry."""
        if entry.appearance:
            nearest = next(iter(self.list_nearest(entry.appearance)), entry).appearance
            if nearest and nearest.compute_distance(entry.appearance) < 1:
                entry = replace(entry, appearance=nearest)
        with self._lock:
            self._unsaved[entry] = detector
            self.flush()
        return entry

    def update_entry(self, entry: ValidatedModel) -> None:
        """Record the `status` and `is_by_consistency` of `entry`, if its model is still saved."""
        with self._lock:
            self.entries = [entry if other == entry else other for other in self.entries]
            self._write_index(self.entries)

    def copy_from(self, other: "ValidatedModels") -> None:
        """Add the models of `other` that are missing here, and take the status of the rest."""
        with other._lock:
            for entry in other.entries:
                if entry in self.entries:
                    self.update_entry(entry)
                elif (detector := other.load(entry)) is not None:
                    self.add(entry, detector)

    def _write_index(self, entries: list[ValidatedModel]) -> None:
        write_json(self._index_file, _INDEX.dump_python(entries, mode="json"))

    def flush(self) -> None:
        """Complete an `add` that was interrupted."""
        with self._lock:
            self._save_added_models()
            self._remove_superseded_models()

    def _save_added_models(self) -> None:
        for entry, detector in list(self._unsaved.items()):
            # The index lists a model before it is written, so that a kill leaves none unlisted.
            entries = [*(other for other in self.entries if other.name != entry.name), entry]
            self._write_index(entries)
            detector.save(self.get_path(entry), replace=True)
            self.entries = entries
            del self._unsaved[entry]

    def _remove_superseded_models(self) -> None:
        superseded = [
            entry
            for index, entry in enumerate(self.entries, 1)
            if any(later.supersedes(entry) for later in self.entries[index:])
        ]
        if superseded:
            self._run_directory.remove(*map(self.get_path, superseded))
            self.entries = [entry for entry in self.entries if entry not in superseded]
            self._write_index(self.entries)

    def retain_output_model(self, frame: int) -> None:
        """Add a stopped run's `model/`, which has passed validation unless it is the original.

        `frame` is for its entry, which replaces any of the same `frame`.
        """
        if not self._run_directory.list_outputs(self._run_directory.model):
            return
        original, options = self._original, self._options
        saved = load_detector(self._run_directory.model, options.device, options.precision)
        if (
            isinstance(original, Detector)
            and saved.preprocessing == original.preprocessing
            and has_same_weights(saved, original)
        ):
            return
        kind: ModelKind = get_student_kind(self._options)
        self.add(ValidatedModel(frame, kind), saved)

    def list_nearest(self, appearance: Appearance) -> list[ValidatedModel]:
        """Return the entries by rising distance from `appearance`; unknown ones come last."""

        def get_distance(entry: ValidatedModel) -> float:
            return entry.appearance.compute_distance(appearance) if entry.appearance else math.inf

        return sorted(self.entries, key=get_distance)

    def load(self, entry: ValidatedModel) -> Detector | None:
        """Return `load_validated_model` for `entry`, with the run's classes."""
        return load_validated_model(self.get_path(entry), self._original.classes, self._options)

    def summarize(self, serving: ValidatedModel | None) -> list[dict[str, Any]]:
        """Return the `models` of metrics.json. `serving` is the entry that `model/` holds."""
        return [
            {
                "name": entry.name,
                "path": str(self.get_path(entry)),
                "kind": entry.kind,
                "frame": entry.frame,
                "agreement": entry.agreement,
                "status": entry.status,
                "serving": entry == serving,
            }
            for entry in self.entries
        ]

    def describe(self) -> str:
        """Return a sentence for the verdict that names the models, or "" if there are none."""
        names = ", ".join(f"{self._directory.name}/{entry.name}" for entry in self.entries)
        return f" Validated models: {names}." if names else ""


def load_validated_model(
    path: Path, classes: Sequence[str], options: CameraOptions
) -> Detector | None:
    """Load the model at `path` with `classes` active. Return None if it lacks one or is corrupt."""
    try:
        detector = load_detector(path, options.device, options.precision)
    except UserError as error:
        log.warning("%s. The run continues without this model.", error)
        return None
    if find_missing_classes(classes, detector.classes):
        return None
    detector.set_active_classes(classes)
    return detector

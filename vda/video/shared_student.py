"""`adapt --shared-model`: one student that trains on the pseudo-labels of several cameras."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from vda.core.subsampling import get_uniform_indices
from vda.data.classes import deduplicate_classes, find_class_indices
from vda.detection.detectors.base import Detector
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.engine.device import Runtime
from vda.engine.run_directory import RunDirectory
from vda.errors import convert_to_user_error
from vda.files import compute_digest, write_atomically
from vda.fingerprints import compute_content_digest
from vda.video.camera_models import ModelCache
from vda.video.compute_budget import estimate_inference_cost, run_to_completion
from vda.video.config import CameraOptions
from vda.video.offline_teacher import MIN_TRACK_COUNT, Budgets
from vda.video.pipeline import CameraPipeline
from vda.video.student_batches import TrainingSet
from vda.video.validation import count_tracks

log = logging.getLogger(__name__)

PSEUDO_LABELS_FILE_NAME = "pseudo_labels.safetensors"  # in a camera's directory, until it ends
MAX_SHARED_FRAMES = 600  # of all cameras, in memory; about as many as one camera has alone
ARRAY_FIELDS = "image", "boxes", "labels", "track_ranks", "foreground_mask"


class PseudoLabelSet(NamedTuple):
    """One camera's training `frames`, whose labels index `classes`, and its `adapted_classes`."""

    classes: Sequence[str]
    adapted_classes: Sequence[str]
    frames: list[PseudoLabeledFrame]

    @property
    def track_count(self) -> int:
        return count_tracks(self.frames, find_class_indices(self.adapted_classes, self.classes))

    def save(self, file: Path, frame_count: int) -> None:
        """Write `frame_count` evenly spaced frames to `file`."""
        frames = [
            self.frames[index] for index in get_uniform_indices(len(self.frames), frame_count)
        ]
        arrays = {
            f"{frame.number}.{field}": np.ascontiguousarray(array)
            for frame in frames
            for field in ARRAY_FIELDS
            if (array := getattr(frame, field)) is not None
        }
        header = json.dumps([self.classes, self.adapted_classes, [row.number for row in frames]])
        with write_atomically(file) as temporary_path:
            save_file(arrays, temporary_path, {"header": header})

    @classmethod
    def load(cls, file: Path, camera: str, frame_count: int) -> "PseudoLabelSet":
        """Read at most `frame_count` frames of `camera` from `file`."""
        with (
            convert_to_user_error(file, "cannot read", SafetensorError),
            safe_open(file, "numpy") as content,
        ):
            classes, adapted_classes, numbers = json.loads(content.metadata()["header"])
            keys, frames = set(content.keys()), []
            for index in get_uniform_indices(len(numbers), frame_count):
                names = {field: f"{numbers[index]}.{field}" for field in ARRAY_FIELDS}
                arrays = {
                    key: content.get_tensor(name) for key, name in names.items() if name in keys
                }
                frames.append(PseudoLabeledFrame(numbers[index], camera=camera, **arrays))
        return cls(classes, adapted_classes, frames)

    def relabel(self, classes: Sequence[str]) -> list[PseudoLabeledFrame]:
        """Return `frames` with labels that index `classes`. Other objects become background."""
        label_map, frames = np.array(find_class_indices(self.classes, classes)), []
        for frame in self.frames:
            labels = np.where(frame.labels < 0, frame.labels, label_map[frame.labels.clip(0)])
            frames.append(frame._replace(labels=labels).select((frame.labels < 0) | (labels >= 0)))
        return frames


class SharedStudent(NamedTuple):
    """The result of `train_shared_student`.

    Attributes:
        directory: Its run directory, which has `model/` unless there is a `failure`.
        failure: Why there is no student, or "".
        cameras: The names of the cameras that it has been trained on.
        track_count: The number of tracks in their frames.
        has_trained_heads: Whether it started from a trained detector.
    """

    directory: Path
    failure: str = ""
    cameras: Sequence[str] = ()
    track_count: int = 0
    has_trained_heads: bool = True


def get_frames_per_camera(camera_count: int) -> int:
    """Return the number of training frames that each of `camera_count` cameras contributes."""
    return max(1, MAX_SHARED_FRAMES // camera_count)


def train_shared_student(
    options: CameraOptions, camera_directories: Mapping[str, Path], path: Path
) -> SharedStudent:
    """Train one student in `path`, or resume it, or return it if it has been trained.

    Args:
        options: The settings that all cameras have in common.
        camera_directories: By name, the cameras' run directories. Those count in which
            `save_pseudo_labels` has run.
        path: The student's run directory.
    """
    directory = RunDirectory(path)
    if directory.metrics.exists():
        return SharedStudent(path, **directory.read_metrics())
    files = {name: run / PSEUDO_LABELS_FILE_NAME for name, run in camera_directories.items()}
    files = {name: file for name, file in files.items() if file.exists()}
    frame_count = get_frames_per_camera(len(camera_directories))
    label_sets = {
        name: PseudoLabelSet.load(file, name, frame_count) for name, file in files.items()
    }
    # A teacher that finds nothing may be blind, and its frames would teach objects as background.
    label_sets = {
        name: row for name, row in label_sets.items() if row.track_count >= MIN_TRACK_COUNT
    }
    if not label_sets:
        return SharedStudent(
            path, f"no camera has the {MIN_TRACK_COUNT} objects that training needs"
        )

    runtime = Runtime.choose(options.device, options.precision)
    budgets = Budgets.choose(options, runtime)
    pipeline = _create_pipeline(options, runtime, [*label_sets.values()])
    frames = [frame for row in label_sets.values() for frame in row.relabel(pipeline.classes)]
    training_set = TrainingSet(pipeline.classes, frames)
    # A checkpoint is valid only for the same frames and the same number of steps.
    digest = compute_digest(budgets, frame_count, compute_content_digest(files.values()))
    resume = directory.is_resumable() and directory.read_fingerprints() == {"frames": digest}
    with directory.start_run(options, resume, not resume, {"frames": digest}):
        log.info("Training one student on %d frames of %d cameras", len(frames), len(label_sets))
        initial_model = None if options.is_distillation else _correct(pipeline, frames, budgets)
        student = pipeline.create_student(training_set, initial_model)
        # Cameras have much in common, so the budget grows more slowly than their number.
        budget = budgets.training * len(label_sets) ** 0.5
        trainer = pipeline.create_trainer(student, training_set, budget, budgets.max_epochs)
        if not trainer.fit(directory):
            return SharedStudent(path, "training diverged")
        trainer.ema_model.save(directory.model, replace=True)
        metrics = {
            "cameras": [*label_sets],
            "track_count": sum(row.track_count for row in label_sets.values()),
            "has_trained_heads": student.has_trained_heads,
        }
        directory.write_metrics(metrics)
        directory.remove(directory.checkpoint)
    return SharedStudent(path, **directory.read_metrics())


def _create_pipeline(
    options: CameraOptions, runtime: Runtime, label_sets: Sequence[PseudoLabelSet]
) -> CameraPipeline:
    """Return a pipeline that adapts every class that one of `label_sets` adapts."""
    classes = deduplicate_classes(name for row in label_sets for name in row.adapted_classes)
    # No teacher runs here, and a class of theirs is as new as one of a user's labels.
    options = options.model_copy(update={"classes": classes, "teachers": ()})
    original, _, _, student = ModelCache().load_models(options, labelled_classes=classes)
    cost = estimate_inference_cost(original, label_sets[0].frames[0].image)
    return CameraPipeline(original, options, runtime, cost, student=student)


def _correct(
    pipeline: CameraPipeline, frames: Sequence[PseudoLabeledFrame], budgets: Budgets
) -> Detector:
    """Return the original with the one input adaptation that suits a sample of all `frames`."""
    count = budgets.count_probe_images(pipeline.inference_cost)
    indices = get_uniform_indices(len(frames), count)
    # The search may look at only the first third, so that must span the cameras too.
    images = [frames[index].image for offset in range(3) for index in indices[offset::3]]
    search = pipeline.search_input(images, budgets.get_search_budget(pipeline.inference_cost))
    return pipeline.create_corrected(next(iter(run_to_completion(search))), images)

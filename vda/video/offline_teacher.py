"""The teacher of `adapt`: budgets, the input search, rounds of self-training, and their cache."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from vda.data.images import ImageArray
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.flip_consistency import compute_flip_consistency
from vda.detection.pseudo_labels.types import PseudoLabeledFrame, select_frames
from vda.engine.device import Runtime
from vda.errors import UserError, convert_to_user_error
from vda.files import write_json
from vda.logs import create_progress_bar
from vda.video.active_classes import with_active_classes
from vda.video.checkpoint_migration import get_version_1_adaptation, load_student_weights
from vda.video.compute_budget import (
    estimate_inference_cost,
    get_budget_multiplier,
    run_to_completion,
)
from vda.video.config import CameraOptions
from vda.video.few_labels import LabelSplit
from vda.video.frame_sampling import SampledFrames
from vda.video.input_adaptation import IDENTITY, InputAdaptation
from vda.video.input_search import SEARCH_COST_PER_IMAGE
from vda.video.pipeline import CameraPipeline, find_detected_labels
from vda.video.report import format_view_scores
from vda.video.session import CameraSession
from vda.video.student_batches import TrainingSet
from vda.video.teacher import TeacherView, list_ensemble_adaptations
from vda.video.validated_models import get_student_kind
from vda.video.validation import Validator, count_boxes

log = logging.getLogger(__name__)


class Budgets(NamedTuple):
    """The compute budget of each stage in reference seconds, and the limit on training epochs."""

    search: float
    labelling: float
    training: float
    validation: float  # for one pass of the original over the held-out frames
    max_epochs: int  # with more, a cheap model would overfit the errors in the pseudo-labels

    @classmethod
    def choose(cls, options: CameraOptions, runtime: Runtime) -> "Budgets":
        """Return the budgets for the student and the effort in `options`, on `runtime`."""
        *seconds, max_epochs = COMPACT_BUDGETS if options.compact else FINETUNE_BUDGETS
        multiplier = get_budget_multiplier(runtime) * options.recipe.effort
        return cls._make([*(multiplier * value for value in seconds), max_epochs])

    def get_search_budget(self, inference_cost: float) -> float:
        """Return `search`, or else the least that a search with `inference_cost` needs."""
        return max(SEARCH_COST_PER_IMAGE * MIN_PROBE_IMAGES * inference_cost, self.search)

    def count_probe_images(self, inference_cost: float) -> int:
        """Return the number of images for a search with a model of `inference_cost`."""
        count = self.search / (SEARCH_COST_PER_IMAGE * inference_cost)
        return int(np.clip(count, MIN_PROBE_IMAGES, MAX_PROBE_IMAGES))


# All values are empirical.
FINETUNE_BUDGETS = Budgets(search=85, labelling=90, training=270, validation=11, max_epochs=12)
COMPACT_BUDGETS = Budgets(search=40, labelling=50, training=150, validation=11, max_epochs=40)
MIN_PROBE_IMAGES, MAX_PROBE_IMAGES = 3, 12
MIN_KEY_FRAMES = 16
MIN_TRACK_COUNT = 3  # with fewer, a student would only memorize them
MIN_LABELLED_FRAMES = 2  # one to train on, and one to hold out
EXPECTED_TEACHER_COST = 0.5  # relative to the original, since the search often downscales
FIRST_LABELLED_ROUND_FRACTION = 0.45  # of the training budget
# The validation split grows up to this fraction of the key frames, until it is this large.
MAX_HELD_OUT_FRACTION, MIN_HELD_OUT_FRAMES, MIN_HELD_OUT_BOXES = 0.35, 6, 25

_ADAPTATION = TypeAdapter(InputAdaptation)


class TeacherOutput(NamedTuple):
    """The result of the teacher stage.

    Attributes:
        adaptation: The selected adaptation without training.
        view_scores: The score of each adaptation that the search evaluated, by name.
        predictions: The teacher's detections on the key frames, by frame number.
        is_original: Whether the teacher is the unchanged original alone.
        trained_model: The student of the last earlier round, if that is the teacher.
    """

    adaptation: InputAdaptation
    view_scores: dict[str, float]
    predictions: dict[int, Prediction]
    is_original: bool
    trained_model: Detector | None


class OfflineTeacher:
    """Pseudo-labels a recording within fixed budgets, and trains students on the result.

    Attributes:
        pipeline: The run's pipeline.
        budgets: The budgets, scaled to the hardware and to `recipe.effort`.
        sampled: The frames in memory.
        student_kind: The kind of the students.
        label_validator: After `load_or_run`, the held-out part of `--train-labels`, if any.
    """

    def __init__(self, session: CameraSession) -> None:
        self._session, self._directory = session, session.run_directory
        self._options = options = session.options.model_copy(update={"classes": session.classes})
        self.pipeline = CameraPipeline(
            session.original,
            options,
            session.runtime,
            session.inference_cost,
            session.teachers,
            session.student,
            session.regions,
        )
        self.student_kind = get_student_kind(options)
        self.budgets = Budgets.choose(options, session.runtime)
        key_count = self._count_affordable_passes(EXPECTED_TEACHER_COST * session.inference_cost)
        self.sampled = SampledFrames.read(session.source, options.frames, key_count)
        self._labels: LabelSplit | None = None
        self.label_validator: Validator | None = None
        self._probe_images: list[ImageArray] = []

    def load_or_run(self) -> TeacherOutput:
        """Return the teacher's output, which is cached in progress.json for `--resume`."""
        directory, session = self._directory, self._session
        self._prepare_probe_images()
        # Other hardware has another budget, and so other key frames and another step count.
        cache_key = [[*self.budgets], [frame.number for frame in self.sampled.frames]]
        cache = {}
        if directory.progress.exists() and not session.source.live:
            with convert_to_user_error(directory.progress, "cannot resume from it", ValueError):
                cache = json.loads(directory.progress.read_bytes())
        if cache.get("basis") != cache_key:
            old_adaptation = (
                get_version_1_adaptation(cache) if directory.checkpoint.exists() else None
            )
            if cache and not old_adaptation:
                log.info("The frames or the compute budgets have changed, so the run restarts")
                directory.remove(directory.progress)  # its teacher is about to be replaced
            output = self._run_rounds()
            if old_adaptation:
                output = output._replace(
                    trained_model=self._restore_student(output, old_adaptation)
                )
            directory.remove(directory.teacher)
            if output.trained_model:
                output.trained_model.save(directory.teacher, replace=True)
            directory.remove(directory.checkpoint, directory.tensorboard)
            cache = {
                "adaptation": _ADAPTATION.dump_python(output.adaptation, mode="json"),
                "views": output.view_scores,
                "predictions": [[key, *row.to_lists()] for key, row in output.predictions.items()],
                "is_original": output.is_original,
                "is_trained": output.trained_model is not None,
                "classes": self.pipeline.adapted_classes,
                "basis": cache_key,
            }
            write_json(directory.progress, cache, indent=None)
        # A new run also reads the serialized values, so that it equals a resumed run exactly.
        self.pipeline.adapted_classes = tuple(cache["classes"])
        trained_model = None
        if cache["is_trained"]:
            options = self._options
            trained_model = load_detector(directory.teacher, options.device, options.precision)
        return TeacherOutput(
            _ADAPTATION.validate_python(cache["adaptation"]),
            cache["views"],
            {number: Prediction.from_lists(*columns) for number, *columns in cache["predictions"]},
            cache["is_original"],
            trained_model,
        )

    def create_corrected(self, adaptation: InputAdaptation) -> Detector:
        """Return the original with `adaptation`."""
        return self.pipeline.create_corrected(adaptation, self._probe_images)

    def generate_pseudo_labels(
        self, predictions: Mapping[int, Prediction]
    ) -> list[PseudoLabeledFrame]:
        """Pseudo-label the sampled frames, given the teacher's `predictions`."""
        thresholds = self.pipeline.calibrate_thresholds([*predictions.values()])
        return self.pipeline.generate_pseudo_labels(
            self.sampled.frames, predictions, self.sampled.rate, thresholds
        )

    def split_pseudo_labels(
        self, predictions: Mapping[int, Prediction]
    ) -> tuple[list[PseudoLabeledFrame], list[PseudoLabeledFrame]]:
        """Return the pseudo-labelled training frames, and the held-out key frames.

        The held-out split grows if it is sparse.
        """
        frames = self.generate_pseudo_labels(predictions)
        key_frames = select_frames(frames, predictions)
        index = sum(frame.number < self.sampled.first_held_out for frame in key_frames[:-1])
        min_index = (1 - MAX_HELD_OUT_FRACTION) * len(key_frames)
        labels = self.pipeline.adapted_labels
        while index > min_index and (
            len(key_frames) - index < MIN_HELD_OUT_FRAMES
            or count_boxes(key_frames[index:], labels) < MIN_HELD_OUT_BOXES
        ):
            index -= 1
        first_held_out = min(self.sampled.first_held_out, key_frames[index].number)
        return (
            [frame for frame in frames if frame.number < first_held_out],
            [frame for frame in key_frames if frame.number >= first_held_out],
        )

    def train_final_student(
        self, output: TeacherOutput, pseudo_labels: Sequence[PseudoLabeledFrame]
    ) -> Detector | None:
        """Train the last round's student, with checkpoints. None means that it diverged."""
        labelled: Sequence[PseudoLabeledFrame] = ()
        if self._labels:
            # The held-out labels join once an earlier student has passed validation on them.
            labelled = self._labels.frames if output.trained_model else self._labels.training
            numbers = {frame.number for frame in self._labels.frames}
            pseudo_labels = [frame for frame in pseudo_labels if frame.number not in numbers]
        training_set = TrainingSet(self.pipeline.classes, pseudo_labels, labelled)
        return self._train(output, training_set, self._get_round_fraction(), is_final=True)

    def _restore_student(self, output: TeacherOutput, adaptation: InputAdaptation) -> Detector:
        """Return the student in a checkpoint of format version 1, which had `adaptation`."""
        log.info("Continuing from the weights in %s", self._directory.checkpoint)
        frames = self.generate_pseudo_labels(output.predictions)
        initial_model = None if self._options.compact else self.create_corrected(adaptation)
        student = self.pipeline.create_student(
            TrainingSet(self.pipeline.classes, frames), initial_model
        )
        load_student_weights(student, self._directory.checkpoint)
        return student

    def _count_affordable_passes(self, cost: float) -> int:
        """Return the number of passes of `cost` that one round's labelling budget allows."""
        budget = self.budgets.labelling / self._options.recipe.rounds
        return max(MIN_KEY_FRAMES, int(budget / cost))

    def _get_round_fraction(self) -> float:
        """Return the fraction of the training budget for each round on pseudo-labels."""
        fraction = 1 - FIRST_LABELLED_ROUND_FRACTION if self._labels else 1
        return fraction / self._options.recipe.rounds

    def _prepare_probe_images(self) -> None:
        count = self.budgets.count_probe_images(self._session.inference_cost)
        self._probe_images = self.sampled.select_probe_images(count)
        if train_labels := self._session.train_labels:
            frames = [*map(self.pipeline.apply_regions, train_labels.frames)]
            if sum(bool((frame.labels >= 0).any()) for frame in frames) < MIN_LABELLED_FRAMES:
                raise UserError(
                    f"{train_labels.dataset.source}: fewer than {MIN_LABELLED_FRAMES} images have "
                    "boxes outside the camera's ignored regions"
                )
            train_labels = replace(train_labels, frames=frames)
            self._labels = LabelSplit.create(train_labels, self.pipeline, count)
            self.label_validator = self._labels.validator
            self._probe_images = [frame.image for frame in self._labels.probes]

    def _run_rounds(self) -> TeacherOutput:
        """Search the input adaptations, and run every round of self-training but the last."""
        pipeline, labels = self.pipeline, self._labels
        log.info("Searching for an adaptation without training")
        scores = run_to_completion(
            pipeline.search_input(
                self._probe_images,
                self.budgets.get_search_budget(self._session.inference_cost),
                labels.score_probes if labels else compute_flip_consistency,
            )
        )
        adaptations = list_ensemble_adaptations(scores)
        output = TeacherOutput(next(iter(scores)), format_view_scores(scores), {}, False, None)
        log.info("Selected: %s", output.adaptation)

        if labels:
            training_set = TrainingSet(pipeline.classes, [], labels.training)
            student = self._train(output, training_set, FIRST_LABELLED_ROUND_FRACTION)
            if student and labels.accepts(student, pipeline):
                output = output._replace(trained_model=student)
        output = self._label_key_frames(output, adaptations)
        if not self._options.classes:
            predictions = [*output.predictions.values()]
            detected = find_detected_labels(predictions, pipeline.calibrate_thresholds(predictions))
            if detected:
                pipeline.adapted_classes = tuple(pipeline.classes[label] for label in detected)
                log.info("Detected classes: %s", ", ".join(pipeline.adapted_classes))

        for _ in range(1, self._options.recipe.rounds):
            frames, _ = self.split_pseudo_labels(output.predictions)
            training_set = TrainingSet(pipeline.classes, frames, labels.training if labels else ())
            if student := self._train(output, training_set, self._get_round_fraction()):
                output = self._label_key_frames(output._replace(trained_model=student), [])
        return output

    def _label_key_frames(
        self, output: TeacherOutput, adaptations: Sequence[InputAdaptation]
    ) -> TeacherOutput:
        """Predict with `output.trained_model`, or else with the ensemble of `adaptations`."""
        pipeline = self.pipeline
        if output.trained_model:
            model = with_active_classes(output.trained_model)
            views = [TeacherView(model, estimate_inference_cost(model, self._probe_images[0]))]
        else:
            views = [pipeline.create_view(key, self._probe_images) for key in adaptations]
        cost_per_frame = views[0].cost + pipeline.estimate_other_teachers(self._probe_images[0])
        # A student of a user's labels must not be its own teacher for the other classes.
        preserving_view = None
        if output.trained_model and self._labels and self._labels.has_other_classes:
            preserving_view = pipeline.create_view(output.adaptation, self._probe_images)
            cost_per_frame += preserving_view.cost
        key_frames = self.sampled.select_key_frames(self._count_affordable_passes(cost_per_frame))

        # The rest of the budget goes to further views, and then to their flips.
        passes = [(views[0], True)]
        spare_budget = self.budgets.labelling / self._options.recipe.rounds / len(key_frames)
        spare_budget -= cost_per_frame
        further_passes = [(view, flipped) for flipped in (False, True) for view in views[1:]]
        further_passes.insert(len(views) - 1, (views[0], False))
        for view, flipped in further_passes if self._options.recipe.views else ():
            if view.cost <= spare_budget:
                passes.append((view, flipped))
                spare_budget -= view.cost
        with create_progress_bar("labelling", "frame", len(key_frames)) as bar:
            predictions = run_to_completion(pipeline.run_teachers(passes, key_frames), bar.update)
        if preserving_view:
            others = run_to_completion(pipeline.predict(preserving_view.predictor, key_frames))
            predictions = [*map(pipeline.replace_other_classes, predictions, others)]
        is_plain = not output.trained_model and adaptations[0] == IDENTITY
        return output._replace(
            predictions=dict(zip((key.number for key in key_frames), predictions, strict=True)),
            is_original=is_plain and not pipeline.has_other_teachers,
        )

    def _train(
        self,
        output: TeacherOutput,
        training_set: TrainingSet,
        budget_fraction: float,
        is_final: bool = False,
    ) -> Detector | None:
        """Train a student that starts from the teacher in `output`. None means divergence."""
        initial_model = output.trained_model
        if initial_model is None and not self._options.is_distillation:
            initial_model = self.create_corrected(output.adaptation)
        student = self.pipeline.create_student(training_set, initial_model)
        # A model loaded from `directory.teacher` has lost this flag, which sets the learning rate.
        student.has_trained_heads &= self.student_kind != "compact"
        budget = budget_fraction * self.budgets.training
        trainer = self.pipeline.create_trainer(
            student, training_set, budget, self.budgets.max_epochs
        )
        return trainer.ema_model if trainer.fit(self._directory if is_final else None) else None

"""The camera adaptation pipeline, which `adapt` runs once and `OnlineAdapter` once per clip.

1. Sample frames: `frame_sampling.py` for a recording, `clips.py` for a stream.
2. Search for an adaptation without training: `input_search.py`.
3. Run the teachers on the key frames: `teacher.py`.
4. Generate pseudo-labels from tracks: `track_labels.py`.
5. Train a student: `student_trainer.py`.
6. Validate candidates on frames that they were not trained on: `validation.py`.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from vda.core.boxes import compute_iou_matrix
from vda.data.batches import IGNORE_LABEL
from vda.data.classes import deduplicate_classes, find_class_indices, find_missing_classes
from vda.data.frames import Frame
from vda.data.images import ImageArray
from vda.data.regions import IgnoredRegions
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction, Predictor
from vda.detection.pseudo_labels.flip_consistency import compute_flip_consistency
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.engine.device import Runtime
from vda.video.active_classes import with_active_classes
from vda.video.agreement import Agreement
from vda.video.background import BackgroundModel
from vda.video.compact import build_compact_detector
from vda.video.compute_budget import (
    IncrementalTask,
    estimate_inference_cost,
    get_inference_batch_size,
)
from vda.video.config import CameraOptions
from vda.video.contrast import ContrastNormalization
from vda.video.input_adaptation import IDENTITY, InputAdaptation
from vda.video.input_search import (
    InputSearch,
    ProbeScorer,
)
from vda.video.student_batches import TrainingSet
from vda.video.student_trainer import StudentTrainer
from vda.video.teacher import TeacherView, merge_teachers, predict_frames
from vda.video.track_labels import DUPLICATE_IOU, MIN_TRACK_LENGTH, generate_track_pseudo_labels
from vda.video.track_verifier import CropEncoder, load_dino_encoder
from vda.video.validated_models import DISTILLED_KINDS, ModelKind
from vda.video.validation import Validator, Verdict, merge_original_detections


class Validation(NamedTuple):
    """A candidate's predictions on the validation frames, their scores, and the decision."""

    predictions: list[Prediction]
    agreement: Agreement
    verdict: Verdict


class CameraPipeline:
    """Stages 2 to 6, bound to one original model and one set of options. It does no file I/O.

    Args:
        original: The original model, which is never modified. Only a `Detector` is searched
            over or fine-tuned; any other predictor needs `options.is_distillation`.
        options: Its `classes`, `compact` and `recipe` apply.
        runtime: The device and precision for training.
        inference_cost: The cost of the original's forward pass, in reference seconds.
        teachers: Further models whose detections join the pseudo-labels.
        student: The model to distil into, if it is neither the original nor a compact one.
        regions: No prediction has a box in these, and they are ignore regions in training.

    Attributes:
        original: The original model, with all of its classes active.
        classes: The original's classes and any new ones. All labels index these.
        adapted_classes: The classes that should gain. A fine-tuned model preserves the others.
    """

    def __init__(
        self,
        original: Predictor,
        options: CameraOptions,
        runtime: Runtime,
        inference_cost: float,
        teachers: Sequence[Predictor] = (),
        student: Detector | None = None,
        regions: IgnoredRegions | None = None,
    ) -> None:
        self.options, self.runtime, self.inference_cost = options, runtime, inference_cost
        self._teachers, self._student = teachers, student
        self._regions = regions or IgnoredRegions()
        self._batch_size = get_inference_batch_size(runtime)
        self._costs: dict[Hashable, float] = {}
        self.original = with_active_classes(original)
        self.original.score_threshold = None  # its copies are other models
        self.classes = deduplicate_classes([*self.original.classes, *options.classes])
        indices = find_class_indices(options.classes or original.classes, self.classes)
        self.adapted_classes = deduplicate_classes(self.classes[index] for index in indices)

    @property
    def adapted_labels(self) -> list[int]:
        return find_class_indices(self.adapted_classes, self.classes)

    @property
    def has_other_teachers(self) -> bool:
        return bool(self._teachers)

    def search_input(
        self,
        images: Sequence[ImageArray],
        budget: float,
        score_probes: ProbeScorer = compute_flip_consistency,
    ) -> IncrementalTask[dict[InputAdaptation, float]]:
        """Run `InputSearch` on `images`. `score_probes` gets labels that index `classes`."""
        known_classes = [name for name in self.adapted_classes if name in self.original.classes]
        detector = with_active_classes(self.original, known_classes)

        def score_relabelled(pairs: Sequence[tuple[Prediction, Prediction]]) -> float:
            names = detector.classes, self.classes
            return score_probes(
                [
                    (
                        self._drop_in_regions(unflipped, image).relabel(*names),
                        self._drop_in_regions(flipped, image).relabel(*names),
                    )
                    for (unflipped, flipped), image in zip(pairs, images, strict=False)
                ]
            )

        if not isinstance(detector, Detector):
            view = TeacherView(detector, self.inference_cost)
            pairs = list(view.predict_pairs(images, self._batch_size))
            yield 2 * len(images) * view.cost
            return {IDENTITY: score_relabelled(pairs)}
        search = InputSearch(
            detector,
            images,
            self.inference_cost,
            budget if known_classes else 0,
            self.options.recipe,
            self.options.is_distillation,
            score_relabelled,
            self._batch_size,
        )
        return (yield from search.run())

    def create_view(self, adaptation: InputAdaptation, images: Sequence[ImageArray]) -> TeacherView:
        """Return the original with `adaptation`, whose norm statistics come from `images`."""
        if not isinstance(self.original, Detector):
            return TeacherView(self.original, self.inference_cost)
        return TeacherView.create(self.original, adaptation, images, self.inference_cost)

    def create_corrected(
        self, adaptation: InputAdaptation, images: Sequence[ImageArray]
    ) -> Detector:
        """Return the model of `create_view`. The original must be a `Detector`."""
        assert isinstance(self.original, Detector)
        return adaptation.apply(self.original, images)

    def predict(
        self, model: Predictor, frames: Sequence[Frame], flipped: bool = False
    ) -> IncrementalTask[list[Prediction]]:
        """Run `model` on `frames`, with all of its classes active."""
        cost = self._estimate_cost(model, frames[0].picture) if frames else 0
        view = TeacherView(with_active_classes(model), cost)
        return self._predict_frames([(view, flipped)], frames)

    def run_teachers(
        self, passes: Sequence[tuple[TeacherView, bool]], frames: Sequence[Frame]
    ) -> IncrementalTask[list[Prediction]]:
        """Run `predict_frames` with `passes`, and merge in the further teachers' predictions."""
        predictions = yield from self._predict_frames(passes, frames, self.options.recipe.views)
        for teacher in self._teachers:
            predictions = merge_teachers(predictions, (yield from self.predict(teacher, frames)))
        return predictions

    def _predict_frames(
        self,
        passes: Sequence[tuple[TeacherView, bool]],
        frames: Sequence[Frame],
        alternate_flip: bool = False,
    ) -> IncrementalTask[list[Prediction]]:
        predictions = yield from predict_frames(
            passes, frames, self.classes, alternate_flip, self._batch_size
        )
        return [*map(self._drop_in_regions, predictions, (frame.picture for frame in frames))]

    def _drop_in_regions(self, prediction: Prediction, image: ImageArray) -> Prediction:
        size = image.shape[1], image.shape[0]
        return prediction.select(~self._regions.contains(prediction.boxes, size))

    def apply_regions(self, frame: PseudoLabeledFrame) -> PseudoLabeledFrame:
        """Return `frame` with ignore regions in place of its boxes in the camera's `regions`."""
        if not self._regions:
            return frame
        size = frame.image.shape[1], frame.image.shape[0]
        boxes = self._regions.get_boxes(size)
        frame = frame.select(~self._regions.contains(frame.boxes, size))
        return frame.extend(boxes, np.full(len(boxes), IGNORE_LABEL))

    def estimate_other_teachers(self, image: ImageArray) -> float:
        """Return the total cost of running the further teachers on `image`."""
        return sum(self._estimate_cost(teacher, image) for teacher in self._teachers)

    def _estimate_cost(self, model: Predictor, image: ImageArray) -> float:
        """Return the cost of `model` on `image`. It is cached, since it takes a forward pass."""
        if model is self.original:
            return self.inference_cost
        if (key := _get_cost_key(model, image)) not in self._costs:
            self._costs[key] = estimate_inference_cost(model, image)
        return self._costs[key]

    def select_adapted(self, prediction: Prediction) -> Prediction:
        """Return the detections of `adapted_classes` in `prediction`."""
        return prediction.select(np.isin(prediction.labels, self.adapted_labels))

    def replace_other_classes(self, prediction: Prediction, other: Prediction) -> Prediction:
        """Return the adapted classes of `prediction`, with the remaining classes of `other`."""
        remaining = other.select(~np.isin(other.labels, self.adapted_labels))
        return Prediction.concatenate([self.select_adapted(prediction), remaining])

    def calibrate_thresholds(self, predictions: Sequence[Prediction]) -> TrackThresholds:
        """Return the thresholds for the adapted classes of `predictions`."""
        return TrackThresholds.from_predictions([*map(self.select_adapted, predictions)])

    def generate_pseudo_labels(
        self,
        frames: Sequence[Frame],
        predictions: Mapping[int, Prediction],
        frame_rate: float,
        thresholds: TrackThresholds,
        background_images: Sequence[ImageArray] | None = None,
    ) -> list[PseudoLabeledFrame]:
        """Run `generate_track_pseudo_labels` for the adapted classes, and for the other ones.

        The background model is fitted to `background_images`, or by default to `frames`.
        """
        recipe, images = self.options.recipe, {frame.number: frame.picture for frame in frames}
        # The thresholds of background subtraction and shot detection assume a normal contrast.
        contrast = ContrastNormalization.from_images([*images.values()])
        frames = [frame._replace(picture=contrast(frame.picture)) for frame in frames]
        if background_images is None:
            background = BackgroundModel.from_images([frame.picture for frame in frames])
        else:
            background = BackgroundModel.from_images([contrast(row) for row in background_images])
        adapted = {number: self.select_adapted(value) for number, value in predictions.items()}
        encode_crops = self._crop_encoder if recipe.cotraining or recipe.verifier else None
        pseudo_labels = generate_track_pseudo_labels(
            frames, adapted, frame_rate, background, thresholds, recipe, encode_crops
        )

        other_thresholds = max(
            thresholds, TrackThresholds.from_predictions([*predictions.values()])
        )
        detected_labels = find_detected_labels([*predictions.values()], other_thresholds)
        if other_labels := sorted(set(detected_labels) - set(self.adapted_labels)):
            others = {
                number: value.select(np.isin(value.labels, other_labels))
                for number, value in predictions.items()
            }
            other_frames = generate_track_pseudo_labels(
                frames, others, frame_rate, None, other_thresholds, recipe
            )
            by_number = {frame.number: frame for frame in other_frames}
            pseudo_labels = [
                self._add_other_classes(frame, by_number[frame.number])
                for frame in pseudo_labels
                if frame.number in by_number
            ]
        return [
            self.apply_regions(frame._replace(image=images[frame.number]))
            for frame in pseudo_labels
        ]

    def _add_other_classes(
        self, frame: PseudoLabeledFrame, other: PseudoLabeledFrame
    ) -> PseudoLabeledFrame:
        """Add the boxes of `other` to `frame`, except those that repeat one of its objects."""
        iou = compute_iou_matrix(other.boxes, frame.boxes[frame.labels >= 0]).max(1, initial=0)
        # A distilled student lacks the other classes, so it must learn them as background.
        is_needed = (other.labels >= 0) | (not self.options.is_distillation)
        keep_mask = is_needed & (iou <= DUPLICATE_IOU)
        return frame.extend(other.boxes[keep_mask], other.labels[keep_mask])

    @cached_property
    def _crop_encoder(self) -> CropEncoder:
        return load_dino_encoder(self.runtime)

    def create_student(self, training_set: TrainingSet, initial_model: Detector | None) -> Detector:
        """Return a copy of `initial_model` to train on `training_set`.

        If that is None, it is a copy of the named student, or else a new compact detector. The
        active classes are the adapted ones and, for a fine-tuned model, all that have objects.
        """
        torch.manual_seed(0)
        classes = self.adapted_classes
        if (model := initial_model or self._student) is None:
            objects = training_set.select_objects(classes)
            return build_compact_detector(classes, objects, self.runtime, self.options.precision)
        student = copy.deepcopy(model).to(self.runtime.device)
        if not self.options.is_distillation:
            labels = np.unique(np.concatenate([frame.labels for frame in training_set.frames]))
            present = [self.classes[label] for label in labels if label >= 0]
            present = [name for name in present if name in student.outputs.all_classes]
            classes = deduplicate_classes([*classes, *present])
        if find_missing_classes(classes, student.outputs.all_classes):
            student.set_classes(classes, keep_others=student.has_trained_heads)
        student.set_active_classes(classes)
        return student

    def create_trainer(
        self,
        student: Detector,
        training_set: TrainingSet,
        budget: float | None = None,
        max_epochs: float = 1,
    ) -> StudentTrainer:
        """Return the trainer of `student`. The other arguments are those of `StudentTrainer`."""
        new_classes = find_missing_classes(self.classes, (self._student or self.original).classes)
        trainer = StudentTrainer(
            student,
            training_set,
            budget,
            max_epochs,
            self.runtime,
            self.options.recipe,
            new_classes,
        )
        if budget is not None:  # so that validating the student counts no FLOPs again
            key = _get_cost_key(student, training_set.frames[0].image)
            self._costs.setdefault(key, trainer.inference_cost)
        return trainer

    def create_validator(
        self, pseudo_labels: Sequence[PseudoLabeledFrame], is_teacher_original: bool
    ) -> IncrementalTask[Validator]:
        """Run the original on the frames of `pseudo_labels`, and return a validator on them.

        Unless `is_teacher_original`, the original's own detections join the references.
        """
        frames = [Frame(frame.number, 0, frame.image) for frame in pseudo_labels]
        predictions = yield from self.predict(self.original, frames)
        references, flipped = list(pseudo_labels), []
        if not (is_teacher_original and self.options.is_distillation):
            flipped = yield from self.predict(self.original, frames, flipped=True)
        if not is_teacher_original:
            min_score = TrackThresholds.from_predictions(predictions).accept
            references = [
                merge_original_detections(*row, min_score)
                for row in zip(pseudo_labels, predictions, flipped, strict=True)
            ]
        classes = self.classes, self.adapted_classes
        return Validator(references, predictions, *classes, flipped_predictions=flipped)

    def validate(
        self, detector: Detector, kind: ModelKind, validator: Validator
    ) -> IncrementalTask[Validation]:
        """Run a candidate of `kind` on the frames of `validator`, and judge it."""
        predictions, flipped = (yield from self.predict(detector, validator.frames)), []
        is_untrained = kind == "corrected"
        needs_flips = is_untrained or (kind == "adapted" and validator.is_saturated)
        if needs_flips and validator.flipped_predictions:
            flipped = yield from self.predict(detector, validator.frames, flipped=True)
        agreement = validator.score(predictions, flipped, is_trained=not is_untrained)
        if is_untrained:
            return Validation(predictions, agreement, validator.judge_untrained(agreement))
        return Validation(
            predictions, agreement, validator.judge(agreement, kind in DISTILLED_KINDS)
        )


def _get_cost_key(model: Predictor, image: ImageArray) -> Hashable:
    """Return what the cost of `model` on `image` depends on, which excludes a weight's value."""
    if not isinstance(model, Detector):
        return model, image.shape
    weight_count = sum(parameter.numel() for parameter in model.parameters())
    return weight_count, model.preprocessing.resize, model.preprocessing.tiled, image.shape


def find_detected_labels(
    predictions: Sequence[Prediction], thresholds: TrackThresholds
) -> list[int]:
    """Return the labels that have enough confident detections in `predictions` for a track."""
    _, labels, scores = Prediction.concatenate(predictions)
    counts = np.bincount(labels[scores >= thresholds.accept])
    return np.flatnonzero(counts >= MIN_TRACK_LENGTH).tolist()

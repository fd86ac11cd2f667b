"""Loading the models of a camera, so that cameras with equal weights hold one copy of them."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from vda.data.classes import deduplicate_classes, find_missing_classes, require_classes
from vda.detection.detectors import open_detector
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Predictor
from vda.detection.predictors import load_predictor, require_trainable_model
from vda.detection.predictors.text_prompted import is_text_prompted
from vda.errors import UserError
from vda.video.active_classes import with_active_classes
from vda.video.config import CameraOptions


class CameraModels(NamedTuple):
    """The models that a camera's options name. Their weights are never modified.

    Attributes:
        original: The original model, with `options.classes` active.
        classes: The classes to adapt, which may be new to `original`. Empty if none were named.
        teachers: The models of `options.teachers`.
        student: The model of `options.student`, if that is set.
    """

    original: Predictor
    classes: tuple[str, ...]
    teachers: list[Predictor]
    student: Detector | None


class ModelCache:
    """Loads each model once. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._predictors: dict[Hashable, Predictor] = {}
        self._students: dict[str, Detector] = {}
        self._detectors: weakref.WeakSet[Detector] = weakref.WeakSet()

    def load_models(
        self, options: CameraOptions, labelled_classes: Sequence[str] = ()
    ) -> CameraModels:
        """Return the models of `options`. `labelled_classes` are those of its `train_labels`."""
        if options.compact and options.student:
            raise UserError("Choose --compact or --student, not both.")
        with self._lock:
            student = self._load_student(options) if options.student else None
            if options.adapt and not options.is_distillation:
                require_trainable_model(options.model)
            prompts = options.classes or labelled_classes
            original = self._load_predictor(
                options.model, options, prompts, options.weights, options.class_names
            )
            prompts = prompts or original.classes
            teachers = [self._load_predictor(name, options, prompts) for name in options.teachers]

        available_classes = [*original.classes, *labelled_classes]
        if options.command == "adapt":  # in which a teacher may add classes
            available_classes += [name for teacher in teachers for name in teacher.classes]
        require_classes(options.classes, deduplicate_classes(available_classes), options.model)
        classes = deduplicate_classes(options.classes or labelled_classes)
        new_classes = find_missing_classes(classes, original.classes)
        known_classes = [name for name in classes if name not in new_classes]
        original = with_active_classes(original, known_classes)
        return CameraModels(original, classes, teachers, student)

    def deduplicate(self, detector: Detector) -> Detector:
        """Return `detector`, or an equal one on the layers of another that is still in use."""
        with self._lock:
            twin = next((row for row in self._detectors if has_same_weights(row, detector)), None)
            if twin is not None:
                view = with_active_classes(twin, detector.classes)
                view.preprocessing, view.precision = detector.preprocessing, detector.precision
                view.score_threshold = detector.score_threshold
                detector = view
            self._detectors.add(detector)
        return detector

    def _load_student(self, options: CameraOptions) -> Detector:
        if options.student not in self._students:
            require_trainable_model(options.student)
            student = open_detector(options.student, "", ())
            student.precision = options.precision
            self._students[options.student] = student
        return self._students[options.student]

    def _load_predictor(
        self,
        name: str,
        options: CameraOptions,
        prompts: Sequence[str],
        weights: str = "",
        class_names: tuple[str, ...] = (),
    ) -> Predictor:
        arguments = name, options.device, options.precision, weights, class_names
        prompted_key = arguments, tuple(prompts)
        for key in arguments, prompted_key:
            if key in self._predictors:
                return self._predictors[key]
        model = load_predictor(*arguments, classes=prompts)
        if isinstance(model, Detector):
            model = self.deduplicate(model)
        uses_prompts = not isinstance(model, Detector) and is_text_prompted(name)
        self._predictors[prompted_key if uses_prompts else arguments] = model
        return model


def has_same_weights(first: Detector, second: Detector) -> bool:
    """Return whether `first` and `second` are the same network on the same device."""
    if (first.outputs.names, first.device) != (second.outputs.names, second.device):
        return False
    weights, other_weights = first.get_saved_state_dict(), second.get_saved_state_dict()
    return (
        weights.keys() == other_weights.keys()
        # Training changes the last layers, so those are compared first.
        and all(torch.equal(weights[key], other_weights[key]) for key in reversed([*weights]))
        and first.get_architecture() == second.get_architecture()
    )

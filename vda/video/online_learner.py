"""Online learning: run the camera pipeline on each clip of a stream, a few steps at a time."""

from collections.abc import Sequence
from dataclasses import replace

from vda.core.subsampling import subsample_by_stride
from vda.data.frames import Frame
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.types import PseudoLabeledFrame, select_frames
from vda.engine.device import Runtime
from vda.video.adapter_state import AdapterState, Transition, get_next_state
from vda.video.agreement import Agreement
from vda.video.camera_models import CameraModels
from vda.video.compute_budget import IncrementalTask, estimate_inference_cost
from vda.video.contrast import ContrastNormalization
from vda.video.drift import Appearance
from vda.video.frame_sampling import CLIP_KEY_FRAMES
from vda.video.input_adaptation import IDENTITY, InputAdaptation
from vda.video.learner_messages import LearnerEvent, Restart, RoundRequest, StepResult
from vda.video.online_student import OnlineStudent
from vda.video.online_teacher import OnlineTeacher
from vda.video.pipeline import CameraPipeline, Validation
from vda.video.validated_models import (
    DISTILLED_KINDS,
    ModelKind,
    ValidatedModel,
    get_student_kind,
    load_validated_model,
)
from vda.video.validation import MIN_BOX_COUNT, UNTRAINED_BIAS, Validator, count_boxes

# All values below are empirical.
MAX_SATURATED_ROUNDS = 10  # of training for one appearance, if only instability calls for it
COLLAPSE_MARGIN = 15.0  # a student this many AP50 points below the serving model is restarted
# After drift, the nearest retained models are validated for several rounds, as one clip is noisy.
MAX_RETAINED_CANDIDATES, REVALIDATION_ROUNDS = 3, 3


class OnlineLearner:
    """Decides which model one camera should serve, and trains candidates. It writes no files.

    Each round pseudo-labels a clip, validates the models on it, and only then trains on it.
    `adapter_state.py` has the state machine.

    Args:
        models: The camera's models. The original is the teacher, and is never trained.
        student: The student to train, which other cameras may share.
        request: The first round's request, for its settings.
    """

    def __init__(self, models: CameraModels, student: OnlineStudent, request: RoundRequest) -> None:
        self._options, self._original = request.options, models.original
        self._pipeline = CameraPipeline(
            models.original,
            self._options,
            Runtime.choose(self._options.device, self._options.precision),
            estimate_inference_cost(models.original, request.clip[0][0].picture),
            models.teachers,
            models.student,
            regions=request.regions,
        )
        self._student, self._frame_rate = student, request.frame_rate

        self._state = AdapterState.ORIGINAL
        self._serving: tuple[ValidatedModel, Detector] | None = None  # None for the original
        self._events: list[LearnerEvent] = []
        self._agreements: tuple[Agreement | None, Agreement | None] = None, None
        self._view_scores: dict[InputAdaptation, float] = {}
        self._round: IncrementalTask[None] | None = None
        self._is_training = False
        self._revalidation_rounds_left = 0
        self._saturated_rounds_left = MAX_SATURATED_ROUNDS
        self._teacher: OnlineTeacher | None = None
        self._student_basis: object = None  # what the replay buffer and the student depend on
        self._has_passed = False  # whether the student passed validation in the previous round

    def start_round(self, request: RoundRequest) -> None:
        """Make `run_step` work on `request`."""
        if request.restart:
            self._restart(request.restart)
        self._round, self._is_training = self._run_round(request), False

    def run_step(self) -> StepResult:
        """Run the next step of the current round."""
        assert self._round is not None
        if (cost := next(self._round, None)) is None:
            self._round = None
        events, self._events = self._events, []
        return StepResult(
            cost or 0.0,
            self._round is None,
            self._is_training,
            events,
            self._agreements,
            self._view_scores,
        )

    def suspend(self) -> None:
        """Abandon any round in progress, and free the training state unless it is shared."""
        self._round = None
        if not self._student.is_shared:
            self._student.suspend()

    # State transitions

    def _apply_transition(self, transition: Transition) -> None:
        self._state = get_next_state(self._state, transition)

    def _restart(self, restart: Restart) -> None:
        """Forget the teacher, and revalidate the retained models on the frames from now on."""
        self._apply_transition(Transition.RESET)
        self._revalidation_rounds_left = REVALIDATION_ROUNDS
        self._saturated_rounds_left = MAX_SATURATED_ROUNDS
        self._serving, self._teacher, self._has_passed = None, None, False
        self._agreements = None, None
        if restart.discards_student and not self._student.is_shared:
            self._student = OnlineStudent()
        if restart.entry and restart.detector:
            self._apply_transition(Transition.PROMOTE)
            self._serving = restart.entry, restart.detector
            self._continue_training_from(*self._serving)

    def _continue_training_from(self, entry: ValidatedModel, detector: Detector) -> None:
        if entry.kind != "corrected" and not (self._student.is_shared and self._student.exists):
            self._student.discard_weights()
            self._student.initial_model = detector

    def _promote(
        self,
        entry: ValidatedModel,
        detector: Detector,
        validator: Validator,
        agreement: Agreement,
        is_new: bool,
    ) -> None:
        self._apply_transition(Transition.PROMOTE)
        self._serving, self._agreements = (entry, detector), (validator.original, agreement)
        name = f"{entry.kind} model" if is_new else f"retained model {entry.name}"
        evidence = f"agreement {agreement.ap50:.0f}%, original {validator.original.ap50:.0f}%"
        description = f"the {name} took over ({evidence})"
        self._events.append(LearnerEvent(description, True, entry, detector if is_new else None))

    def _roll_back(self, regression: str) -> None:
        self._apply_transition(Transition.ROLL_BACK)
        self._serving = None
        self._events.append(LearnerEvent(f"rolled back to the original model ({regression})", True))

    # One round of the pipeline

    def _run_round(self, request: RoundRequest) -> IncrementalTask[None]:
        pipeline, student, clip = self._pipeline, self._student, request.clip
        frames = [frame for frame, _ in clip]
        key_items = subsample_by_stride(clip, CLIP_KEY_FRAMES)
        key_frames = [frame for frame, _ in key_items]
        key_numbers = [frame.number for frame in key_frames]
        teacher = self._teacher or (yield from self._select_teacher(key_frames))

        def label_clip(rows: list[Prediction]) -> IncrementalTask[list[PseudoLabeledFrame]]:
            predictions = dict(zip(key_numbers, rows, strict=True))
            return teacher.label_clip(frames, predictions, request.background_frames)

        # The served predictions show, at no cost, whether the original leaves anything to gain.
        if teacher.is_original and not (self._serving or self._options.is_distillation):
            names = self._original.classes, pipeline.classes
            served = [row.relabel(*names) for _, row in key_items]
            key_labels = select_frames((yield from label_clip(served)), key_numbers)
            validator = Validator(key_labels, served, pipeline.classes, pipeline.adapted_classes)
            if not validator.has_enough_boxes:
                return
            self._agreements = validator.original, None
            has_pending_work = (
                self._saturated_rounds_left or student.exists or self._state.is_revalidating
            )
            if not (has_pending_work or validator.has_low_agreement):
                return

        pseudo_labels = yield from label_clip((yield from teacher.predict(key_frames)))
        key_labels = select_frames(pseudo_labels, key_numbers)
        if count_boxes(key_labels, pipeline.adapted_labels) < MIN_BOX_COUNT:
            return
        if count_boxes(key_labels[::2], pipeline.adapted_labels) >= 2 * MIN_BOX_COUNT:
            key_labels = key_labels[::2]  # neighbouring key frames add little evidence
        validator = yield from pipeline.create_validator(key_labels, teacher.is_original)
        yield from self._validate_models(validator, teacher, request)
        camera = str(id(self))
        student.add_clip(
            [frame._replace(camera=camera) for frame in pseudo_labels], pipeline.adapted_labels
        )
        if self._options.is_distillation or validator.has_low_agreement:
            yield from self._train_student(len(pseudo_labels), teacher)
        elif self._saturated_rounds_left:
            self._saturated_rounds_left -= 1
            if validator.should_finetune():
                yield from self._train_student(len(pseudo_labels), teacher)
        elif not (self._has_passed or student.is_shared):
            student.discard_weights()  # a student that no longer trains needs no further validation

    def _select_teacher(self, key_frames: list[Frame]) -> IncrementalTask[OnlineTeacher]:
        """Search the input adaptations, and discard training state that does not match the best."""
        teacher = yield from OnlineTeacher.search(self._pipeline, self._frame_rate, key_frames)
        self._view_scores, adaptation = teacher.view_scores, teacher.adaptation
        if teacher.is_conclusive:  # otherwise the next round selects again
            self._teacher = teacher
            self._events.append(
                LearnerEvent(f"selected the teacher's input adaptation: {adaptation}")
            )

        # A distilled student depends only on the contrast and size of the frames.
        student_basis = (
            None if self._options.is_distillation else adaptation,
            ContrastNormalization.from_images(teacher.images),
            teacher.images[0].shape,
        )
        has_changed = student_basis != self._student_basis or adaptation.norm_momentum
        if has_changed and not self._student.is_shared:
            self._student.discard_clips()
            if not self._serving:
                self._student.initial_model = None
        self._student_basis = student_basis
        return teacher

    def _validate_models(
        self, validator: Validator, teacher: OnlineTeacher, request: RoundRequest
    ) -> IncrementalTask[None]:
        """Validate the serving model, then the retained models, then the current candidate."""
        serving = None
        if self._serving:
            entry, detector = self._serving
            predictions = yield from self._pipeline.predict(detector, validator.frames)
            serving = validator.score(predictions)
            if regression := validator.find_rollback_reason(
                serving, entry.kind in DISTILLED_KINDS, entry.is_by_consistency
            ):
                self._roll_back(regression)
                serving = None
        self._agreements = validator.original, serving

        is_restored = False
        if self._state.is_revalidating:
            self._revalidation_rounds_left -= 1
            is_restored = yield from self._restore_retained_model(validator, serving, request)
            if not self._revalidation_rounds_left:
                self._apply_transition(Transition.END_REVALIDATION)
        if not is_restored:
            yield from self._validate_candidate(validator, serving, teacher)

    def _validate_candidate(
        self, validator: Validator, serving: Agreement | None, teacher: OnlineTeacher
    ) -> IncrementalTask[None]:
        """Validate the student and, until one is accepted, the untrained candidate."""
        pipeline, student = self._pipeline, self._student
        is_distilled, has_student = self._options.is_distillation, student.exists
        serving_ap50 = (serving or validator.original).ap50
        if has_student:
            kind, candidate = get_student_kind(self._options), student.get_candidate(self)
            validation = yield from pipeline.validate(candidate, kind, validator)
            _, agreement, verdict = validation
            if not candidate.has_trained_heads:
                verdict = verdict.require_tracks(student.track_count)
            # One clip is a small sample, so a model whose agreement need not rise must pass twice.
            needs_repeat = is_distilled or verdict.is_by_consistency
            is_accepted = verdict.is_accepted and (self._has_passed or not needs_repeat)
            self._has_passed = verdict.is_accepted
            bias = UNTRAINED_BIAS if self._serving and self._serving[0].kind == "corrected" else 0
            if is_accepted and (serving is None or agreement.ap50 >= serving_ap50 - bias):
                self._accept(student.freeze_candidate(candidate), kind, validator, validation)
                return
            # A distilled student that has never been accepted is expected to score low, and so is
            # a shared one on a camera that has just joined or has its own correction.
            can_collapse = student.initial_model is not None or not is_distilled
            reference_ap50 = validator.original.ap50 if student.is_shared else serving_ap50
            if student.is_shared and is_distilled and not serving:
                can_collapse = False
            if can_collapse and agreement.ap50 < reference_ap50 - COLLAPSE_MARGIN:
                self._restart_student(f"fell to {agreement.ap50:.0f}% agreement")
        if teacher.adaptation != IDENTITY and not is_distilled and not (serving and has_student):
            validation = yield from pipeline.validate(teacher.corrected, "corrected", validator)
            if validation.verdict.is_accepted and validation.agreement.ap50 > serving_ap50:
                self._accept(teacher.corrected.share_weights(), "corrected", validator, validation)

    def _accept(
        self, detector: Detector, kind: ModelKind, validator: Validator, validation: Validation
    ) -> None:
        """Promote `detector`, whose weights must no longer change, as a new model."""
        _, agreement, verdict = validation
        detector.set_active_classes(self._original.classes)
        detector.score_threshold = agreement.score_threshold
        entry = ValidatedModel(
            validator.frames[-1].number,
            kind,
            _measure_appearance(validator.frames),
            agreement.ap50,
            verdict.is_by_consistency,
        )
        self._promote(entry, detector, validator, agreement, is_new=True)

    def _restore_retained_model(
        self, validator: Validator, serving: Agreement | None, request: RoundRequest
    ) -> IncrementalTask[bool]:
        """Promote the best retained model that passes validation; return whether one did."""
        best, best_ap50 = None, serving.ap50 if serving else 0.0
        for entry, path in request.retained_models[:MAX_RETAINED_CANDIDATES]:
            detector = load_validated_model(path, self._original.classes, self._options)
            if detector is None:
                continue
            _, agreement, verdict = yield from self._pipeline.validate(
                detector, entry.kind, validator
            )
            if verdict.is_accepted and agreement.ap50 > best_ap50:
                entry = replace(entry, is_by_consistency=verdict.is_by_consistency)
                best, best_ap50 = (entry, detector, agreement), agreement.ap50
        if best is None:
            return False
        entry, detector, agreement = best
        self._continue_training_from(entry, detector)
        if entry.kind != "corrected":
            self._revalidation_rounds_left = 0
        self._promote(entry, detector, validator, agreement, is_new=False)
        return True

    def _train_student(self, clip_length: int, teacher: OnlineTeacher) -> IncrementalTask[None]:
        default_model = None
        if not self._options.is_distillation:
            default_model = teacher.corrected
            if self._student.is_shared:  # one camera's correction does not suit the others
                default_model = self._pipeline.create_corrected(IDENTITY, ())
        self._has_passed &= self._student.exists
        self._is_training = True
        if not (yield from self._student.train_round(self._pipeline, clip_length, default_model)):
            self._restart_student("diverged")

    def _restart_student(self, reason: str) -> None:
        description = f"the student {reason}, and restarts from the last accepted model"
        self._events.append(LearnerEvent(description))
        self._student.discard_weights()


def _measure_appearance(frames: Sequence[Frame]) -> Appearance:
    return Appearance.measure([frame.picture for frame in frames])

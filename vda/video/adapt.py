"""`vda adapt`: run the camera pipeline once, on a recording with no labels or a few."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vda.core.subsampling import get_uniform_indices
from vda.data.frames import ALL_FRAMES
from vda.detection.detectors import load_detector
from vda.detection.pseudo_labels.types import PseudoLabeledFrame, select_frames
from vda.video.adapt_summary import summarize_run
from vda.video.candidates import Candidate, CandidateJudge, select_best_candidate
from vda.video.compute_budget import run_to_completion
from vda.video.input_adaptation import IDENTITY
from vda.video.offline_teacher import MIN_TRACK_COUNT, OfflineTeacher, TeacherOutput
from vda.video.report import write_report
from vda.video.review import write_frame_review_set
from vda.video.session import CameraSession
from vda.video.shared_student import PSEUDO_LABELS_FILE_NAME, PseudoLabelSet, SharedStudent
from vda.video.validated_models import ValidatedModels
from vda.video.validation import Validator, count_tracks

log = logging.getLogger(__name__)

MIN_VALIDATION_FRAMES, MAX_VALIDATION_FRAMES = 8, 60  # empirical


def adapt(
    model: str | Path,
    input: str | Path,
    output: str | Path,
    classes: Sequence[str] = (),
    frames: range = ALL_FRAMES,
    compact: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Adapt a detector to the camera that recorded `input`, without its source data.

    Args:
        model: The original detector: a path or a hub name.
        input: A video, a directory of images, or a live source.
        output: The run directory. Its `model/` is the best candidate that passes validation on
            held-out frames, and otherwise the original.
        classes: The classes to adapt. The default is those that `train_labels` has, or else those
            detected in `input`.
        frames: The frame numbers to use, from 1.
        compact: Train a new, small detector instead of fine-tuning `model`.
        **options: The other fields of `CameraOptions`.

    Returns:
        The content of `output/metrics.json`.
    """
    session = CameraSession(
        "adapt", model, input, output, classes=classes, frames=frames, compact=compact, **options
    )
    return adapt_session(session)


def adapt_session(
    session: CameraSession, shared_student: SharedStudent | None = None
) -> dict[str, Any]:
    """Run `adapt` in `session`. With a `shared_student`, validate that instead of training one."""
    directory = session.run_directory
    adapter = None if _is_complete(session) else OfflineAdapter(session)
    with session.start_run():
        if directory.metrics.exists():
            metrics = session.read_completed_metrics()
        else:
            metrics = (adapter or OfflineAdapter(session)).run(shared_student)
        directory.remove(
            directory.checkpoint,
            directory.progress,
            directory.teacher,
            directory.path / PSEUDO_LABELS_FILE_NAME,
        )
        return metrics


def save_pseudo_labels(session: CameraSession, frame_count: int) -> None:
    """Run the teacher of `session`, and save `frame_count` training frames for a shared student."""
    file = session.run_directory.path / PSEUDO_LABELS_FILE_NAME
    if _is_complete(session):
        return
    teacher = None if session.options.resume and file.exists() else OfflineTeacher(session)
    with session.start_run():
        if teacher:
            frames, _ = teacher.split_pseudo_labels(teacher.load_or_run().predictions)
            classes = teacher.pipeline.classes, teacher.pipeline.adapted_classes
            PseudoLabelSet(*classes, frames).save(file, frame_count)


def _is_complete(session: CameraSession) -> bool:
    return session.options.resume and session.run_directory.metrics.exists()


class OfflineAdapter:
    """Creates and validates the candidates, saves the best one, and writes the results.

    The constructor samples the frames, so that a source that is too short fails before any write.
    """

    def __init__(self, session: CameraSession) -> None:
        self._session, self._options = session, session.options
        self._directory = session.run_directory
        self._teacher = OfflineTeacher(session)
        self._pipeline, self._sampled = self._teacher.pipeline, self._teacher.sampled

    def run(self, shared_student: SharedStudent | None = None) -> dict[str, Any]:
        """Run the stages in the started session, and return the content of metrics.json."""
        session, pipeline = self._session, self._pipeline
        models = ValidatedModels(self._directory, session.original, self._options)
        if self._options.resume:  # the interrupted run may already have saved its student
            models.retain_output_model(self._sampled.frames[-1].number)

        output = self._teacher.load_or_run()
        training_frames, held_out = self._teacher.split_pseudo_labels(output.predictions)
        training_keys = select_frames(training_frames, output.predictions)
        key_frames = training_keys + held_out
        track_count = count_tracks(training_frames, pipeline.adapted_labels)
        log.info("Pseudo-labelled %d objects in %d frames", track_count, len(training_frames))

        validator = self._create_validator(held_out, output)
        judge = CandidateJudge(
            pipeline, validator, self._teacher.label_validator, output.trained_model
        )
        student, reason = self._revalidate_retained(models, judge), ""
        if student is None and shared_student:
            student, reason = self._validate_shared(shared_student, judge)
        elif student is None:
            student, reason = self._train_student(output, training_frames, track_count, judge)
        candidates = [student] if student else []
        if output.adaptation != IDENTITY and not (student and student.is_preferred_outright):
            candidates.append(self._validate_corrected(output, training_keys, judge))

        best = select_best_candidate(candidates)
        self._save_models(best, candidates, judge)
        write_frame_review_set(session, pipeline, self._sampled, key_frames, output.predictions)
        details: dict[str, Any] = {
            "frames": len(self._sampled.frames),
            "key_frames": len(key_frames),
            "objects": track_count,
            "fixed_camera": key_frames[0].foreground_mask is not None,
        }
        if shared_student:
            details["shared_with"] = list(shared_student.cameras)
        summary = summarize_run(
            session, self._sampled, output, judge, candidates, best, reason, models, details
        )
        return write_report(session, summary)

    def _create_validator(
        self, frames: list[PseudoLabeledFrame], output: TeacherOutput, fraction: float = 1
    ) -> Validator:
        """Return a validator on as many of `frames` as `fraction` of the budget allows."""
        count = self._teacher.budgets.validation / self._session.inference_cost
        count = fraction * min(max(count, MIN_VALIDATION_FRAMES), MAX_VALIDATION_FRAMES)
        frames = [frames[index] for index in get_uniform_indices(len(frames), round(count))]
        return run_to_completion(self._pipeline.create_validator(frames, output.is_original))

    def _revalidate_retained(
        self, models: ValidatedModels, judge: CandidateJudge
    ) -> Candidate | None:
        """Return the newest of an interrupted run's `models` that `judge` accepts."""
        for entry in reversed(models.entries) if judge.can_decide else ():
            if (detector := models.load(entry)) is not None:
                candidate = judge.evaluate(detector, entry.kind)
                if candidate.verdict.is_accepted:
                    return candidate._replace(entry=entry)
        return None

    def _train_student(
        self,
        output: TeacherOutput,
        training_frames: list[PseudoLabeledFrame],
        track_count: int,
        judge: CandidateJudge,
    ) -> tuple[Candidate | None, str]:
        """Return the validated student, or None and the reason why there is none."""
        if not self._session.train_labels:
            if track_count < MIN_TRACK_COUNT:
                return (
                    None,
                    f"the input has {track_count} objects; training needs {MIN_TRACK_COUNT}",
                )
            if not judge.can_decide:
                return None, "the held-out frames have too few objects for validation"
            if not (self._options.is_distillation or judge.validator.should_finetune()):
                ap50 = judge.validator.original.ap50
                return None, f"its detections are stable, and its agreement is already {ap50:.0f}%"
        if (student := self._teacher.train_final_student(output, training_frames)) is None:
            return None, "training diverged"
        candidate = judge.evaluate(student, self._teacher.student_kind)
        if not (student.has_trained_heads or self._session.train_labels):
            candidate = candidate._replace(verdict=candidate.verdict.require_tracks(track_count))
        if (
            candidate.kind == "adapted"
            and candidate.has_gained
            and not candidate.verdict.is_accepted
        ):
            initial_model = self._teacher.create_corrected(output.adaptation)
            candidate = judge.evaluate_interpolations(initial_model, student) or candidate
        return candidate, ""

    def _validate_shared(
        self, student: SharedStudent, judge: CandidateJudge
    ) -> tuple[Candidate | None, str]:
        """Return the validated `student`, or None and the reason why there is none."""
        if student.failure:
            return None, student.failure
        detector = load_detector(student.directory, self._options.device, self._options.precision)
        candidate = judge.evaluate(detector, self._teacher.student_kind)
        if not student.has_trained_heads:
            verdict = candidate.verdict.require_tracks(student.track_count)
            candidate = candidate._replace(verdict=verdict)
        return candidate, ""

    def _validate_corrected(
        self, output: TeacherOutput, training_keys: list[PseudoLabeledFrame], judge: CandidateJudge
    ) -> Candidate:
        """Validate the untrained candidate, for which the training frames are independent too."""
        detector = self._teacher.create_corrected(output.adaptation)
        extra_validator = self._create_validator(training_keys, output, fraction=0.5)
        return judge.evaluate(detector, "corrected", extra_validator)

    def _save_models(
        self, best: Candidate | None, candidates: list[Candidate], judge: CandidateJudge
    ) -> None:
        """Put `best`, or else the original, in `model/`, and rejected students in `rejected/`."""
        directory = self._directory
        model = best.detector if best else self._session.original
        if not best and judge.can_decide:
            model.score_threshold = judge.original.score_threshold
        self._session.save_model(model)
        directory.remove(directory.rejected)
        for candidate in candidates:
            if not candidate.verdict.is_accepted:
                candidate.save_rejected(directory.rejected)

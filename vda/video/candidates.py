"""The candidates of `adapt`: validating each one, and choosing among those that pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from vda.data.classes import find_missing_classes
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.files import write_text
from vda.video.agreement import Agreement
from vda.video.compute_budget import run_to_completion
from vda.video.pipeline import CameraPipeline
from vda.video.validated_models import DISTILLED_KINDS, ModelKind, ValidatedModel
from vda.video.validation import UNTRAINED_BIAS, Validator, Verdict
from vda.video.weight_interpolation import interpolate_weights

REASON_FILE_NAME = "reason.txt"
INTERPOLATION_FRACTIONS = 0.5, 0.25  # empirical


class Candidate(NamedTuple):
    """A model that may replace the original.

    Attributes:
        kind: How it was made.
        detector: The model, with its recommended score threshold.
        verdict: The decision of validation.
        original: The original's agreement with the references that decided, if there were any.
        agreement: The candidate's agreement with them.
        rank: Higher is better, among the candidates of one `CandidateJudge`.
        predictions: Its predictions on the held-out frames.
        entry: Its record in `models/`, if it comes from an interrupted run.
    """

    kind: ModelKind
    detector: Detector
    verdict: Verdict
    original: Agreement | None
    agreement: Agreement | None
    rank: float
    predictions: list[Prediction]
    entry: ValidatedModel | None = None

    @property
    def is_preferred_outright(self) -> bool:
        """Whether it has passed, and is a distilled model, which a user wants for its speed."""
        return self.verdict.is_accepted and self.kind in DISTILLED_KINDS

    @property
    def has_gained(self) -> bool:
        """Whether its AP50 or flip consistency is above the original's."""
        return self.verdict.is_by_consistency or bool(
            self.original and self.agreement and self.agreement.ap50 > self.original.ap50
        )

    def save_rejected(self, directory: Path) -> None:
        """Save the model, with the reason for its rejection, below `directory`."""
        self.detector.save(directory / self.kind, replace=True)
        write_text(directory / self.kind / REASON_FILE_NAME, f"Rejected: {self.verdict.reason}.\n")


@dataclass(frozen=True)
class CandidateJudge:
    """Validates candidates on a user's held-out labels if there are any, or else on pseudo-labels.

    Attributes:
        pipeline: The run's pipeline.
        validator: The held-out frames, with pseudo-labels.
        label_validator: The held-out part of `--train-labels`.
        earlier_student: A model that has not been trained on that part, unlike the final student
            that continues from it. Its figures stand for the final student's.
    """

    pipeline: CameraPipeline
    validator: Validator
    label_validator: Validator | None
    earlier_student: Detector | None

    @property
    def can_decide(self) -> bool:
        return self.label_validator is not None or self.validator.has_enough_boxes

    @property
    def original(self) -> Agreement:
        """The original's agreement with the references that decide. It needs `can_decide`."""
        return (self.label_validator or self.validator).original

    def evaluate(
        self, detector: Detector, kind: ModelKind, extra_validator: Validator | None = None
    ) -> Candidate:
        """Validate `detector`. The frames of `extra_validator` join the held-out ones."""
        validator = self.validator.extend(extra_validator) if extra_validator else self.validator
        if validator.has_enough_boxes:
            task = self.pipeline.validate(detector, kind, validator)
            predictions, agreement, verdict = run_to_completion(task)
        else:
            predictions, agreement = self._predict(detector, self.validator), None
            verdict = Verdict(False, "there are too few objects for validation")
        predictions = predictions[: len(self.validator.references)]

        if self.label_validator:
            regression = ""
            if agreement and kind not in DISTILLED_KINDS:  # the labels lack the other classes
                labelled_classes = self.label_validator.adapted_classes
                others = find_missing_classes(validator.classes, labelled_classes)
                regression = validator.find_class_regression(agreement, others)
            candidate = self._evaluate_on_labels(detector, kind, self.label_validator, regression)
            return candidate._replace(predictions=predictions)
        if agreement is None:
            return Candidate(kind, detector, verdict, None, None, 0, predictions)
        rank = agreement.ap50
        if extra_validator:  # ranks are comparable only on the same frames
            rank = self.validator.score(predictions).ap50 if self.validator.has_enough_boxes else 0
        rank -= UNTRAINED_BIAS if kind == "corrected" else 0
        detector.score_threshold = agreement.score_threshold
        return Candidate(kind, detector, verdict, validator.original, agreement, rank, predictions)

    def _evaluate_on_labels(
        self, detector: Detector, kind: ModelKind, validator: Validator, regression: str
    ) -> Candidate:
        """Validate `detector` on the labels in `validator`. Any `regression` rejects it."""
        is_distilled = kind in DISTILLED_KINDS
        agreement = validator.score(self._predict(detector, validator))
        rank, detector.score_threshold = agreement.ap50, agreement.score_threshold
        verdict = validator.judge(agreement, is_distilled)
        if verdict.is_accepted and regression:
            verdict = Verdict(False, f"{verdict.reason}, but {regression}")
        if verdict.is_accepted and self.earlier_student and kind != "corrected":
            agreement = validator.score(self._predict(self.earlier_student, validator))
            agreement = agreement._replace(score_threshold=detector.score_threshold)
            verdict = validator.judge(agreement, is_distilled)
        return Candidate(kind, detector, verdict, validator.original, agreement, rank, [])

    def evaluate_interpolations(
        self, initial_model: Detector, student: Detector
    ) -> Candidate | None:
        """Return the first model between `student` and `initial_model` that passes, if any."""
        for fraction in INTERPOLATION_FRACTIONS:
            earlier = self.earlier_student
            earlier = interpolate_weights(initial_model, earlier, fraction) if earlier else None
            detector = interpolate_weights(initial_model, student, fraction)
            candidate = replace(self, earlier_student=earlier).evaluate(detector, "adapted")
            if candidate.verdict.is_accepted:
                reason = f"{candidate.verdict.reason}, with {fraction:.0%} of the trained change"
                return candidate._replace(verdict=candidate.verdict._replace(reason=reason))
        return None

    def _predict(self, detector: Detector, validator: Validator) -> list[Prediction]:
        return run_to_completion(self.pipeline.predict(detector, validator.frames))


def select_best_candidate(candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the highest-ranked of the accepted `candidates`, or None if there is none."""
    accepted = [candidate for candidate in candidates if candidate.verdict.is_accepted]
    return max(accepted, key=lambda candidate: candidate.rank, default=None)

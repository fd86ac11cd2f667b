"""The validation stage: the acceptance rule that `adapt` and `stream` share.

Models are compared by agreement with reference labels. That is not accuracy, because the references
lack the objects that neither the teacher nor the original model detects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vda.core.boxes import compute_iou_matrix
from vda.data.classes import find_class_indices
from vda.data.frames import Frame
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.flip_consistency import (
    DEFAULT_MARGIN,
    SCORE_EXPONENT,
    PredictionPair,
    compute_flip_consistency,
    compute_flip_stability,
)
from vda.detection.pseudo_labels.thresholds import compute_typical_score
from vda.detection.pseudo_labels.tta import match_predictions
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.video.agreement import Agreement, compute_agreement

# All values are empirical. AP is in percent.
MIN_BOX_COUNT = 10
MAX_NEW_OBJECT_IOU = 0.3  # of a box that only the original detects, with the teacher's objects
SATURATED_AP50 = 90.0
SKIP_TRAINING_AP50, SKIP_TRAINING_STABILITY = 96.0, 0.85
MIN_CLASS_POSITIONS = 8  # a class with fewer is reported, but is too noisy to decide
MIN_NEW_MODEL_TRACK_COUNT = 15  # untrained heads fail on new objects if they have seen fewer
MAX_EXTRA_DUPLICATES = 10.0  # per 100 objects
UNTRAINED_BIAS = 4.0  # the untrained candidate is the teacher, so the references favour it
ROLLBACK_MARGIN = 4.0  # so that a model just accepted is not rolled back on the next noisy clip


class Criteria(NamedTuple):
    """What a candidate must achieve, in points relative to the original.

    Attributes:
        min_gain: Of AP50. A negative value is a tolerated loss.
        min_gap_closed: The fraction of the original's distance from an AP50 of 100 to gain.
        max_ap_loss: Of AP, which reflects localization, overall and in each class.
        max_class_loss: Of AP50, in each class.
        covers_other_classes: Whether the limits also apply to the classes that are not adapted.
    """

    min_gain: float
    min_gap_closed: float
    max_ap_loss: float
    max_class_loss: float
    covers_other_classes: bool = False


# By whether the references are a user's labels, and whether the candidate is distilled. Pseudo-
# labels share the original's localization errors, so a student that corrects them loses AP.
CRITERIA = {
    (False, False): Criteria(
        min_gain=2, min_gap_closed=0.2, max_ap_loss=10, max_class_loss=5, covers_other_classes=True
    ),
    (False, True): Criteria(min_gain=-4, min_gap_closed=0, max_ap_loss=35, max_class_loss=20),
    (True, False): Criteria(min_gain=2, min_gap_closed=0.05, max_ap_loss=1, max_class_loss=5),
    (True, True): Criteria(min_gain=-2, min_gap_closed=0, max_ap_loss=10, max_class_loss=10),
}
# For a fine-tuned student that gains flip consistency, if `Validator.is_saturated`.
SATURATED_CRITERIA = Criteria(
    min_gain=-4, min_gap_closed=0, max_ap_loss=15, max_class_loss=5, covers_other_classes=True
)


class Comparison(NamedTuple):
    """One metric of the original and of the adapted model. None means not measured."""

    original: float | None = None
    adapted: float | None = None


class Verdict(NamedTuple):
    """Whether a candidate may replace the original, and the evidence as a clause."""

    is_accepted: bool
    reason: str
    is_by_consistency: bool = False  # whether a gain in flip consistency replaced one in agreement

    def require_tracks(self, track_count: int) -> "Verdict":
        """Reject a model whose heads were trained from scratch on too small a `track_count`."""
        if not self.is_accepted or track_count >= MIN_NEW_MODEL_TRACK_COUNT:
            return self
        return Verdict(
            False,
            f"it has seen only {track_count} objects, which recur in the held-out frames; "
            f"validating a new model needs {MIN_NEW_MODEL_TRACK_COUNT}",
        )


@dataclass(frozen=True)
class Validator:
    """Compares models with the original on frames that no student has been trained on.

    Attributes:
        references: The frames, with their reference labels.
        original_predictions: The original model's prediction on each of them.
        classes: The class names that all labels index.
        adapted_classes: The classes that must gain. The others must not lose.
        is_ground_truth: Whether `references` are a user's training labels.
        flipped_predictions: The original's predictions on the flipped frames, if it made any.
    """

    references: Sequence[PseudoLabeledFrame]
    original_predictions: Sequence[Prediction]
    classes: Sequence[str]
    adapted_classes: Sequence[str]
    is_ground_truth: bool = False
    flipped_predictions: Sequence[Prediction] = ()

    @property
    def frames(self) -> list[Frame]:
        return [Frame(frame.number, 0, frame.image) for frame in self.references]

    @property
    def has_enough_boxes(self) -> bool:
        """Whether the references suffice for `score` and `judge`."""
        labels = find_class_indices(self.adapted_classes, self.classes)
        return count_boxes(self.references, labels) >= MIN_BOX_COUNT

    @cached_property
    def original(self) -> Agreement:
        return self.score(self.original_predictions, self.flipped_predictions)

    @property
    def has_low_agreement(self) -> bool:
        """Whether the original's agreement alone calls for fine-tuning."""
        return self.original.ap50 < SKIP_TRAINING_AP50

    @property
    def is_saturated(self) -> bool:
        """Whether the original agrees too well with the references for a gain to show.

        The references then have only objects that it finds, and a better student may agree less.
        """
        return not self.is_ground_truth and self.original.ap50 >= SATURATED_AP50

    def select_frames(self, indices: Sequence[int]) -> Self:
        """Return a validator on the frames at `indices`."""
        return replace(
            self,
            references=[self.references[index] for index in indices],
            original_predictions=[self.original_predictions[index] for index in indices],
            flipped_predictions=(),
        )

    def extend(self, other: "Validator") -> Self:
        """Return a validator on these frames followed by those of `other`."""
        return replace(
            self,
            references=[*self.references, *other.references],
            original_predictions=[*self.original_predictions, *other.original_predictions],
            flipped_predictions=[*self.flipped_predictions, *other.flipped_predictions],
        )

    def score(
        self,
        predictions: Sequence[Prediction],
        flipped: Sequence[Prediction] = (),
        is_trained: bool = False,
    ) -> Agreement:
        """Return the agreement of a model.

        Args:
            predictions: Its prediction on each of `frames`.
            flipped: Those on the flipped frames, for the flip consistency. Optional.
            is_trained: Whether it has been trained on pseudo-labels. That raises all scores, which
                is no evidence of a gain, so they are scaled back to the original's level.
        """
        agreement = compute_agreement(
            predictions, self.references, self.classes, self.adapted_classes
        )
        if not flipped:
            return agreement
        scale = 1.0
        if is_trained:
            before, after = (
                compute_typical_score(self._select_adapted(rows))
                for rows in (self.original_predictions, predictions)
            )
            scale = min(1, before / after) ** SCORE_EXPONENT
        consistency = scale * compute_flip_consistency(self._pair(predictions, flipped))
        return agreement._replace(flip_consistency=consistency)

    def should_finetune(self) -> bool:
        """Return False if the original agrees with the references and is stable under flips."""
        pairs = self._pair(self.original_predictions, self.flipped_predictions)
        return self.has_low_agreement or compute_flip_stability(pairs) < SKIP_TRAINING_STABILITY

    def judge(self, candidate: Agreement, is_distilled: bool = False) -> Verdict:
        """Decide whether a trained model with the agreement `candidate` may replace the original.

        A model that `is_distilled` has only the adapted classes, and need not gain. If
        `is_saturated`, a gain in flip consistency can replace one in agreement.
        """
        verdict = self._judge_agreement(candidate, CRITERIA[self.is_ground_truth, is_distilled])
        if verdict.is_accepted or is_distilled or not self.is_saturated:
            return verdict
        if not (consistency := self._judge_consistency(candidate)):
            return verdict
        if not consistency.is_accepted:
            return Verdict(False, f"{verdict.reason}, and {consistency.reason}")
        is_accepted, reason, *_ = self._judge_agreement(candidate, SATURATED_CRITERIA)
        return Verdict(is_accepted, f"{consistency.reason}, and {reason}", is_by_consistency=True)

    def judge_untrained(self, candidate: Agreement) -> Verdict:
        """Decide whether a model that is adapted without training may replace the original.

        It is its own teacher, which inflates its agreement. So its flip consistency on these
        frames, which the search has not seen, must also exceed the original's.
        """
        verdict = self._judge_agreement(candidate, CRITERIA[self.is_ground_truth, False])
        consistency = self._judge_consistency(candidate)
        if verdict.is_accepted and consistency and not consistency.is_accepted:
            return Verdict(False, f"{verdict.reason}, but {consistency.reason}")
        return verdict

    def find_rollback_reason(
        self, serving: Agreement, is_distilled: bool, is_by_consistency: bool
    ) -> str:
        """Describe how the `serving` model is clearly worse than the original, or return "".

        `is_by_consistency` is that of the verdict that accepted it.
        """
        criteria = CRITERIA[self.is_ground_truth, is_distilled]
        if self.is_saturated and is_by_consistency:
            criteria = SATURATED_CRITERIA
        return self._find_regression(serving, criteria, ROLLBACK_MARGIN)

    def find_class_regression(
        self,
        candidate: Agreement,
        classes: Sequence[str],
        criteria: Criteria = CRITERIA[False, False],
        margin: float = 0,
    ) -> str:
        """Describe the first of `classes` on which `candidate` is worse, or return ""."""
        max_ap50_loss = criteria.max_class_loss + margin
        max_ap_loss = max(criteria.max_ap_loss + margin, max_ap50_loss)
        for name, before in self.original.by_class.items():
            if name in classes and before.position_count >= MIN_CLASS_POSITIONS:
                after = candidate.by_class[name]
                ap50_loss = _describe_loss(
                    f"AP50 for {name}", before.ap50, after.ap50, max_ap50_loss
                )
                ap_loss = _describe_loss(f"AP for {name}", before.ap, after.ap, max_ap_loss)
                if ap50_loss or ap_loss:
                    return ap50_loss or ap_loss
        return ""

    def _judge_agreement(self, candidate: Agreement, criteria: Criteria) -> Verdict:
        original = self.original
        metric = "AP50 on held-out labels" if self.is_ground_truth else "agreement"
        change = f"{metric} went from {original.ap50:.0f}% to {candidate.ap50:.0f}%"
        required = original.ap50 + criteria.min_gain
        if criteria.min_gap_closed:
            required = max(
                required, np.interp(criteria.min_gap_closed, [0, 1], [original.ap50, 100])
            )
        if candidate.ap50 < required or not candidate.ap50:
            limit = f"below the required {max(1, required):.1f}%" if required <= 100 else "no gain"
            return Verdict(False, f"{change}, {limit}")
        if regression := self._find_regression(candidate, criteria):
            return Verdict(False, f"{change}, but {regression}")
        return Verdict(True, change)

    def _judge_consistency(self, candidate: Agreement) -> Verdict | None:
        """Return whether `candidate` gains flip consistency, or None if that was not measured."""
        before, after = self.original.flip_consistency, candidate.flip_consistency
        if before is None or after is None:
            return None
        has_gained = after > DEFAULT_MARGIN * before
        change = f"from {before:.2f} to {'' if has_gained else 'only '}{after:.2f}"
        return Verdict(has_gained, f"flip consistency went {change}")

    def _find_regression(self, candidate: Agreement, criteria: Criteria, margin: float = 0) -> str:
        """Describe how `candidate` is worse than the original, with `margin` on each tolerance."""
        original = self.original
        if candidate.duplicates > original.duplicates + MAX_EXTRA_DUPLICATES + margin:
            return (
                f"duplicate boxes rose from {original.duplicates:.0f} to "
                f"{candidate.duplicates:.0f} per 100 objects"
            )
        classes = self.classes if criteria.covers_other_classes else self.adapted_classes
        max_ap50_loss = max(0, -criteria.min_gain)
        return (
            _describe_loss("agreement", original.ap50, candidate.ap50, max_ap50_loss + margin)
            or _describe_loss("AP", original.ap, candidate.ap, criteria.max_ap_loss + margin)
            or self.find_class_regression(candidate, classes, criteria, margin)
        )

    def _select_adapted(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        return [row.relabel(self.classes, self.adapted_classes) for row in predictions]

    def _pair(
        self, predictions: Sequence[Prediction], flipped: Sequence[Prediction]
    ) -> list[PredictionPair]:
        return [*zip(self._select_adapted(predictions), self._select_adapted(flipped), strict=True)]


def _describe_loss(metric: str, before: float, after: float, max_loss: float) -> str:
    return f"{metric} fell from {before:.0f}% to {after:.0f}%" if after < before - max_loss else ""


def merge_original_detections(
    frame: PseudoLabeledFrame, prediction: Prediction, flipped: Prediction, min_score: float
) -> PseudoLabeledFrame:
    """Return reference labels that favour neither the teacher nor the original model.

    A box that the original detects both with and without a flip is averaged into the teacher's
    object at that position, or else becomes a new object. So the references keep the objects that
    the teacher has lost.

    Args:
        frame: The teacher's pseudo-labels.
        prediction: The original's detections on `frame`.
        flipped: Those on the flipped image, mapped back. Their coordinates are the ones used, so
            that the original is not scored against its own output.
        min_score: The score that a box needs in both.
    """
    rows, flipped_rows, _ = match_predictions(prediction, flipped)
    scores = np.minimum(prediction.scores[rows], flipped.scores[flipped_rows])
    confirmed = flipped.select(flipped_rows[scores >= min_score])
    teacher_boxes = Prediction(frame.boxes, frame.labels, np.ones(len(frame.boxes)))
    teacher_rows, confirmed_rows, _ = match_predictions(teacher_boxes, confirmed)
    boxes = frame.boxes.copy()
    boxes[teacher_rows] = (boxes[teacher_rows] + confirmed.boxes[confirmed_rows]) / 2

    iou = compute_iou_matrix(confirmed.boxes, frame.boxes)
    is_new = (iou * (confirmed.labels[:, None] == frame.labels)).max(
        1, initial=0
    ) < MAX_NEW_OBJECT_IOU
    return frame._replace(boxes=boxes).extend(confirmed.boxes[is_new], confirmed.labels[is_new])


def count_boxes(frames: Sequence[PseudoLabeledFrame], labels: Sequence[int]) -> int:
    """Count the objects in `frames` whose class index is in `labels`."""
    return sum(int(np.isin(frame.labels, labels).sum()) for frame in frames)


def count_tracks(frames: Sequence[PseudoLabeledFrame], labels: Sequence[int]) -> int:
    """Count the tracks with `labels` in `frames` that were generated together, by unique rank."""
    return len(
        {rank for frame in frames for rank in frame.track_ranks[np.isin(frame.labels, labels)]}
    )

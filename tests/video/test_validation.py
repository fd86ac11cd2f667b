"""Agreement with reference labels, and the acceptance rule."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.cameras import SCENE, STATIC_BOX, make_prediction
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.video.agreement import find_best_f1_threshold
from vda.video.validation import Validator, merge_original_detections

FRAME_COUNT = 10


def get_boxes(index):
    """Return a car and a person, whose positions differ in every frame."""
    return np.array(
        [[25 * index, 0, 25 * index + 20, 40], [25 * index, 60, 25 * index + 20, 100.0]]
    )


REFERENCES = [
    PseudoLabeledFrame(index + 1, SCENE, get_boxes(index), np.arange(2), np.ones(2))
    for index in range(FRAME_COUNT)
]


def predict(car_count=FRAME_COUNT, person_count=FRAME_COUNT, shift=0):
    """Detect each class in its first frames, `shift` pixels too low."""
    return [
        Prediction(
            get_boxes(index) + np.array([0, shift, 0, shift]), np.arange(2), np.full(2, 0.9)
        ).select(index < np.array([car_count, person_count]))
        for index in range(FRAME_COUNT)
    ]


def judge(original, candidate, is_distilled=False):
    validator = Validator(REFERENCES, original, ["car", "person"], ["car"])
    return validator.judge(validator.score(candidate), is_distilled)


def test_agreement_is_ap_of_adapted_classes():
    validator = Validator(REFERENCES, predict(5), ["car", "person"], ["car"])
    expected = 100 * 51 / 101  # a recall of 0.5 reaches 51 of COCO's 101 recall thresholds
    assert validator.original.ap50 == validator.original.ap == pytest.approx(expected, abs=0.05)
    assert validator.original.by_class["person"] == (100, 100, 10, 10)
    assert validator.has_enough_boxes and not validator.select_frames([0, 1]).has_enough_boxes


@pytest.mark.parametrize(
    ("original", "candidate", "is_distilled", "expected_reason"),
    [
        (predict(5), predict(), False, None),
        (predict(5), predict(5), False, "below the required"),
        (predict(5), predict(person_count=7), False, "AP50 for person fell"),
        (predict(7), predict(shift=10), False, "AP fell"),
        (predict(), predict(person_count=0), True, None),
        (predict(), predict(8), True, "below the required"),
        (predict(0), predict(0), True, "below the required"),
    ],
)
def test_acceptance_rule(original, candidate, is_distilled, expected_reason):
    verdict = judge(original, candidate, is_distilled)
    assert verdict.is_accepted == (expected_reason is None)
    assert (expected_reason or "") in verdict.reason


def test_duplicates_reject_a_model_with_higher_ap50():
    candidate = predict()
    for index in range(2):  # parts of a car that outscore the other cars
        part = make_prediction((get_boxes(index)[0] - [0, 0, 0, 25], 0.95))
        candidate[index] = Prediction.concatenate([candidate[index], part])
    assert "duplicate boxes rose from 0 to 20" in judge(predict(2), candidate).reason


def test_static_object_of_another_class_cannot_reject_a_model():
    references = [frame.select([0]).extend([STATIC_BOX], [1]) for frame in REFERENCES]
    parked = Prediction.from_lists(STATIC_BOX, [1], [0.8])
    original = [Prediction.concatenate([row, parked]) for row in predict(5, 0)]
    validator = Validator(references, original, ["car", "person"], ["car"])
    agreement = validator.score(predict(person_count=0))
    assert agreement.by_class["person"] == (0, 0, 10, 1) and validator.judge(agreement).is_accepted


def test_threshold_maximizes_f1():
    rng = np.random.default_rng(0)
    scores = rng.permutation(np.linspace(0.1, 0.9, 60))
    is_true = rng.random(60) < scores

    def compute_f1(threshold):
        return 2 * is_true[scores >= threshold].sum() / ((scores >= threshold).sum() + 40)

    threshold = find_best_f1_threshold(scores, is_true, ~is_true, 40)
    assert compute_f1(threshold) == max(map(compute_f1, scores))


def test_references_include_only_the_originals_stable_detections():
    frame, (car, _) = REFERENCES[0].select([0]), get_boxes(0)
    prediction = make_prediction((car, 0.9), (STATIC_BOX, 0.9), ([100, 0, 120, 40], 0.9))
    flipped = make_prediction((car + 2, 0.9), (STATIC_BOX, 0.9))
    merged = merge_original_detections(frame, prediction, flipped, min_score=0.8)
    np.testing.assert_allclose(merged.boxes, [car + 1, STATIC_BOX])


def create_saturated_validator(score=0.9):
    """The original finds every object, but only the first six cars after a flip."""
    original, flipped = (rescore(rows, score) for rows in (predict(), predict(6)))
    return Validator(REFERENCES, original, ["car", "person"], ["car"], flipped_predictions=flipped)


def rescore(predictions, score):
    return [row._replace(scores=np.full(len(row.scores), score)) for row in predictions]


@pytest.mark.parametrize(
    ("candidate", "flipped", "expected_reason"),
    [
        (predict(), predict(), None),
        (predict(), predict(6), "no gain, and flip consistency went from 0.30 to only 0.30"),
        (predict(9), predict(9), "below the required 96.0%"),
        (predict(person_count=8), predict(), "AP50 for person fell"),
        (predict(shift=8), predict(shift=8), "AP fell"),
    ],
)
def test_flip_consistency_decides_if_agreement_is_saturated(candidate, flipped, expected_reason):
    validator = create_saturated_validator()
    verdict = validator.judge(validator.score(candidate, flipped, is_trained=True))
    assert verdict.is_accepted == (expected_reason is None)
    assert (expected_reason or "flip consistency went from 0.30 to 0.66") in verdict.reason


def test_higher_scores_alone_are_no_gain_for_a_trained_model():
    validator = create_saturated_validator(score=0.6)
    student = validator.score(predict(), predict(6), is_trained=True)
    assert student.flip_consistency == pytest.approx(validator.original.flip_consistency)
    assert not validator.judge(student).is_accepted


def test_flip_consistency_cannot_replace_a_measurable_gain():
    classes = ["car", "person"], ["car"]
    validator = Validator(REFERENCES, predict(7), *classes, flipped_predictions=predict(2))
    assert not validator.judge(validator.score(predict(7), predict(7), is_trained=True)).is_accepted


def test_only_an_unstable_original_is_trained_if_agreement_is_saturated():
    unstable = create_saturated_validator()
    assert unstable.should_finetune()
    assert not replace(unstable, flipped_predictions=predict()).should_finetune()


def test_wider_rollback_limits_apply_only_to_a_model_accepted_on_flip_consistency():
    validator = create_saturated_validator()
    serving = validator.original._replace(ap50=94)
    assert "fell from 100% to 94%" in validator.find_rollback_reason(serving, False, False)
    assert not validator.find_rollback_reason(serving, False, True)

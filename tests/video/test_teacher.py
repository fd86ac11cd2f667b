"""The teacher's views, and the fusion of their predictions."""

import numpy as np

from tests.helpers.cameras import STATIC_BOX, get_moving_box, make_prediction
from vda.core.boxes import compute_iou_matrix
from vda.data.images import read_image
from vda.detection.detectors import load_detector
from vda.detection.pseudo_labels.flip_consistency import compute_flip_consistency
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.detection.pseudo_labels.tta import fuse_boxes
from vda.video.input_adaptation import IDENTITY, InputAdaptation
from vda.video.teacher import TeacherView, list_ensemble_adaptations, merge_teachers


def test_view_predictions_are_in_original_coordinates(trained_run, toy_data):
    detector, ious, consistency_gains = load_detector(trained_run), [], []
    view = TeacherView.create(detector, InputAdaptation(denoised=True, scale=1.2), [], 1)
    for image in map(read_image, sorted(toy_data.glob("clear/val/images/*.jpg"))[:7]):
        [expected], actual = detector.predict([image]), view.predict(image, flipped=True)
        confident_boxes = expected.boxes[expected.scores > 0.5]
        ious.extend(compute_iou_matrix(actual.boxes[:2], confident_boxes).max(1))
        consistency_gains.append(
            compute_flip_consistency([(expected, actual)])
            - compute_flip_consistency([(expected, make_prediction())])
        )
    # Medians, because this briefly trained model mislocates some objects in the view.
    assert np.median(ious) > 0.6 and np.median(consistency_gains) > 0


def test_ensemble_omits_adaptations_that_the_search_scored_low():
    smaller, larger = InputAdaptation(scale=0.7), InputAdaptation(scale=1.4)
    denoised = InputAdaptation(denoised=True)
    assert list_ensemble_adaptations({IDENTITY: 2, smaller: 1, larger: 1.9}) == [IDENTITY, larger]
    assert list_ensemble_adaptations({IDENTITY: 2, denoised: 3}) == [denoised, IDENTITY]


def test_other_teacher_adds_its_objects_on_the_first_teachers_score_scale():
    box = get_moving_box(1)
    first, other = make_prediction((box, 0.999)), make_prediction((STATIC_BOX, 0.6), (box, 0.55))
    [merged] = merge_teachers([first], [other])
    np.testing.assert_allclose(merged.boxes, [box, STATIC_BOX])
    assert merged.scores[0] == 0.999
    assert merged.scores[1] > TrackThresholds.from_predictions([first]).accept > 0.9


def test_fusion_averages_boxes_and_counts_miss_as_zero():
    box = get_moving_box(1)
    first, second = make_prediction((box, 0.9), (STATIC_BOX, 0.8)), make_prediction((box + 2, 0.3))
    fused = fuse_boxes([first, second])
    np.testing.assert_allclose(fused.boxes, [box + 0.5, STATIC_BOX])
    np.testing.assert_allclose(fused.scores, [0.6, 0.4])

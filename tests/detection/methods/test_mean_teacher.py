"""Mean teacher, compared with reference implementations of its hard and soft losses."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.detection.methods.fake_batches import FAKE_DETECTOR
from tests.helpers.support import random_batch, tiny_detector
from vda.data.batches import IGNORE_LABEL, PADDING_LABEL, Detections
from vda.detection.methods.base import Batch
from vda.detection.methods.mean_teacher import MeanTeacherOptions
from vda.detection.pseudo_labels.thresholds import threshold_detections
from vda.errors import UserError


def run_mean_teacher_step(label_type):
    """Return one step's losses and inputs, and reset the RNG to its state before the step."""
    student, teacher = tiny_detector().eval(), tiny_detector().eval()
    (strong_images, _), (weak_images, _) = random_batch(), random_batch()
    with torch.no_grad():
        # Without this, the untrained teacher predicts only background.
        classifier = teacher.model.roi_heads.box_predictor.cls_score
        classifier.bias.zero_()
        classifier.weight.normal_()
        detections = teacher.detect(teacher.encode(weak_images))
    threshold = detections.scores[0, 3].item()
    options = MeanTeacherOptions(
        labels=label_type, threshold=threshold, ignore_threshold=1, mask_share=0
    )
    target = Batch(student, weak_images, lambda _: strong_images)
    torch.manual_seed(1)
    losses = options.build(student)(None, target, teacher)
    sum(losses.values()).backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())
    torch.manual_seed(1)
    return SimpleNamespace(
        losses=losses,
        student=student,
        teacher=teacher,
        strong_images=strong_images,
        weak_images=weak_images,
        pseudo_labels=threshold_detections(detections, threshold, 1),
    )


def test_thresholds_split_detections_into_labels_ignore_regions_and_padding():
    scores = torch.tensor([[0.9, 0.5, 0.1], [0.2, 0, 0]])
    labels = torch.tensor([[1, 0, 0], [1, PADDING_LABEL, PADDING_LABEL]])
    detections = Detections(torch.rand(2, 3, 4), labels, scores)
    expected = [[1, IGNORE_LABEL], [PADDING_LABEL, PADDING_LABEL]]
    assert threshold_detections(detections, 0.8, 0.3).labels.tolist() == expected
    assert threshold_detections(detections, 0, 0).labels.tolist() == labels.tolist()


def test_hard_labels_train_strong_view_on_weak_view_detections():
    step = run_mean_teacher_step("hard")
    expected = step.student.losses(step.student.encode(step.strong_images), step.pseudo_labels)
    torch.testing.assert_close(step.losses, expected)


def test_soft_label_losses_match_reference():
    step = run_mean_teacher_step("soft")
    student_features = step.student.encode(step.strong_images)
    anchors, proposals = samples = step.student.label_and_sample(
        student_features, step.pseudo_labels
    )
    student = step.student.compute_stage_outputs(student_features, samples)
    teacher = step.teacher.compute_stage_outputs(step.teacher.encode(step.weak_images), samples)

    teacher_objectness = teacher.objectness[anchors.valid_mask].sigmoid()
    student_objectness = student.objectness[anchors.valid_mask].sigmoid()
    student_logits = student.class_logits[proposals.valid_mask]
    teacher_logits = teacher.class_logits[proposals.valid_mask]
    delta_errors = (student.box_deltas - teacher.box_deltas)[proposals.valid_mask]
    box_errors = [
        errors[label - 1].abs().sum()
        for errors, label in zip(delta_errors, teacher_logits.argmax(1), strict=True)
        if label > 0
    ]
    expected = {
        "objectness": -(
            teacher_objectness * student_objectness.log()
            + (1 - teacher_objectness) * (1 - student_objectness).log()
        ).mean(),
        "rpn_box": F.l1_loss(
            student.anchor_deltas[anchors.positive], teacher.anchor_deltas[anchors.positive]
        ),
        "class": F.cross_entropy(student_logits, teacher_logits.softmax(1)),
        "box": sum(box_errors) / len(student_logits),
    }
    assert box_errors
    torch.testing.assert_close(step.losses, expected)


def test_soft_labels_reject_one_stage_detector_before_training():
    with pytest.raises(UserError, match="two-stage"):
        MeanTeacherOptions(labels="soft").build(FAKE_DETECTOR)

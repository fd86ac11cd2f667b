"""Mean teacher (Tarvainen and Valpola 2017), with ALDI's soft distillation (Kay et al.)."""

from typing import Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor

from vda.data.augmentation.photometric import apply_block_mask
from vda.detection.detectors.base import Detector, Samples, StageOutputs, TwoStageDetector
from vda.detection.methods.base import Batch, Method, MethodOptions, SourceBatch
from vda.detection.pseudo_labels.thresholds import threshold_detections
from vda.errors import UserError
from vda.options import Fraction01


class MeanTeacherOptions(MethodOptions):
    """ADAPT.MEAN_TEACHER. docs/methods.md describes the keys."""

    labels: Literal["hard", "soft"] = "hard"
    threshold: Fraction01 = 0.8
    ignore_threshold: Fraction01 = 0.3
    mask_share: Fraction01 = 0.3
    mask_block: PositiveInt = 16

    @model_validator(mode="after")
    def _check_upper_bounds(self) -> Self:
        """A value of 1 would leave no pseudo-label or no visible pixel to learn from."""
        if self.threshold == 1 or self.mask_share == 1:
            raise ValueError("THRESHOLD and MASK_SHARE must be below 1")
        return self

    def build(self, detector: Detector) -> Method:
        if self.labels == "soft" and not isinstance(detector, TwoStageDetector):
            raise UserError("ADAPT.MEAN_TEACHER.LABELS soft needs a two-stage detector")
        return MeanTeacher(self)


class MeanTeacher(Method):
    """The EMA teacher pseudo-labels weakly augmented target images in every step.

    The student trains on strongly augmented and masked copies. With hard labels, confident
    detections are its ground truth. With soft labels, they only determine which anchors and
    proposals are sampled, and the student matches the teacher's outputs on those.

    Departure from the papers: low-confidence detections become ignore regions, so that an object
    that the teacher scores below the threshold is not trained as background.
    """

    reads_source = False

    def __init__(self, options: MeanTeacherOptions) -> None:
        super().__init__()
        self.options = options
        self.last_statistics: dict[str, Tensor] = {}

    def forward(self, source: SourceBatch, target: Batch, teacher: Detector) -> dict[str, Tensor]:
        options = self.options
        with torch.no_grad():
            teacher_features = teacher.encode(target.weak_images)
            detections = teacher.detect(teacher_features)
        pseudo_labels = threshold_detections(
            detections, options.threshold, options.ignore_threshold
        )
        label_counts = (pseudo_labels.labels >= 0).sum(1)
        self.last_statistics = {"pseudo_labels_per_image": label_counts.float().mean()}

        if options.mask_share:
            masked_images = apply_block_mask(target.images, options.mask_share, options.mask_block)
            student_features = target.student.encode(masked_images)
        else:
            student_features = target.features
        if options.labels == "hard":
            return target.student.losses(student_features, pseudo_labels)

        student = cast(TwoStageDetector, target.student)
        teacher = cast(TwoStageDetector, teacher)
        samples = student.label_and_sample(student_features, pseudo_labels)
        with torch.no_grad():
            teacher_outputs = teacher.compute_stage_outputs(teacher_features, samples)
        student_outputs = student.compute_stage_outputs(student_features, samples)
        return compute_distillation_losses(student_outputs, teacher_outputs, samples)

    def get_statistics(self) -> dict[str, Tensor]:
        return self.last_statistics


def compute_distillation_losses(
    student: StageOutputs, teacher: StageOutputs, samples: Samples
) -> dict[str, Tensor]:
    """Return the RPN and box-head losses of the `student` outputs against the `teacher` outputs.

    Scores use cross-entropy against the teacher's probabilities. Box deltas use L1, on positive
    anchors and on proposals that the teacher classifies as foreground.

    Args:
        student: The student's outputs on `samples`.
        teacher: The teacher's outputs on `samples`, without gradients.
        samples: The sampled anchors and proposals.
    """
    anchors, proposals = samples
    objectness_losses = F.binary_cross_entropy_with_logits(
        student.objectness, teacher.objectness.sigmoid(), reduction="none"
    )
    anchor_errors = (student.anchor_deltas - teacher.anchor_deltas).abs().mean(2)
    class_losses = -(teacher.class_logits.softmax(2) * student.class_logits.log_softmax(2)).sum(2)
    teacher_labels = teacher.class_logits.argmax(2, keepdim=True)  # 0 is the background
    box_errors_per_class = (student.box_deltas - teacher.box_deltas).abs().sum(3)
    box_errors = box_errors_per_class.take_along_dim((teacher_labels - 1).clamp(min=0), 2)
    return {
        "objectness": anchors.reduce_loss(objectness_losses),
        "rpn_box": (anchor_errors * anchors.positive).sum() / anchors.positive.sum().clamp(min=1),
        "class": proposals.reduce_loss(class_losses),
        "box": proposals.reduce_loss((box_errors * (teacher_labels > 0))[..., 0]),
    }

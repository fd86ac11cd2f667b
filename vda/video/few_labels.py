"""How `adapt` divides a user's few labels among the input search, training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vda.core.boxes import compute_iou_matrix
from vda.core.subsampling import get_uniform_indices
from vda.data.classes import find_class_indices
from vda.data.frames import Frame
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.flip_consistency import PredictionPair
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.video.agreement import compute_agreement
from vda.video.compute_budget import run_to_completion
from vda.video.pipeline import CameraPipeline
from vda.video.train_labels import TrainLabels
from vda.video.validation import MAX_NEW_OBJECT_IOU, MIN_CLASS_POSITIONS, Validator, count_boxes

# Empirical: one in so many labelled frames is held out, by the first period with enough boxes.
HELD_OUT_PERIODS = 5, 4, 3, 2
MIN_HELD_OUT_BOXES = 8


@dataclass(frozen=True)
class LabelSplit:
    """A user's labels, with labels that index the pipeline's classes.

    Attributes:
        frames: All labelled frames. Objects of unlabelled classes come from the original model.
        training: Those that are not held out.
        probes: Those of `training` for the input search.
        validator: The held-out ones.
        has_other_classes: Whether the original detects classes that a student must preserve.
    """

    frames: list[PseudoLabeledFrame]
    training: list[PseudoLabeledFrame]
    probes: list[PseudoLabeledFrame]
    validator: Validator
    has_other_classes: bool

    @classmethod
    def create(cls, labels: TrainLabels, pipeline: CameraPipeline, probe_count: int) -> Self:
        """Split `labels`, and run the original model on them."""
        label_map = np.array(find_class_indices(labels.classes, pipeline.classes))
        frames = [
            frame._replace(
                labels=np.where(frame.labels < 0, frame.labels, label_map[frame.labels.clip(0)])
            )
            for frame in labels.frames
        ]
        occupied = [index for index, frame in enumerate(frames) if (frame.labels >= 0).any()]
        for period in HELD_OUT_PERIODS:
            held_out = occupied[period // 2 :: period]
            box_count = count_boxes([frames[index] for index in held_out], label_map.tolist())
            if box_count >= MIN_HELD_OUT_BOXES:
                break

        images = [Frame(frame.number, 0, frame.image) for frame in frames]
        predictions = run_to_completion(pipeline.predict(pipeline.original, images))
        min_score = TrackThresholds.from_predictions(predictions).accept
        frames = [
            _add_unlabelled_classes(frame, prediction, label_map, min_score)
            for frame, prediction in zip(frames, predictions, strict=True)
        ]
        classes = [pipeline.classes[label] for label in label_map]
        validator = Validator(frames, predictions, pipeline.classes, classes, is_ground_truth=True)
        training = [frame for index, frame in enumerate(frames) if index not in held_out]
        probes = [frames[index] for index in occupied if index not in held_out]
        probes = [probes[index] for index in get_uniform_indices(len(probes), probe_count)]
        other_labels = np.delete(np.arange(len(pipeline.classes)), pipeline.adapted_labels).tolist()
        has_other_classes = count_boxes(frames, other_labels) >= MIN_CLASS_POSITIONS
        has_other_classes &= not pipeline.options.is_distillation
        return cls(frames, training, probes, validator.select_frames(held_out), has_other_classes)

    def score_probes(self, pairs: Sequence[PredictionPair]) -> float:
        """Return the AP50, from 0 to 1, of the predictions on the first of `probes`."""
        frames, validator = self.probes[: len(pairs)], self.validator
        predictions = [prediction for column in zip(*pairs, strict=True) for prediction in column]
        classes = validator.classes, validator.adapted_classes
        return compute_agreement(predictions, frames * 2, *classes).ap50 / 100

    def accepts(self, student: Detector, pipeline: CameraPipeline) -> bool:
        """Return whether `student`, which has been trained on `training`, passes validation."""
        predictions = run_to_completion(pipeline.predict(student, self.validator.frames))
        agreement = self.validator.score(predictions)
        return self.validator.judge(agreement, pipeline.options.is_distillation).is_accepted


def _add_unlabelled_classes(
    frame: PseudoLabeledFrame, prediction: Prediction, labelled: np.ndarray, min_score: float
) -> PseudoLabeledFrame:
    """Add the confident detections of the classes not in `labelled`, away from labelled boxes."""
    iou = compute_iou_matrix(prediction.boxes, frame.boxes).max(1, initial=0)
    is_added = ~np.isin(prediction.labels, labelled) & (prediction.scores >= min_score)
    boxes, labels, _ = prediction.select(is_added & (iou < MAX_NEW_OBJECT_IOU))
    return frame.extend(boxes, labels)

"""Interpolate between a fine-tuned model and its start (WiSE-FT, Wortsman et al. 2022)."""

import copy

import torch

from vda.data.classes import find_missing_classes
from vda.detection.detectors.base import Detector


@torch.no_grad()
def interpolate_weights(initial_model: Detector, student: Detector, fraction: float) -> Detector:
    """Return a copy of `student` that keeps `fraction` of its change from `initial_model`.

    The outputs of classes that `initial_model` lacks keep all of their weights.
    """
    start = copy.deepcopy(initial_model)
    if new_classes := find_missing_classes(student.outputs.all_classes, start.outputs.all_classes):
        start.set_classes(new_classes, keep_others=True)
        new_rows = zip(
            start.get_class_rows(new_classes), student.get_class_rows(new_classes), strict=True
        )
        for start_rows, student_rows in new_rows:
            start_rows.copy_(student_rows)
    interpolated, start_state = copy.deepcopy(student), start.state_dict()
    interpolated.load_state_dict(
        {
            key: start_state[key].lerp(value, fraction) if value.is_floating_point() else value
            for key, value in student.state_dict().items()
        }
    )
    return interpolated

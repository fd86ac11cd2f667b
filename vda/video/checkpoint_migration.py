"""The checkpoint of an interrupted `adapt` of format version 1, from whose weights a run continues.

That version spent its budget differently, so its step count and optimizer state do not carry over.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vda.detection.detectors.base import Detector
from vda.engine.checkpoint import load_checkpoint
from vda.errors import convert_to_user_error
from vda.video.contrast import ContrastNormalization
from vda.video.input_adaptation import InputAdaptation

STUDENT_PREFIX = "student."


def get_version_1_adaptation(progress: Mapping[str, Any]) -> InputAdaptation | None:
    """Return the adaptation that a student was trained with, if `progress` is of version 1."""
    if "correction" not in progress:
        return None
    gain, offsets = progress["correction"]
    return InputAdaptation(contrast=ContrastNormalization(gain, tuple(offsets)))


def load_student_weights(student: Detector, checkpoint: Path) -> None:
    """Load the student's weights in `checkpoint` into `student`."""
    weights = {
        key.removeprefix(STUDENT_PREFIX): value
        for key, value in load_checkpoint(checkpoint)["objective"].items()
        if key.startswith(STUDENT_PREFIX)
    }
    with convert_to_user_error(checkpoint, "does not fit this model", RuntimeError):
        student.load_state_dict(weights)

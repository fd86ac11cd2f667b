"""`CameraOptions`, and its form in run.yaml."""

from pathlib import Path

import pytest

from vda.video.config import CameraOptions


@pytest.mark.parametrize(("command", "frames"), [("adapt", "3:18:5"), ("stream", "3::5")])
def test_stored_options_omit_runtime_fields_and_round_trip(command, frames):
    options = CameraOptions(
        command=command, frames=range(3, 21, 5), labels=Path("gt.txt"), resume=True
    )
    stored = options.model_dump(mode="json")
    assert " ".join(stored) == (
        "COMMAND MODEL WEIGHTS INPUT CLASSES FRAMES COMPACT RECIPE CLASS_NAMES "
        "TEACHERS STUDENT TRAIN_LABELS IGNORED_REGIONS FRAME_RATE"
    )
    assert stored["FRAMES"] == frames
    assert CameraOptions.model_validate(stored).model_dump(mode="json") == stored

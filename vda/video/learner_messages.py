"""What a `ModelSelector` and its `OnlineLearner` exchange, possibly between two processes."""

from pathlib import Path
from typing import NamedTuple, Protocol

from vda.data.frames import Frame
from vda.data.regions import IgnoredRegions
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.video.agreement import Agreement
from vda.video.config import CameraOptions
from vda.video.input_adaptation import InputAdaptation
from vda.video.validated_models import ValidatedModel


class Restart(NamedTuple):
    """Tells a learner that the appearance or the serving model has changed without it."""

    entry: ValidatedModel | None = None  # None if the original serves
    detector: Detector | None = None
    discards_student: bool = False


class RoundRequest(NamedTuple):
    """The input of one round. It replaces any round in progress."""

    options: CameraOptions
    frame_rate: float  # the source's nominal frames per second
    regions: IgnoredRegions
    restart: Restart | None
    clip: list[tuple[Frame, Prediction]]  # with the serving model's predictions
    background_frames: list[Frame]
    retained_models: list[tuple[ValidatedModel, Path]]  # the nearest in appearance first


class LearnerEvent(NamedTuple):
    """An entry for a camera's history, and any change of the serving model that it describes."""

    description: str
    changes_model: bool = False
    entry: ValidatedModel | None = None  # the model to serve; None is the original
    detector: Detector | None = None  # set if `entry` is new, and has yet to be saved


class StepResult(NamedTuple):
    """The outcome of one step of a round."""

    cost: float  # in reference seconds
    is_round_complete: bool
    is_training: bool  # whether a student has been trained in this round
    events: list[LearnerEvent]
    agreements: tuple[Agreement | None, Agreement | None]  # the original's and the adapted model's
    view_scores: dict[InputAdaptation, float]  # of the latest `InputSearch`


class LearnerHost(Protocol):
    """Holds one learner for each camera, which a number identifies."""

    def run_step(self, camera_id: int, request: RoundRequest | None) -> StepResult:
        """Run the next step of the camera's round, or the first step of `request`."""

    def suspend(self, camera_id: int) -> None:
        """Free most of the memory of the camera's learner, until its next round."""

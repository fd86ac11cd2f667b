"""What running cameras report, and the controls that they offer, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from vda.data.images import ImageArray
from vda.video.tracked_detections import TrackedDetections

# "waiting" is a file whose turn has not come, and "stalled" a live source without recent frames.
CameraState = Literal["connecting", "waiting", "running", "stalled", "finished", "failed"]
# "off" is --no-adapt, and "idle" a camera that waits for its turn or for frames.
LearningState = Literal["off", "paused", "idle", "active"]


@dataclass(frozen=True, kw_only=True)
class CameraStatus:
    """A snapshot of one camera.

    Attributes:
        name: The name of its directory in `cameras/`.
        input: Its source, without credentials.
        state: Whether it delivers frames.
        error: Why it is not running, without credentials, or "".
        frames: The count of processed frames.
        dropped: The count of frames that were skipped because they were late or corrupt.
        frame_rate: Processed frames per second, over the last few seconds.
        latency_p50: The median seconds from a frame's decoding to its rows, over recent frames.
        latency_p95: The 95th percentile of the same.
        drift: The distance from its reference appearance. A lasting 1 is a change.
        learning: What its adaptation is doing.
        serving_model: The name of the serving model in `models/`, or None for the original.
        models: The result of `ValidatedModels.summarize`.
        events: Its history, oldest first. Each has `frame`, `what` and, if live, a Unix `time`.
    """

    name: str
    input: str
    state: CameraState
    error: str = ""
    frames: int = 0
    dropped: int = 0
    frame_rate: float = 0.0
    latency_p50: float | None = None
    latency_p95: float | None = None
    drift: float = 0.0
    learning: LearningState = "off"
    serving_model: str | None = None
    models: Sequence[dict[str, Any]] = field(default_factory=list)
    events: Sequence[dict[str, Any]] = field(default_factory=list)


class FrameResult(NamedTuple):
    """The detections of one frame, as they are written."""

    camera: str
    number: int
    seconds: float  # the frame's timestamp in its source
    unix_time: float | None  # when a live frame was decoded
    size: tuple[int, int]  # width and height
    detections: TrackedDetections
    latency: float | None = None  # seconds from decoding to the rows


class Preview(NamedTuple):
    """A camera's latest frame. `image` may be smaller than `result.size`, which the boxes use."""

    image: ImageArray
    result: FrameResult
    score_threshold: float  # the lowest score to draw


class CameraController(Protocol):
    """A group of running cameras. Any thread may call it. An unknown `name` raises KeyError."""

    def list_statuses(self) -> list[CameraStatus]:
        """Return the status of every camera, in the order of the inputs."""

    def get_preview(self, name: str) -> Preview | None:
        """Return the latest frame of the camera `name`, or None before its first."""

    def list_results(self, cursor: Any = None) -> tuple[list[FrameResult], Any]:
        """Return the results after `cursor`, and the next cursor, without blocking.

        None starts at the present. Only recent results are kept, so a slow reader misses some.
        """

    def set_paused(self, name: str, is_paused: bool) -> None:
        """Pause or continue the adaptation of `name`. Its detection continues either way."""

    def roll_back(self, name: str) -> None:
        """Serve the original model on `name`, withdraw its adapted one, and pause adaptation."""

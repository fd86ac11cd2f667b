"""The options of `adapt`, `stream` and `OnlineAdapter`."""

from os import PathLike, fspath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf, PositiveFloat, field_serializer

from vda.data.frames import ALL_FRAMES
from vda.engine.device import Precision
from vda.options import Fraction01, Options
from vda.video.recipe import Recipe

Command = Literal["adapt", "stream"]


def _convert_path(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value or ""


def _parse_frames(value: Any) -> Any:
    """Parse the `FIRST:[LAST]:STEP` of run.yaml, and return any other value unchanged."""
    if not isinstance(value, str):
        return value
    first, last, step = value.split(":")
    return range(int(first), int(last) + 1 if last else ALL_FRAMES.stop, int(step))


# An instance check, since string validation rejects a file name that is not valid Unicode.
PathString = Annotated[InstanceOf[str], BeforeValidator(_convert_path)]


class CameraOptions(Options):
    """The options of a camera run; docs/cameras.md explains them.

    The fields up to `frame_rate` are written to run.yaml, and must be equal on resuming.

    Attributes:
        command: The command that started the run.
        model: The original model, which is the teacher.
        weights: A weights file for `model`, if that has none.
        input: The name of the frame source, without credentials.
        classes: The classes to adapt. If empty, `adapt` uses those detected and `stream` all.
        frames: The frame numbers to use, from 1.
        compact: Whether the student is a new, small detector instead of a copy of the teacher.
        recipe: The enabled components, and the multiplier of the compute budgets.
        class_names: The class names of `model`, if it stores none.
        teachers: Further models whose detections join the pseudo-labels.
        student: A model to distil into, instead of fine-tuning `model`.
        train_labels: Labelled frames to train on, for `adapt`.
        ignored_regions: Polygons of (x, y) vertices, in which nothing is detected or learned.
        frame_rate: The most frames per second to process, or None for all.
        adapt: Whether a stream learns. If false, it only detects and tracks.
        shared_model: Whether one student learns from all cameras of the run.
        min_score: The lowest score that a stream writes. None chooses it by the kind of input.
        labels: Ground truth, which is used only for the AP in the report.
        device: The device to run on.
        precision: The floating-point precision.
        resume: Whether to continue the run in the output directory.
        overwrite: Whether to replace the run in the output directory.
    """

    command: Command = "stream"
    model: PathString = ""
    weights: PathString = ""
    input: PathString = ""
    classes: tuple[str, ...] = ()
    frames: Annotated[InstanceOf[range], BeforeValidator(_parse_frames)] = ALL_FRAMES
    compact: bool = False
    recipe: Recipe = Recipe()
    class_names: tuple[str, ...] = ()
    teachers: tuple[PathString, ...] = ()
    student: PathString = ""
    train_labels: PathString = ""
    ignored_regions: tuple[tuple[tuple[float, float], ...], ...] = ()
    frame_rate: PositiveFloat | None = None

    adapt: bool = Field(default=True, exclude=True)
    shared_model: bool = Field(default=False, exclude=True)
    min_score: Fraction01 | None = Field(default=None, exclude=True)
    labels: PathString = Field(default="", exclude=True)
    device: str = Field(default="auto", exclude=True)
    precision: Precision = Field(default="auto", exclude=True)
    resume: bool = Field(default=False, exclude=True)
    overwrite: bool = Field(default=False, exclude=True)

    @property
    def is_distillation(self) -> bool:
        """Whether the student is another model than the original."""
        return self.compact or bool(self.student)

    @field_serializer("frames")
    def _format_frames(self, frames: range) -> str:
        # A stream omits its last frame, so that it can be resumed with a later one.
        last = "" if self.command == "stream" else frames[-1]
        return f"{frames.start}:{last}:{frames.step}"

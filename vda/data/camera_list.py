"""Several INPUT arguments, a directory of videos or a YAML camera list, as named cameras."""

import difflib
import logging
import math
import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vda.data.camera_names import assign_camera_names
from vda.data.camera_yaml import read_camera_entries
from vda.data.dataset import make_natural_sort_key
from vda.data.decoding.suffixes import VIDEO_SUFFIXES
from vda.data.frames.opening import locate_input
from vda.data.images import IMAGE_SUFFIXES
from vda.data.regions import Polygon
from vda.errors import UserError
from vda.outputs import MANIFEST_NAME
from vda.redaction import register_urls

log = logging.getLogger(__name__)

CAMERAS_DIRECTORY_NAME = "cameras"
MAX_CAMERAS = 1000
# A source may exceed a camera's `frame_rate` by this fraction, since its rate is an estimate.
FRAME_RATE_TOLERANCE = 0.02


@dataclass(frozen=True, kw_only=True)
class Camera:
    """One of several inputs.

    Attributes:
        name: The name of its directory in `cameras/`.
        input: Its frame source. A URL includes its credentials.
        model: Its own model, or "" for the command's MODEL.
        classes: Its own classes, or none for the command's `--classes`.
        frame_rate: The most frames per second to process, or None for all.
        ignored_regions: Polygons of (x, y) vertices, in which nothing is detected or learned.
    """

    name: str
    input: str = field(repr=False)
    model: str = ""
    classes: tuple[str, ...] = ()
    frame_rate: float | None = None
    ignored_regions: tuple[Polygon, ...] = ()


def resolve_cameras(inputs: str | Path | Sequence[str | Path]) -> list[Camera] | None:
    """Return the cameras of a command's `inputs`, or None if they are one ordinary INPUT.

    No video or stream is opened.

    Args:
        inputs: One or more frame sources, directories of videos or YAML camera lists.

    Raises:
        UserError: If a file does not exist, a list is invalid, or there are over MAX_CAMERAS.
    """
    items = [inputs] if isinstance(inputs, str | int | os.PathLike) else inputs
    arguments = list(map(str, items))
    register_urls(arguments)
    if not arguments:
        raise UserError("Give at least one INPUT.")
    entries: list[dict[str, Any]] = []
    for argument in arguments:
        expanded_entries = _expand_argument(argument)
        if expanded_entries is None and len(arguments) == 1:
            return None
        entries += expanded_entries or [{"input": argument}]
        if len(entries) > MAX_CAMERAS:
            raise UserError(f"{argument}: exceeds the limit of {MAX_CAMERAS:,} cameras in one run")
    names = assign_camera_names([(entry.get("name", ""), entry["input"]) for entry in entries])
    for entry, name in zip(entries, names, strict=True):
        entry["name"] = name
    return [Camera(**entry) for entry in entries]


def limit_frame_rate(frames: range, source_rate: float, max_rate: float | None) -> range:
    """Return every nth of `frames`, with the least n that gives at most `max_rate` a second."""
    if max_rate is None:
        return frames
    ratio = source_rate / frames.step / (max_rate * (1 + FRAME_RATE_TOLERANCE))
    return frames[:: max(1, math.ceil(ratio))]


def resolve_camera_model(model: str | Path, camera: Camera) -> str:
    """Return the model for `camera`: its own, or else the command's `model`.

    If that is the output directory of a run on several cameras, the result is the camera's
    directory in it, or the run's shared model.
    """
    name = camera.model or str(model)
    root = Path(os.path.expanduser(name))  # noqa: PTH111 (it never raises)
    runs = [path for path in list_camera_directories(root) if (path / "model").is_dir()]
    if (path := root / CAMERAS_DIRECTORY_NAME / camera.name) in runs:
        return str(path)
    if not runs or (root / "model").is_dir():
        return name
    suggestions = difflib.get_close_matches(camera.name, [run.name for run in runs], 3, 0)
    raise UserError(
        f"{root}: has no model for the camera {camera.name!r}. Use the name that it had in that "
        f"run, such as {', '.join(map(repr, suggestions))}, or give it a `model` in a camera list."
    )


def resolve_input_model(model: str | Path, input: str | Path) -> str:
    """Return `resolve_camera_model` for a run on the one ordinary `input`."""
    if not list_camera_directories(Path(os.path.expanduser(model))):  # noqa: PTH111
        return str(model)
    [name] = assign_camera_names([("", str(input))])
    return resolve_camera_model(model, Camera(name=name, input=str(input)))


def list_camera_directories(output: Path) -> list[Path]:
    """Return the directories in `output`/cameras, which need not exist."""
    with suppress(OSError):
        return sorted(filter(Path.is_dir, (output / CAMERAS_DIRECTORY_NAME).iterdir()))
    return []


def _expand_argument(argument: str) -> list[dict[str, Any]] | None:
    """Return `Camera` fields for a list or a directory of videos, or None for another input."""
    location = locate_input(argument)
    if location is None or location.query or location.registered:
        return None
    if location.path.is_dir():
        return [{"input": file} for file in _list_videos(location.path)] or None
    if location.path.suffix.lower() in (".yaml", ".yml"):
        return read_camera_entries(location.path, MAX_CAMERAS)
    return None


def _list_videos(directory: Path) -> list[str]:
    """Return the videos in `directory`, or else below it. Return none if it mainly has images."""
    videos: list[Path] = []
    images: list[Path] = []
    queue = deque([directory])
    while queue:
        with suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                suffix = (path := Path(entry)).suffix.lower()
                if entry.is_dir():
                    if not (path / MANIFEST_NAME).exists() and not _is_link_to_ancestor(path):
                        queue.append(path)
                elif suffix in VIDEO_SUFFIXES:
                    videos.append(path)
                elif suffix in IMAGE_SUFFIXES:
                    images.append(path)
                if len(images) > 2 * MAX_CAMERAS:
                    return []
    videos = [video for video in videos if video.parent == directory] or videos
    stems = {video.with_suffix("") for video in videos}
    image_count = sum(image.with_suffix("") not in stems for image in images)  # not thumbnails
    if image_count >= len(videos):
        return []
    if image_count:
        log.warning("%s: reading its %d videos, and not its images", directory, len(videos))
    return sorted(map(str, videos), key=make_natural_sort_key)


def _is_link_to_ancestor(path: Path) -> bool:
    return path.is_symlink() and any(map(path.samefile, path.parents))

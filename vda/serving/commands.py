"""`adapt` and `stream` on one input or several, as the command line and `vda.stream` call them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vda.data.camera_list import Camera, resolve_cameras, resolve_input_model
from vda.data.frames import ALL_FRAMES

SINGLE_CAMERA_NAME = "camera"

Inputs = str | Path | Sequence[str | Path]


def stream(
    model: str | Path,
    input: Inputs,
    output: str | Path,
    classes: Sequence[str] = (),
    frames: range = ALL_FRAMES,
    compact: bool = False,
    serve: str | int = "",
    ray_address: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Detect, track and adapt as frames arrive, until the inputs end or Ctrl-C.

    Args:
        model: The original detector: a path or a hub name.
        input: One frame source. Or several, a directory of videos or a YAML camera list, each of
            which gets `output/cameras/NAME/`.
        output: The run directory.
        classes: The classes to detect and adapt. The default is all.
        frames: The frame numbers to use, from 1.
        compact: Train a new, small detector instead of fine-tuning `model`.
        serve: The `[HOST:]PORT` of the live page, or "" for none.
        ray_address: A Ray cluster to divide the cameras over, or "" to run here.
        **options: The other fields of `CameraOptions`.

    Returns:
        The content of `output/metrics.json`.
    """
    from vda.serving.stream import stream_cameras, stream_with_page
    from vda.video.stream import stream as stream_camera

    options |= {"classes": classes, "frames": frames, "compact": compact}
    if (cameras := resolve_cameras(input)) is not None:
        return stream_cameras(model, cameras, output, serve, ray_address, **options)
    name = _get_single_input(input)
    model = resolve_input_model(model, name)
    if serve == "" and not ray_address:
        return stream_camera(model, name, output, **options)
    return stream_with_page(
        model, Camera(name=SINGLE_CAMERA_NAME, input=name), output, serve, ray_address, **options
    )


def adapt(
    model: str | Path,
    input: Inputs,
    output: str | Path,
    classes: Sequence[str] = (),
    frames: range = ALL_FRAMES,
    compact: bool = False,
    ray_address: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Adapt a detector to the recordings in `input`. The arguments are those of `stream`."""
    from vda.serving.adapt import adapt_cameras, adapt_on_cluster
    from vda.video.adapt import adapt as adapt_camera

    options |= {"classes": classes, "frames": frames, "compact": compact}
    if (cameras := resolve_cameras(input)) is not None:
        return adapt_cameras(model, cameras, output, ray_address, **options)
    name = _get_single_input(input)
    model = resolve_input_model(model, name)
    if ray_address:
        camera = Camera(name=SINGLE_CAMERA_NAME, input=name)
        return adapt_on_cluster(model, camera, output, ray_address, **options)
    return adapt_camera(model, name, output, **options)


def _get_single_input(input: Inputs) -> str:
    return str(input if isinstance(input, str | Path) else input[0])

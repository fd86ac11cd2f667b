"""`vda stream` on several cameras, or with the live page."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from vda.data.camera_list import Camera
from vda.data.frames import open_source
from vda.engine.device import share_freed_memory
from vda.errors import UserError
from vda.logs import create_progress_bar
from vda.serving.camera_directories import (
    check_camera_directories,
    open_camera_directories,
    raise_for_failed_cameras,
)
from vda.serving.camera_group import CameraGroup
from vda.serving.cluster_stream import ClusterGroup, open_cluster_group
from vda.serving.status import CameraController
from vda.serving.summary import write_summary

SUMMARY_INTERVAL_SECONDS = 5.0
PROGRESS_INTERVAL_SECONDS = 0.5
MAX_CONCURRENT_PROBES = 8

PageFactory = Callable[[CameraController], AbstractContextManager[object]]


def create_page_factory(serve: str | int) -> PageFactory:
    """Check the `[HOST:]PORT` in `serve`, and return what serves the page there. "" serves none."""
    if serve == "":
        return nullcontext
    from vda.serving.page.server import ServerAddress, serve_page  # a slow import

    address = ServerAddress.parse(str(serve))
    return lambda controller: serve_page(controller, address)


def stream_cameras(
    model: str | Path,
    cameras: Sequence[Camera],
    output: str | Path,
    serve: str | int = "",
    ray_address: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Run `vda stream` on each of `cameras`, until they end or Ctrl-C.

    Args:
        model: The original model of the cameras that name none.
        cameras: The cameras.
        output: The directory for `cameras/NAME/` and the summary.
        serve: The `[HOST:]PORT` of the live page, or "" for none.
        ray_address: A Ray cluster to divide the cameras over, or "" to run in this process.
        **options: The other fields of `CameraOptions`.

    Returns:
        The content of `output/metrics.json`.

    Raises:
        UserError: If a camera has failed, after the others have ended.
    """
    if options.get("labels"):
        raise UserError(
            "--labels describes one input. Score each camera's detections.txt with vda evaluate."
        )
    open_page, path = create_page_factory(serve), Path(output).expanduser()
    directories = {camera.name: path / "cameras" / camera.name for camera in cameras}
    overwrite, resume = options.get("overwrite", False), options.get("resume", False)
    inputs = [
        model,
        *(options.get(key, "") for key in ("weights", "student")),
        *options.get("teachers", ()),
    ]
    check_camera_directories(path, cameras, overwrite, resume, inputs)
    share_freed_memory()  # before the probes start threads
    require_any_input(cameras)
    with (
        _open_group(ray_address, path, model, cameras, directories, options) as group,
        open_page(group),
        open_camera_directories(path, cameras, overwrite, resume, inputs),
    ):
        try:
            _run_with_progress(group, lambda: write_summary(path, "stream", group.list_metrics()))
        finally:
            metrics = write_summary(path, "stream", group.list_metrics())
    raise_for_failed_cameras(metrics["cameras"])
    return metrics


def stream_with_page(
    model: str | Path,
    camera: Camera,
    output: str | Path,
    serve: str | int,
    ray_address: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Run `vda.video.stream.stream` on `camera`, with the page at `serve`, on any `ray_address`."""
    open_page, path = create_page_factory(serve), Path(output).expanduser()
    require_any_input([camera])
    with (
        _open_group(ray_address, path, model, [camera], {camera.name: path}, options) as group,
        open_page(group),
    ):
        _run_with_progress(group, lambda: None)
    metrics = group.list_metrics()[camera.name]
    if "error" in metrics:
        raise UserError(metrics["error"])
    return metrics


def require_any_input(cameras: Sequence[Camera]) -> None:
    """Return once any of `cameras` opens, or raise a UserError with the cause for each."""
    outcomes: SimpleQueue[tuple[str, str]] = SimpleQueue()

    def open_camera(camera: Camera) -> None:
        try:
            open_source(camera.input)
        except Exception as error:  # the caller must get an outcome for each camera
            outcomes.put((camera.name, str(error) or type(error).__name__))
        else:
            outcomes.put((camera.name, ""))

    errors = {}
    for start in range(0, len(cameras), MAX_CONCURRENT_PROBES):
        batch = cameras[start : start + MAX_CONCURRENT_PROBES]
        for camera in batch:  # a daemon, since a connection attempt cannot be interrupted
            threading.Thread(target=open_camera, args=[camera], daemon=True).start()
        for name, error in (outcomes.get() for _ in batch):
            if not error:
                return
            errors[name] = error
    if len(cameras) == 1:
        raise UserError(*errors.values())
    raise_for_failed_cameras({camera.name: {"error": errors[camera.name]} for camera in cameras})


def _open_group(
    ray_address: str, output: Path, *arguments: Any
) -> AbstractContextManager[CameraGroup | ClusterGroup]:
    """Return a context with the `CameraGroup` of `arguments`, or its equivalent on a cluster."""
    if ray_address:
        return open_cluster_group(ray_address, output, *arguments)
    return nullcontext(CameraGroup(*arguments))


def _run_with_progress(
    group: CameraGroup | ClusterGroup, update_summary: Callable[[], object]
) -> None:
    """Run `group` with a progress bar, and call `update_summary` every few seconds."""
    summary_time = progress_time = 0.0

    def update_progress() -> None:
        nonlocal summary_time, progress_time
        now = time.monotonic()
        if now > progress_time:
            progress_time = now + PROGRESS_INTERVAL_SECONDS
            bar.update(group.result_count - bar.n)
        if now > summary_time:
            summary_time = now + SUMMARY_INTERVAL_SECONDS
            update_summary()

    with create_progress_bar("streaming", "frame", None) as bar:
        group.run(update_progress)
        bar.update(group.result_count - bar.n)

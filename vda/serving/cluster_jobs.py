"""What the cameras of `adapt` and `stream` need in order to run as jobs on a Ray cluster."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vda.data.camera_list import Camera
from vda.data.frames.opening import locate_input
from vda.data.frames.urls import parse_url
from vda.data.input_paths import resolve_input_paths
from vda.engine.ray_cluster import RayCluster, connect_cluster
from vda.engine.run_directory import RunDirectory
from vda.errors import UserError
from vda.video.config import CameraOptions


def list_input_names(options: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the models and label files that any of the cameras' `options` names."""
    names = []
    for row in (CameraOptions(**values) for values in options):
        names += [row.model, row.weights, row.student, *row.teachers, row.labels, row.train_labels]
    return [name for name in dict.fromkeys(names) if name]


@contextmanager
def connect_for_cameras(
    address: str, output: Path, cameras: Sequence[Camera], options: Sequence[Mapping[str, Any]]
) -> Iterator[RayCluster]:
    """Connect to `address`, and check that its nodes can run `cameras` with their `options`."""
    for camera in cameras:
        if locate_input(camera.input) is None and not parse_url(camera.input):
            raise UserError(
                f"{camera.name}: a webcam belongs to one machine, so --ray-address cannot move it. "
                "Serve it over RTSP or HTTP."
            )
    inputs = resolve_input_paths([*list_input_names(options), *(row.input for row in cameras)])
    with (
        connect_cluster(address, CameraOptions(**options[0]).device) as cluster,
        cluster.share_directory(output, inputs),
    ):
        yield cluster


class EarlierRuns:
    """The runs that `directories` hold now, which a retried job must not mistake for its own."""

    def __init__(self, directories: Iterable[Path]) -> None:
        self._directories = list(directories)
        self._configs = self._list_configs()

    def get_retry_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `options` with `resume`, unless the dead attempt has yet to replace a run."""
        if self._configs & self._list_configs():
            return {**options}
        return {**options, "resume": True, "overwrite": False}

    def _list_configs(self) -> set[tuple[Path, int]]:
        configs = set()
        for directory in self._directories:
            with suppress(OSError):
                configs.add((directory, RunDirectory(directory).config.stat().st_mtime_ns))
        return configs

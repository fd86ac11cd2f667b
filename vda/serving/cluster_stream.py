"""`vda stream --ray-address`: a `CameraGroup` on each node, behind one controller."""

import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vda.data.camera_list import Camera
from vda.engine.ray_cluster import (
    MAX_ATTEMPTS,
    POLL_INTERVAL,
    Job,
    Node,
    RayCluster,
    RunningJob,
    WorkerDiedError,
    select_node,
)
from vda.engine.ray_worker import JobContext, Outcome
from vda.errors import UserError
from vda.redaction import redact_text
from vda.serving.camera_group import MAX_RECENT_RESULTS, CameraGroup, get_camera_options
from vda.serving.cluster_jobs import EarlierRuns, connect_for_cameras
from vda.serving.status import CameraState, CameraStatus, FrameResult, Preview
from vda.video.camera_models import ModelCache
from vda.video.config import CameraOptions
from vda.video.image_size import limit_image_size

log = logging.getLogger(__name__)

# A first group asks Ray for over half of a GPU, so that no two get the same one. The groups that
# replace a dead node's fit in the rest.
FIRST_GPU_FRACTION, RETRY_GPU_FRACTION = 0.51, 0.01
STABLE_SECONDS = 600  # after running this long, a group has all of its attempts again


class Snapshot(NamedTuple):
    """A group's `statuses` and `metrics`, and its `results` since the previous snapshot."""

    statuses: list[CameraStatus]
    metrics: dict[str, dict[str, Any]]
    results: list[FrameResult]


class GroupService:
    """What the driver calls on a node's `group`."""

    def __init__(self, group: CameraGroup) -> None:
        self._group, self._lock = group, threading.Lock()
        self._cursor = group.list_results()[1]

    def take_snapshot(self) -> Snapshot:
        with self._lock:
            results, self._cursor = self._group.list_results(self._cursor)
        return Snapshot(self._group.list_statuses(), self._group.list_metrics(), results)

    def get_preview(self, name: str) -> Preview | None:
        preview = self._group.get_preview(name)
        return preview and preview._replace(image=limit_image_size(preview.image))

    def run_control(self, method_name: str, *arguments: Any) -> bool:
        """Call a method of the group. The result distinguishes this from an unanswered call."""
        getattr(self._group, method_name)(*arguments)
        return True


@dataclass
class RemoteGroup:
    """The `job` that streams `cameras` on `node`."""

    job: RunningJob
    node: Node
    cameras: Sequence[Camera]
    start_time: float = field(default_factory=time.monotonic)
    snapshot_lock: threading.Lock = field(default_factory=threading.Lock)
    has_ended: threading.Event = field(default_factory=threading.Event)


@contextmanager
def open_cluster_group(
    address: str,
    output: Path,
    model: str | Path,
    cameras: Sequence[Camera],
    directories: Mapping[str, Path],
    options: Mapping[str, Any],
) -> Iterator["ClusterGroup"]:
    """Check the models, and that the nodes at `address` see `output`. See `CameraGroup`."""
    camera_options = [get_camera_options(model, camera, options) for camera in cameras]
    _check_models(camera_options)
    with connect_for_cameras(address, output, cameras, camera_options) as cluster:
        yield ClusterGroup(cluster, model, cameras, directories, options)


def _check_models(camera_options: Sequence[Mapping[str, Any]]) -> None:
    model_cache = ModelCache()
    for values in camera_options:
        model_cache.load_models(CameraOptions(**{**values, "device": "cpu"}))


class ClusterGroup:
    """Has the interface and the arguments of `CameraGroup`, and streams on `cluster`."""

    def __init__(
        self,
        cluster: RayCluster,
        model: str | Path,
        cameras: Sequence[Camera],
        directories: Mapping[str, Path],
        options: Mapping[str, Any],
    ) -> None:
        self._cluster, self._model, self._cameras = cluster, model, cameras
        self._directories, self._options = directories, options
        self._earlier_runs = EarlierRuns(directories.values())
        self._statuses = {
            row.name: CameraStatus(name=row.name, input=redact_text(row.input), state="waiting")
            for row in cameras
        }
        self._metrics: dict[str, dict[str, Any]] = {
            name: {"input": status.input, "state": status.state}
            for name, status in self._statuses.items()
        }
        self._previews: dict[str, Preview] = {}
        self._results: deque[FrameResult] = deque(maxlen=MAX_RECENT_RESULTS)
        self.result_count = 0
        self._groups: list[RemoteGroup] = []
        self._threads: list[threading.Thread] = []
        self._unassigned: list[tuple[Sequence[Camera], int, str]] = []  # as for `_assign`
        self._lock, self._stop_event = threading.Lock(), threading.Event()

    def run(self, on_poll: Callable[[], object] = lambda: None) -> None:
        """Stream until every source ends, `stop` is called, or Ctrl-C. Call `on_poll` often."""
        try:
            try:
                self._assign(self._cameras, 1)
                while (self._groups or self._unassigned) and not self._stop_event.is_set():
                    self._poll_groups()
                    on_poll()
            except KeyboardInterrupt:
                log.info("Stopping. Each camera is writing its report.")
            self.stop()
            for group in self._groups:
                group.job.interrupt()
            while self._groups:
                self._poll_groups()
        finally:
            groups, self._groups = self._groups, []
            for group in groups:
                group.has_ended.set()
                group.job.kill()
            for thread in self._threads:  # a call after disconnecting would start a local Ray
                thread.join()

    def stop(self) -> None:
        """Make `run` return, once each camera has written its results."""
        self._stop_event.set()

    def list_metrics(self) -> dict[str, dict[str, Any]]:
        """Return the latest metrics of each camera, by name, for `write_summary`."""
        return self._metrics.copy()

    # CameraController

    def list_statuses(self) -> list[CameraStatus]:
        return list(self._statuses.values())

    def get_preview(self, name: str) -> Preview | None:
        group = self._find_group(name)
        if group and (preview := group.job.call_service("get_preview", name)):
            self._previews[name] = preview
        return self._previews.get(name)

    def list_results(self, cursor: Any = None) -> tuple[list[FrameResult], Any]:
        with self._lock:
            new_count = 0 if cursor is None else self.result_count - cursor
            return [*itertools.islice(reversed(self._results), new_count)][::-1], self.result_count

    def set_paused(self, name: str, is_paused: bool) -> None:
        self._run_control("set_paused", name, is_paused)

    def roll_back(self, name: str) -> None:
        self._run_control("roll_back", name)

    def _run_control(self, method_name: str, name: str, *arguments: Any) -> None:
        group = self._find_group(name)
        if not (group and group.job.call_service("run_control", method_name, name, *arguments)):
            raise UserError(f"The camera {name!r} is not running on any node now.")
        self._fetch_snapshot(group)

    def _find_group(self, name: str) -> RemoteGroup | None:
        """Return the group of the camera `name`, unless the camera is waiting to be started."""
        if self._statuses[name].state == "waiting":
            return None
        groups = self._groups.copy()
        return next((row for row in groups if name in (item.name for item in row.cameras)), None)

    # Placement

    def _assign(self, cameras: Sequence[Camera], attempt: int, failed_node_id: str = "") -> None:
        """Start the `attempt` of `cameras`, on other nodes than `failed_node_id` if possible."""
        nodes, uses_gpus = self._cluster.list_nodes(), bool(self._cluster.gpus_per_job)
        nodes = [node for node in nodes if node.id != failed_node_id] or nodes
        if not nodes:
            self._unassigned.append((cameras, attempt, failed_node_id))
            return
        loads = dict.fromkeys(nodes, 0)
        for group in self._groups:
            loads[group.node] = loads.get(group.node, 0) + len(group.cameras)
        if self._options.get("shared_model"):  # the one student needs all cameras in its process
            shares = [(max(nodes, key=lambda node: node.cpu_count), list(cameras))]
        else:
            shares = divide_cameras(cameras, {node: loads[node] for node in nodes}, uses_gpus)
        for node, share in shares:
            self._start_group(node, share, attempt, uses_gpus)

    def _start_group(
        self, node: Node, cameras: Sequence[Camera], attempt: int, uses_gpus: bool
    ) -> None:
        directories = {camera.name: self._directories[camera.name] for camera in cameras}
        thread_count = max(1, node.cpu_count // node.gpu_count) if uses_gpus else node.cpu_count
        function = partial(
            _run_group,
            *(self._model, cameras, directories, self._options),
            *(self._earlier_runs, thread_count),
        )
        gpu_fraction = FIRST_GPU_FRACTION if attempt == 1 else RETRY_GPU_FRACTION
        job = self._cluster.start_job(
            Job(node.name, function, [*directories.values()]),
            attempt,
            num_cpus=0,  # so that a node always has room for a dead one's cameras
            num_gpus=gpu_fraction if uses_gpus else 0,
            scheduling_strategy=select_node(node),
        )
        log.info("[%s] Starting %s", node.name, ", ".join(directories))
        group = RemoteGroup(job, node, cameras)
        self._groups.append(group)
        # A thread for each group, so that a node that hangs delays no other's status.
        thread = threading.Thread(target=self._follow_group, args=[group], daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _poll_groups(self) -> None:
        time.sleep(POLL_INTERVAL)
        for group in self._groups.copy():
            if outcome := group.job.poll():
                with self._lock:
                    group.has_ended.set()
                self._groups.remove(group)
                self._end_group(group, outcome)
        unassigned, self._unassigned = self._unassigned, []
        for arguments in () if self._stop_event.is_set() else unassigned:
            self._assign(*arguments)

    def _end_group(self, group: RemoteGroup, outcome: Outcome) -> None:
        """Record the `outcome` of `group`, and queue its unfinished cameras if it has died."""
        if not (error := outcome.error):
            with self._lock:
                self._apply_snapshot(outcome.result)
            return
        # A finished camera resumes too, since it may not have written its report.
        cameras = [row for row in group.cameras if self._statuses[row.name].state != "failed"]
        is_stable = time.monotonic() - group.start_time > STABLE_SECONDS
        attempt = 2 if is_stable else group.job.attempt + 1
        is_stopping = self._stop_event.is_set()
        if isinstance(error, WorkerDiedError) and attempt <= MAX_ATTEMPTS and not is_stopping:
            log.warning("[%s] Resuming its cameras, because %s", group.node.name, error)
            self._unassigned += [(cameras, attempt, group.node.id)] if cameras else []
            for camera in cameras:
                self._set_state(camera.name, "waiting")
            return
        for camera in cameras:
            state = self._statuses[camera.name].state
            if state != "finished" and not (is_stopping and state == "waiting"):
                self._set_state(camera.name, "failed", f"on {group.node.name}: {error}")

    def _set_state(self, name: str, state: CameraState, error: str = "") -> None:
        self._statuses[name] = replace(self._statuses[name], state=state, error=error, frame_rate=0)
        metrics = {key: value for key, value in self._metrics[name].items() if key != "error"}
        self._metrics[name] = metrics | {"state": state} | ({"error": error} if error else {})

    # Snapshots

    def _follow_group(self, group: RemoteGroup) -> None:
        while not group.has_ended.wait(POLL_INTERVAL):
            self._fetch_snapshot(group)

    def _fetch_snapshot(self, group: RemoteGroup) -> None:
        with group.snapshot_lock:  # which keeps the results in order
            if snapshot := group.job.call_service("take_snapshot"):
                with self._lock:
                    is_stale = group.has_ended.is_set()
                    self._apply_snapshot(
                        Snapshot([], {}, snapshot.results) if is_stale else snapshot
                    )

    def _apply_snapshot(self, snapshot: Snapshot) -> None:
        self._statuses.update({status.name: status for status in snapshot.statuses})
        self._metrics.update(snapshot.metrics)
        self._results.extend(snapshot.results)
        self.result_count += len(snapshot.results)


def divide_cameras(
    cameras: Sequence[Camera], loads: Mapping[Node, int], uses_gpus: bool
) -> list[tuple[Node, list[Camera]]]:
    """Return groups of `cameras`, at most one per node or per GPU, that even out the load.

    Args:
        cameras: The cameras to place.
        loads: The number of cameras that each node has already.
        uses_gpus: Whether a node's capacity is its GPU count instead of its CPU count.
    """
    shares: dict[Node, list[Camera]] = {node: [] for node in loads}

    def get_next_load(node: Node) -> float:
        capacity = node.gpu_count if uses_gpus else node.cpu_count
        return (loads[node] + len(shares[node]) + 1) / capacity

    for camera in cameras:
        shares[min(shares, key=get_next_load)].append(camera)
    groups = []
    for node, share in shares.items():
        group_count = min(len(share), node.gpu_count if uses_gpus else 1)
        groups += [(node, share[index::group_count]) for index in range(group_count)]
    return groups


def _run_group(
    model: str | Path,
    cameras: Sequence[Camera],
    directories: Mapping[str, Path],
    options: Mapping[str, Any],
    earlier_runs: EarlierRuns,
    thread_count: int,
    context: JobContext,
) -> Snapshot:
    """Stream `cameras` on this node until they end or are interrupted; return the last snapshot."""
    torch.set_num_threads(thread_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # for the learner's process
    if context.is_retry:
        options = earlier_runs.get_retry_options(options)
    group = CameraGroup(model, cameras, directories, options)
    context.service = service = GroupService(group)
    group.run()
    return service.take_snapshot()

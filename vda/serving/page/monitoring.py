"""The health check and the Prometheus metrics."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vda.serving.page.serialization import replace_surrogates
from vda.serving.status import CameraController, CameraState, CameraStatus, LearningState

Health = Literal["ok", "degraded", "unhealthy"]
DOWN_STATES = "connecting", "stalled", "failed"
ACTIVE_STATES = "running", "waiting"

# By metric name, its description and its value for a camera. Names of counters end in _total.
CAMERA_METRICS: dict[str, tuple[str, Callable[[CameraStatus], float | None]]] = {
    "vda_camera_up": ("1 if the camera is running.", lambda status: status.state == "running"),
    "vda_frames_total": ("Processed frames.", lambda status: status.frames),
    "vda_dropped_frames_total": ("Late or corrupt frames.", lambda status: status.dropped),
    "vda_frames_per_second": ("Recent processed frame rate.", lambda status: status.frame_rate),
    "vda_latency_p50_seconds": ("Recent median latency.", lambda status: status.latency_p50),
    "vda_latency_p95_seconds": (
        "Recent 95th-percentile latency.",
        lambda status: status.latency_p95,
    ),
    "vda_drift": ("Distance from the reference appearance.", lambda status: status.drift),
    "vda_validated_models": ("Stored validated models.", lambda status: len(status.models)),
    "vda_serving_adapted_model": (
        "1 if an adapted model is serving, and 0 for the original.",
        lambda status: status.serving_model is not None,
    ),
}


def check_health(statuses: Sequence[CameraStatus]) -> Health:
    """Return "ok" if no camera is down, "degraded" if another is active, and else "unhealthy"."""
    states = {status.state for status in statuses}
    if states and states.isdisjoint(DOWN_STATES):
        return "ok"
    return "unhealthy" if states.isdisjoint(ACTIVE_STATES) else "degraded"


def create_registry(controller: CameraController) -> CollectorRegistry:
    """Return a registry with the metrics of `controller`'s cameras and of this process."""
    registry = CollectorRegistry()
    registry.register(_CameraCollector(controller))
    ProcessCollector(registry=registry)
    return registry


class _CameraCollector(Collector):
    def __init__(self, controller: CameraController) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        statuses = {
            replace_surrogates(status.name): status for status in self._controller.list_statuses()
        }
        for name, (description, get_value) in CAMERA_METRICS.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = family(name, description, labels=["camera"])
            for camera, status in statuses.items():
                if (value := get_value(status)) is not None:
                    metric.add_metric([camera], float(value))
            yield metric
        for name, attribute, states in (
            ("vda_camera_state", "state", get_args(CameraState)),
            ("vda_learning_state", "learning", get_args(LearningState)),
        ):
            metric = GaugeMetricFamily(name, "1 for the current state.", labels=["camera", "state"])
            for camera, status in statuses.items():
                for state in states:
                    metric.add_metric([camera, state], float(getattr(status, attribute) == state))
            yield metric

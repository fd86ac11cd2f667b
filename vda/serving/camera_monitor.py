"""The live statistics of one camera in a group."""

import time
from collections import deque

import numpy as np

from vda.evaluation.label_free import CONFIDENT_SCORE
from vda.redaction import redact_text
from vda.serving.status import CameraState, CameraStatus, FrameResult, LearningState, Preview
from vda.video.image_size import limit_image_size
from vda.video.stream_runner import ProcessedFrame, StreamRunner

FINAL_PREVIEW_SIDE = 480
RATE_WINDOW_SECONDS = 5.0
LATENCY_SAMPLE_COUNT = 200
# A live camera is stalled after this long without a frame, or after several of its usual intervals.
MIN_STALL_SECONDS, STALL_INTERVAL_COUNT = 5.0, 3


class CameraMonitor:
    """One thread records the frames of the camera `name`, and any may read its status.

    Args:
        name: The camera's name.
        input_name: Its source, without credentials.

    Attributes:
        state: Its state, apart from "stalled".
        error: Why it is connecting or has failed.
        runner: Its runner, once it has started.
        preview: Its latest frame.
    """

    def __init__(self, name: str, input_name: str) -> None:
        self.name, self.input_name = name, input_name
        self.state: CameraState = "waiting"
        self.error = ""
        self.runner: StreamRunner | None = None
        self.preview: Preview | None = None
        self._samples: deque[tuple[float, float]] = deque(maxlen=LATENCY_SAMPLE_COUNT)
        self._start_time = time.monotonic()
        self._final_status: CameraStatus | None = None

    def start(self, runner: StreamRunner) -> None:
        """Mark the camera as running with `runner`."""
        self._start_time = time.monotonic()
        self.runner, self.state, self.error = runner, "running", ""

    def finish(self, error: str = "") -> None:
        """Mark the camera as finished, or as failed with `error`, and free its runner."""
        self.state, self.error = "failed" if error else "finished", redact_text(error)
        self._final_status = self.get_status()
        self.runner = None
        if preview := self.preview:  # a directory may have a thousand recordings
            image = limit_image_size(preview.image, FINAL_PREVIEW_SIDE)
            self.preview = preview._replace(image=image)

    def add_frame(self, processed: ProcessedFrame) -> FrameResult:
        """Record `processed`, and return its written detections."""
        frame, detections, min_score, arrival_time, latency_seconds = processed
        self._samples.append((time.monotonic(), latency_seconds))
        detections = detections.select((detections.scores >= min_score) | (detections.ids >= 0))
        height, width = frame.picture.shape[:2]
        result = FrameResult(
            self.name,
            frame.number,
            frame.seconds,
            arrival_time,
            (width, height),
            detections,
            latency_seconds,
        )
        recommended = self.runner and self.runner.adapter.model.score_threshold
        self.preview = Preview(frame.picture, result, min_score or recommended or CONFIDENT_SCORE)
        return result

    def get_status(self) -> CameraStatus:
        """Return a snapshot of the camera."""
        runner, state, error = self.runner, self.state, self.error
        if self._final_status:
            return self._final_status
        if runner is None:
            return CameraStatus(name=self.name, input=self.input_name, state=state, error=error)

        now, selector = time.monotonic(), runner.adapter.selector
        times, latencies = np.reshape(self._samples.copy(), (-1, 2)).T
        intervals = np.diff(times)
        usual_interval = float(np.median(intervals)) if len(intervals) else MIN_STALL_SECONDS
        stall_seconds = max(MIN_STALL_SECONDS, STALL_INTERVAL_COUNT * usual_interval)
        is_late = now > times.max(initial=self._start_time) + stall_seconds
        if (
            state == "running"
            and runner.source.live
            and (is_late or runner.source.connection_error)
        ):
            state, error = "stalled", redact_text(runner.source.connection_error)
        # The window starts at a frame, so that a low rate is not quantized.
        recent_times = times[times > now - max(RATE_WINDOW_SECONDS, stall_seconds)]
        frame_rate = 0.0
        if state == "running" and len(recent_times) > 1:
            end_time = max(recent_times[-1], now - usual_interval)
            frame_rate = (len(recent_times) - 1) / max(end_time - recent_times[0], 1e-3)
        p50, p95 = np.percentile(latencies, [50, 95]).tolist() if len(times) else (None, None)

        learning: LearningState = "active" if selector.is_round_active else "idle"
        if not selector.options.adapt or state in ("finished", "failed"):
            learning = "off"
        elif selector.is_paused:
            learning = "paused"
        entry = selector.serving_entry
        return CameraStatus(
            name=self.name,
            input=self.input_name,
            state=state,
            error=error,
            frames=runner.totals["frames"],
            dropped=runner.totals["dropped"],
            frame_rate=float(frame_rate),
            latency_p50=p50,
            latency_p95=p95,
            drift=selector.drift.value,
            learning=learning,
            serving_model=entry.name if entry else None,
            models=selector.models.summarize(entry),
            events=selector.list_events(),
        )

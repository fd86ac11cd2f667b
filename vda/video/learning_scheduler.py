"""Background learning for live cameras: whose turn it is, and how much time it may take."""

import logging
import sys
import threading
import time
from dataclasses import dataclass
from typing import Self

import torch

from vda.errors import UserError
from vda.video.admission import AdmissionGate
from vda.video.learner_messages import LearnerHost
from vda.video.learner_process import LearnerError, LearnerProcess
from vda.video.model_selector import ModelSelector

log = logging.getLogger(__name__)

# All values are empirical.
# Only so many cameras hold a clip, a replay buffer and an optimizer. One can learn while the
# other records its next clip.
MAX_ACTIVE_CAMERAS = 2
MAX_TURN_ROUNDS = 6  # while other cameras wait
# A camera loses its turn after this long without a usable frame, or without a complete clip.
MAX_FRAME_WAIT_SECONDS, MAX_CLIP_WAIT_SECONDS = 20.0, 600.0
AGING_SECONDS = 1800.0  # waiting this long counts as much as one unit of drift
# Fractions of the time at --effort 1: the most that learning takes, and what it takes from serving
# on a CPU that serving alone would saturate.
MAX_DUTY_CYCLE, RESERVED_FRACTION = 0.5, 0.25
MAX_RESERVED_FRACTION = 0.75
POLL_INTERVAL_SECONDS = 0.1
# While this thread loads a model, serving waits this long each time that it needs the global
# interpreter lock, which is hundreds of times a frame. Python's default is 5 ms.
SWITCH_INTERVAL_SECONDS = 2e-4
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 5.0, 1800.0  # after a failure; the delay doubles


@dataclass
class _Turn:
    first_round: int  # the camera's `round_count` when its turn started
    last_work_time: float


class TurnQueue:
    """Gives turns to the cameras that have drifted most, and to the others as they wait."""

    def __init__(self) -> None:
        self._wait_start_times: dict[ModelSelector, float] = {}
        self._turns: dict[ModelSelector, _Turn] = {}

    def select_camera(
        self, cameras: list[ModelSelector], host: LearnerHost, now: float
    ) -> ModelSelector | None:
        """Update the turns of `cameras` at the time `now`, and return one that has work."""
        self._wait_start_times = {row: self._wait_start_times.get(row, now) for row in cameras}

        def get_priority(camera: ModelSelector) -> float:
            # Before its first round, a camera may be any distance from the model's training data.
            drift = camera.unvalidated_drift + (not camera.round_count)
            return drift + (now - self._wait_start_times[camera]) / AGING_SECONDS

        waiting = [row for row in cameras if row not in self._turns and _is_eligible(row, now)]
        waiting.sort(key=get_priority, reverse=True)
        for camera, turn in list(self._turns.items()):
            if camera.has_work:
                turn.last_work_time = now
            successor = waiting[0] if waiting and len(self._turns) == MAX_ACTIVE_CAMERAS else None
            if camera not in cameras or (successor and _is_turn_over(camera, turn, successor, now)):
                del self._turns[camera]
                self._wait_start_times[camera] = now
                camera.set_collecting(False)
                host.suspend(camera.camera_id)
        for camera in waiting[: MAX_ACTIVE_CAMERAS - len(self._turns)]:
            self._turns[camera] = _Turn(camera.round_count, now)
            camera.set_collecting(True)

        ready = [camera for camera in self._turns if camera.has_work]
        if not ready:
            return None
        camera = max(ready, key=lambda row: (row.is_round_active, get_priority(row)))
        self._wait_start_times[camera] = now
        return camera


def _is_eligible(camera: ModelSelector, now: float) -> bool:
    return not camera.is_paused and now < camera.last_usable_time + MAX_FRAME_WAIT_SECONDS


def _is_turn_over(camera: ModelSelector, turn: _Turn, successor: ModelSelector, now: float) -> bool:
    if camera.is_paused:
        return True
    if camera.is_round_active:
        return False
    round_count = camera.round_count - turn.first_round
    if not _is_eligible(camera, now) or now > turn.last_work_time + MAX_CLIP_WAIT_SECONDS:
        return True
    if not round_count or camera.unvalidated_drift >= 1:
        return False
    # A shared student should see all cameras in rotation.
    max_rounds = MAX_TURN_ROUNDS if camera.is_training and not camera.options.shared_model else 1
    return round_count >= max_rounds or successor.unvalidated_drift >= 1


class LearningScheduler:
    """Runs the learners of live cameras in a `LearnerProcess`, from one thread. Use `with`.

    A failure of learning is logged and retried, and never stops serving.

    Args:
        gate: The gate of the cameras' frames, at which time is reserved for learning on a CPU.
        device: The device of the models.
        effort: The multiplier of MAX_DUTY_CYCLE and RESERVED_FRACTION.
    """

    def __init__(self, gate: AdmissionGate, device: torch.device, effort: float) -> None:
        self._gate, self._is_cpu = gate, device.type == "cpu"
        self._duty_cycle = min(1.0, MAX_DUTY_CYCLE * effort)
        self._reserved_fraction = min(MAX_RESERVED_FRACTION, RESERVED_FRACTION * effort)
        self._core_count = torch.get_num_threads()
        self._cameras: list[ModelSelector] = []
        self._cameras_lock = threading.Lock()
        self._running_camera: ModelSelector | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="vda-learning", daemon=True)

    def __enter__(self) -> Self:
        self._process = LearnerProcess()
        sys.setswitchinterval(min(SWITCH_INTERVAL_SECONDS, sys.getswitchinterval()))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Abandon the running step, and wait for a model that is being saved."""
        self._stop_event.set()
        self._process.kill()
        self._thread.join()

    def add(self, camera: ModelSelector) -> None:
        """Start to learn on `camera`, when its turn comes."""
        camera.set_collecting(False)
        with self._cameras_lock:
            self._cameras = [*self._cameras, camera]

    def remove(self, camera: ModelSelector) -> None:
        """Stop learning on `camera`. Once this returns, nothing is written to its directory."""
        with self._cameras_lock:
            self._cameras = [other for other in self._cameras if other is not camera]
            if self._running_camera is camera and not self._cameras:
                self._process.kill()
            must_wait = self._running_camera is camera
        while must_wait and self._running_camera is camera:
            time.sleep(POLL_INTERVAL_SECONDS)

    def _run(self) -> None:
        retry_seconds, turns = MIN_RETRY_SECONDS, TurnQueue()
        while not self._stop_event.is_set():
            try:
                self._run_next_step(turns)
            except Exception as error:
                if self._stop_event.is_set() or not self._cameras:
                    self._stop_event.wait(POLL_INTERVAL_SECONDS)
                    continue
                has_traceback = not isinstance(error, LearnerError | UserError | OSError)
                message = "learning failed: %s. Detection continues; retrying in %.0f s."
                log.warning(message, error, retry_seconds, exc_info=has_traceback)
                self._process.close()
                if self._stop_event.wait(retry_seconds):
                    return
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)
                self._process, turns = LearnerProcess(), TurnQueue()
                for camera in self._cameras:
                    camera.set_collecting(False)
                    camera.restart_learner()
        self._process.close()

    def _run_next_step(self, turns: TurnQueue) -> None:
        camera = turns.select_camera(self._cameras, self._process, time.monotonic())
        with self._cameras_lock:
            self._running_camera = camera = camera if camera in self._cameras else None
        if camera is None:
            self._stop_event.wait(POLL_INTERVAL_SECONDS)
            return
        start_time = time.monotonic()
        self._gate.reserved_fraction = self._reserved_fraction if self._is_cpu else 0.0
        try:
            camera.run_step(self._process)
        finally:
            self._running_camera, self._gate.reserved_fraction = None, 0.0
        elapsed_seconds = time.monotonic() - start_time
        busy_seconds = elapsed_seconds
        if self._is_cpu:  # on which the step may have spent most of its time preempted
            busy_seconds = self._process.cpu_seconds / self._core_count
        self._stop_event.wait(busy_seconds / self._duty_cycle - elapsed_seconds)

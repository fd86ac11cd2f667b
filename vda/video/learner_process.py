"""Learners in a child process of the lowest priority, which cannot hold up serving.

A thread would compete with serving for Python's global interpreter lock. The child exits when its
standard input closes, so it does not outlive a parent that is killed.
"""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.engine.device import Precision
from vda.errors import UserError
from vda.video.camera_models import ModelCache
from vda.video.learner_messages import RoundRequest, StepResult
from vda.video.learner_pool import LearnerPool

# It lowers its priority before it imports torch. The parent handles signals to their process group.
CHILD_SCRIPT = """
import contextlib, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with contextlib.suppress(AttributeError, OSError):
    os.nice(19)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
from vda.garbage_collection import reduce_full_garbage_collections
reduce_full_garbage_collections()
from vda.video.learner_process import serve_requests
serve_requests(sys.stdin.buffer, replies, sys.argv[1])
"""


class LearnerError(Exception):
    """A step has failed, or the process has died. The message gives the cause."""


class LearnerProcess:
    """A `LearnerHost` in a child process. One thread at a time may call it.

    Attributes:
        cpu_seconds: The child's CPU time in the latest call.
    """

    def __init__(self) -> None:
        self._directory = tempfile.mkdtemp(prefix="vda-learner-")  # for models in transit
        self.cpu_seconds = 0.0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", CHILD_SCRIPT, self._directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A thread that spins at a barrier would waste the time that serving leaves.
            env={"OMP_WAIT_POLICY": "passive", **os.environ}
            | {"PYTHONPATH": os.pathsep.join(sys.path)},
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        )

    def run_step(self, camera_id: int, request: RoundRequest | None) -> StepResult:
        return self._call("run_step", camera_id, request)

    def suspend(self, camera_id: int) -> None:
        self._call("suspend", camera_id)

    def kill(self) -> None:
        """End the child at once. A call in progress raises LearnerError."""
        self._process.kill()

    def close(self) -> None:
        """End the child, and delete its temporary directory."""
        self.kill()
        self._process.communicate()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _call(self, method: str, *arguments: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            _send((method, arguments), requests, self._directory)
            result, error_message, self.cpu_seconds = pickle.load(replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.kill()
            raise LearnerError(f"its process exited with status {self._process.wait()}") from None
        if error_message:
            raise LearnerError(error_message)
        return result


def serve_requests(requests: IO[bytes], replies: IO[bytes], directory: str) -> None:
    """Answer the calls of a `LearnerProcess` until `requests` ends, then delete `directory`."""
    pool = LearnerPool(ModelCache())
    try:
        while True:
            method, arguments = pickle.load(requests)
            start_time, result, error_message = time.process_time(), None, ""
            try:
                result = getattr(pool, method)(*arguments)
            except Exception as error:
                error_message = str(error) or type(error).__name__
                if not isinstance(error, UserError | MemoryError | OSError):
                    traceback.print_exc()
            _send((result, error_message, time.process_time() - start_time), replies, directory)
            del arguments, result
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        return
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _send(message: object, pipe: IO[bytes], directory: str) -> None:
    """Write `message` to `pipe`, as a pickle in which each `Detector` is saved in `directory`."""

    class DetectorPickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, Detector):
                return NotImplemented
            path = Path(tempfile.mkdtemp(dir=directory), "model")
            value.save(path)
            return _receive_detector, (path, value.classes, str(value.device), value.precision)

    buffer = io.BytesIO()  # so that a failure leaves no partial message in the pipe
    DetectorPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    pipe.write(buffer.getbuffer())
    pipe.flush()


def _receive_detector(
    path: Path, classes: Sequence[str], device: str, precision: Precision
) -> Detector:
    detector = load_detector(path, device, precision)
    detector.set_active_classes(classes)
    shutil.rmtree(path.parent)
    return detector

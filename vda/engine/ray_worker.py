"""The node's side of `ray_cluster.py`: checking a node, and running one attempt of a job."""

import ctypes
import logging
import os
import pickle
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from vda.errors import UserError
from vda.files import compute_digest
from vda.garbage_collection import reduce_full_garbage_collections
from vda.logs import log_to_console
from vda.outputs import LOCK_NAME
from vda.redaction import redact_text

log = logging.getLogger(__name__)

PACKAGE_DIRECTORY = Path(__file__).parents[1]
MAX_BUFFERED_LINES = 10_000
OUTPUT_FLUSH_TIMEOUT = 2.0  # seconds; a job's child process may keep the pipe open
STANDARD_DESCRIPTORS = 1, 2  # stdout and stderr


@dataclass
class JobContext:
    """The argument of a job's function.

    Attributes:
        is_retry: Whether an earlier attempt died, and so may have left files to resume from.
        service: The job may set this to a thread-safe object for `RunningJob.call_service`.
    """

    is_retry: bool
    service: Any = None


class DriverEnvironment(NamedTuple):
    """What a node must have in common with the driver.

    Attributes:
        source_digest: The digest of vda's source files.
        working_directory: The directory that relative paths start from.
        variables: The environment variables whose names start with `VDA_`.
        output_directory: The directory that the jobs write to.
        inputs: Files and directories that the jobs read.
    """

    source_digest: str
    working_directory: str
    variables: dict[str, str]
    output_directory: Path
    inputs: Sequence[Path]

    @classmethod
    def capture(cls, output_directory: Path, inputs: Sequence[Path]) -> Self:
        """Return the environment of this process."""
        variables = {name: value for name, value in os.environ.items() if name.startswith("VDA_")}
        return cls(_compute_source_digest(), str(Path.cwd()), variables, output_directory, inputs)

    def apply(self, marker_name: str = "") -> None:
        """Adopt this environment. Raise a UserError if this node cannot run the driver's jobs.

        `marker_name` is that of a new file, which only the driver's `output_directory` has.
        """
        node = f"The Ray node {socket.gethostname()}"
        if self.source_digest != _compute_source_digest():
            raise UserError(
                f"{node} has another version of vda, in {PACKAGE_DIRECTORY}. "
                "Install the same version on every node."
            )
        os.environ.update(self.variables)
        with suppress(OSError):  # only relative paths need it, and those are checked below
            os.chdir(self.working_directory)
        with suppress(OSError):
            os.listdir(self.output_directory)  # noqa: PTH208 (it refreshes NFS's directory cache)
        problems = [f"read {path}" for path in self.inputs if not os.access(path, os.R_OK)]
        if not os.access(self.output_directory / marker_name, os.W_OK):
            problems = [f"write to {self.output_directory}"]
        if problems:
            raise UserError(
                f"{node} cannot {problems[0]}. --ray-address needs a file system that every node "
                "mounts at the same path."
            )


class Outcome(NamedTuple):
    """The `result` of a call, or its redacted `error`. Ray would log an exception unredacted."""

    result: Any = None
    error: BaseException | None = None

    @classmethod
    def capture(cls, function: Callable[[], Any]) -> Self:
        """Call `function`, and return its outcome."""
        try:
            return cls(function())
        except (UserError, OSError, MemoryError) as error:
            return cls(error=UserError(str(error) or "out of memory"))
        except Exception:
            return cls(error=RuntimeError(redact_text(traceback.format_exc())))

    def unwrap(self) -> Any:
        """Return `result`, or raise `error`."""
        if self.error:
            raise self.error
        return self.result


def check_node(environment: DriverEnvironment, marker_name: str) -> Outcome:
    """Return the outcome of `environment.apply` on this node."""
    return Outcome.capture(lambda: environment.apply(marker_name))


class JobWorker:
    """The Ray actor that runs one attempt of a job. Its methods are called concurrently."""

    def __init__(self) -> None:
        reduce_full_garbage_collections()
        self._lines: deque[str] = deque(maxlen=MAX_BUFFERED_LINES)
        self._context = JobContext(is_retry=False)
        self._thread_id: int | None = None
        self._is_interrupted = False

    def run(
        self,
        environment: DriverEnvironment,
        pickled_function: bytes,
        directories: Sequence[Path],
        lock_timeout: float | None,
    ) -> Outcome:
        """Call the job's function.

        Args:
            environment: The driver's environment.
            pickled_function: The function. It is loaded after `environment` has been checked.
            directories: The output directories that the function locks.
            lock_timeout: On a retry, the seconds to wait for their locks. Otherwise None.
        """

        def call_function() -> Any:
            self._thread_id = threading.get_ident()
            try:
                if self._is_interrupted:
                    raise KeyboardInterrupt
                environment.apply()
                if lock_timeout is not None:
                    self._context.is_retry = True
                    _release_stale_locks(directories, lock_timeout)
                return pickle.loads(pickled_function)(self._context)
            finally:
                self._thread_id = None

        with self._capture_output():
            log_to_console()
            try:
                return Outcome.capture(call_function)
            except KeyboardInterrupt:
                return Outcome(error=UserError("interrupted"))

    def take_output(self) -> tuple[str, list[str]]:
        """Return the id of this node, and the lines that were printed since the last call."""
        import ray

        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        return ray.get_runtime_context().get_node_id(), lines

    def call_service(self, method_name: str, *arguments: Any) -> Outcome:
        """Call a method of the job's `service`. The result is None if there is no service yet."""
        service = self._context.service
        return Outcome.capture(lambda: service and getattr(service, method_name)(*arguments))

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the job. A signal would reach only the main thread."""
        self._is_interrupted = True
        if (thread_id := self._thread_id) is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread_id), ctypes.py_object(KeyboardInterrupt)
            )

    @contextmanager
    def _capture_output(self) -> Iterator[None]:
        """Keep all output out of Ray's log files, including that of C libraries and children."""
        read_descriptor, write_descriptor = os.pipe()

        def read_lines() -> None:
            with open(read_descriptor, encoding="utf-8", errors="replace") as pipe:  # noqa: PTH123
                for line in filter(None, map(str.rstrip, pipe)):
                    self._lines.append(redact_text(line))

        reader = threading.Thread(target=read_lines, daemon=True)
        reader.start()
        for descriptor in STANDARD_DESCRIPTORS:
            os.dup2(write_descriptor, descriptor)
        os.close(write_descriptor)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            with Path(os.devnull).open("wb") as null_device:
                for descriptor in STANDARD_DESCRIPTORS:
                    os.dup2(null_device.fileno(), descriptor)
            reader.join(OUTPUT_FLUSH_TIMEOUT)


def _release_stale_locks(directories: Sequence[Path], timeout: float) -> None:
    """Wait for a dead attempt's locks on `directories`, and delete those held after `timeout`."""
    for file in filter(Path.exists, (directory / LOCK_NAME for directory in directories)):
        try:
            with FileLock(file, timeout=timeout):
                pass
        except Timeout:
            log.warning("Deleting %s, which a dead node still holds", file)
            file.unlink(missing_ok=True)
            timeout = 0  # the other locks are as old


def _compute_source_digest() -> str:
    root = PACKAGE_DIRECTORY
    # Reading as text makes the digest independent of line endings.
    sources = {
        file.relative_to(root).as_posix(): file.read_text("utf-8") for file in root.rglob("*.py")
    }
    return compute_digest(sorted(sources.items()))

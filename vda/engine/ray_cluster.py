"""Running named, resumable jobs on the nodes of a Ray cluster that share a file system."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vda.engine.ray_worker import DriverEnvironment, JobContext, JobWorker, Outcome, check_node
from vda.errors import UserError, convert_to_user_error
from vda.installation import format_install_command
from vda.outputs import PARTIAL_SUFFIX

log = logging.getLogger(__name__)

# All times are in seconds.
CONNECT_TIMEOUT = 5
INITIALIZATION_TIMEOUT = 20
CHECK_TIMEOUT = 120
CALL_TIMEOUT = 10
STOP_TIMEOUT = 30
POLL_INTERVAL = 0.2
# NFS 4 drops a dead client's locks after 90 s, and a node that has lost the head exits after 60 s.
STALE_LOCK_TIMEOUT = 100
MAX_ATTEMPTS = 4
MIN_CPUS_PER_JOB = 4  # limits the number of jobs on a node, and so their memory
WORKER_THREAD_COUNT = 8  # for the job, and for concurrent calls from the driver
WARNING_PREFIX = "warning: "  # as `log_to_console` writes it


class Job(NamedTuple):
    """Work that can continue from its own files after its process has been killed.

    Attributes:
        name: A unique name without credentials, which prefixes its log lines.
        function: A picklable function, which is called once per attempt.
        directories: The output directories that `function` locks.
        dependencies: The names of earlier jobs that must end before it starts.
        prepare: Called on the driver, after the dependencies and before the first attempt.
    """

    name: str
    function: Callable[[JobContext], Any]
    directories: Sequence[Path] = ()
    dependencies: Sequence[str] = ()
    prepare: Callable[[], object] | None = None


class Node(NamedTuple):
    """A living node, and the resources that it has in total."""

    id: str
    name: str
    cpu_count: int
    gpu_count: int


class WorkerDiedError(UserError):
    """A job's process or node has died."""


@contextmanager
def connect_cluster(address: str, device: str, gpus_per_job: int = 1) -> Iterator["RayCluster"]:
    """Connect to a running cluster, unless the caller has called `ray.init` already.

    Args:
        address: `auto`, the head's `HOST:PORT`, or `ray://HOST:PORT`.
        device: `cpu`, `cuda`, or `auto` for GPUs if the cluster has any.
        gpus_per_job: The number of GPUs that a job needs, if it runs on GPUs.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"--ray-address assigns each job its GPU, so the device must be auto, cpu or cuda, "
            f"not {device}."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise UserError(f"--ray-address needs Ray: {format_install_command('ray')}") from None
    was_connected = ray.is_initialized()
    if not was_connected:
        _initialize_ray(address)
    try:
        yield RayCluster(device, gpus_per_job)
    finally:
        if not was_connected:
            ray.shutdown()


def _initialize_ray(address: str) -> None:
    import ray

    subject = f"--ray-address {address}"
    if address != "auto":
        url = urlsplit("//" + address.removeprefix("ray://"))
        with convert_to_user_error(subject, "cannot connect", ValueError):
            if not (url.hostname and url.port) or url.username or url.path:
                raise ValueError("expected auto, HOST:PORT or ray://HOST:PORT")
            # Ray itself retries an unreachable address for minutes.
            socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT).close()
    # A thread allows a timeout, and keeps Ray from replacing the handler of SIGTERM.
    errors: SimpleQueue[Exception | None] = SimpleQueue()

    def connect() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            errors.put(error)
        else:
            errors.put(None)

    threading.Thread(target=connect, daemon=True).start()
    try:
        failure = errors.get(timeout=INITIALIZATION_TIMEOUT)
    except Empty:
        failure = TimeoutError(f"no Ray cluster has answered in {INITIALIZATION_TIMEOUT} s")
    if failure:
        raise UserError(
            f"{subject}: cannot connect: {str(failure).rstrip('.')}. The port is that of "
            "`ray start --head`, and this machine must be one of the nodes."
        )


class RunningJob:
    """One attempt of `job`, which may still be waiting for resources. Ray ends it with the driver.

    Args:
        job: What to run.
        attempt: The number of this attempt, from 1.
        environment: The driver's environment.
        **actor_options: Ray's options for resources and placement.

    Attributes:
        node_id: Where it runs, or "" until it has started.
    """

    def __init__(
        self, job: Job, attempt: int, environment: DriverEnvironment, **actor_options: Any
    ) -> None:
        import ray

        self.job, self.attempt, self.node_id = job, attempt, ""
        actor_class: Any = ray.remote(JobWorker)
        self._actor = actor_class.options(
            max_concurrency=WORKER_THREAD_COUNT, **actor_options
        ).remote()
        self._outcome = self._actor.run.remote(
            environment,
            ray.cloudpickle.dumps(job.function),
            job.directories,
            STALE_LOCK_TIMEOUT if attempt > 1 else None,
        )
        self._output = self._actor.take_output.remote()

    def poll(self) -> Outcome | None:
        """Log the job's new output. If it has ended, release its process and return its outcome."""
        import ray

        if not _is_ready(self._outcome):
            if _is_ready(self._output):
                self._forward_output()
                self._output = self._actor.take_output.remote()
            return None
        try:
            outcome = ray.get(self._outcome)
            self._forward_output()
            self._output = self._actor.take_output.remote()  # the last lines
            self._forward_output()
        except ray.exceptions.RayError as error:
            outcome = Outcome(error=WorkerDiedError(f"its process died ({type(error).__name__})"))
        ray.kill(self._actor)
        return outcome

    def call_service(self, method_name: str, *arguments: Any) -> Any:
        """Call a method of the job's `JobContext.service`. Return None if that is unavailable."""
        import ray

        try:
            reference = self._actor.call_service.remote(method_name, *arguments)
            outcome = ray.get(reference, timeout=CALL_TIMEOUT)
        except ray.exceptions.RayError:
            return None
        return outcome.unwrap()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the job, or cancel it if it has not started."""
        if self.node_id or _is_ready(self._output):
            self._actor.interrupt.remote()
        else:
            self.kill()

    def kill(self) -> None:
        """End the job's process at once."""
        import ray

        ray.kill(self._actor)

    def _forward_output(self) -> None:
        import ray

        with suppress(ray.exceptions.RayError):  # `poll` reports a dead process
            self.node_id, lines = ray.get(self._output, timeout=CALL_TIMEOUT)
            for line in lines:
                level = logging.WARNING if line.startswith(WARNING_PREFIX) else logging.INFO
                # As an argument, a line that starts with a URL would be redacted as one URL.
                log.log(level, "%s", f"[{self.job.name}] {line.removeprefix(WARNING_PREFIX)}")


class RayCluster:
    """A connection from `connect_cluster`, which has the arguments.

    Attributes:
        gpus_per_job: The GPUs that each job gets, or 0 if jobs run on CPUs.
    """

    def __init__(self, device: str, gpus_per_job: int) -> None:
        self.gpus_per_job = 0
        if device == "cuda" or (device == "auto" and any(n.gpu_count for n in self.list_nodes())):
            self.gpus_per_job = gpus_per_job
        if not self.list_nodes():
            resources = f"{gpus_per_job} GPUs" if self.gpus_per_job > 1 else "a GPU"
            raise UserError(
                f"No node of the Ray cluster has {resources if self.gpus_per_job else 'a CPU'}."
            )
        self._environment: DriverEnvironment | None = None

    def list_nodes(self) -> list[Node]:
        """Return the living nodes that have the resources for a job."""
        import ray

        nodes = [
            Node(
                row["NodeID"],
                row["NodeManagerHostname"],
                int(row["Resources"].get("CPU", 0)),
                int(row["Resources"].get("GPU", 0)),
            )
            for row in ray.nodes()
            if row["Alive"]
        ]
        return [node for node in nodes if node.cpu_count and node.gpu_count >= self.gpus_per_job]

    @contextmanager
    def share_directory(self, directory: Path, inputs: Sequence[Path] = ()) -> Iterator[None]:
        """Check that every node has this vda, and sees `directory` and `inputs`.

        Jobs must run inside this context. Each repeats the check, since nodes may join later.
        """
        import ray

        marker_file = directory / f".ray-{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        with convert_to_user_error(directory, "cannot write"):
            directory.mkdir(parents=True, exist_ok=True)
            marker_file.touch()
        environment = DriverEnvironment.capture(directory, inputs)
        try:
            task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(check_node)
            checks = {
                node: task.options(scheduling_strategy=select_node(node)).remote(
                    environment, marker_file.name
                )
                for node in self.list_nodes()
            }
            for node, check in checks.items():
                subject, problem = f"The Ray node {node.name}", "cannot run vda"
                with convert_to_user_error(subject, problem, ray.exceptions.RayError):
                    outcome = ray.get(check, timeout=CHECK_TIMEOUT)
                outcome.unwrap()
        finally:
            marker_file.unlink(missing_ok=True)
        self._environment = environment
        try:
            yield
        finally:
            self._environment = None

    def start_job(self, job: Job, attempt: int = 1, **actor_options: Any) -> RunningJob:
        """Submit `job`. The arguments are those of `RunningJob`."""
        assert self._environment is not None, "call share_directory first"
        return RunningJob(job, attempt, self._environment, **actor_options)

    def run_jobs(self, jobs: Sequence[Job], keep_going: bool = False) -> dict[str, Outcome]:
        """Run `jobs`, and retry those whose process dies, on another node if there is one.

        Args:
            jobs: The jobs, in order of priority.
            keep_going: Return a job's error, instead of stopping the others and raising it.

        Returns:
            The outcome of each job, by name.
        """
        resources = choose_job_resources(self.list_nodes(), len(jobs), self.gpus_per_job)
        outcomes: dict[str, Outcome] = {}
        running: dict[str, RunningJob] = {}
        try:
            while len(outcomes) < len(jobs):
                for job in jobs:
                    is_waiting = job.name not in outcomes and job.name not in running
                    if is_waiting and outcomes.keys() >= set(job.dependencies):
                        if job.prepare:
                            job.prepare()
                        running[job.name] = self.start_job(
                            job, scheduling_strategy="SPREAD", **resources
                        )
                time.sleep(POLL_INTERVAL)
                for name, attempt in list(running.items()):
                    if (outcome := attempt.poll()) is None:
                        continue
                    del running[name]
                    error = outcome.error
                    if isinstance(error, WorkerDiedError) and attempt.attempt < MAX_ATTEMPTS:
                        log.warning("[%s] Resuming, because %s", name, error)
                        running[name] = self._retry_job(attempt, [*running.values()], resources)
                    elif error and not keep_going:
                        raise type(error)(f"{name}: {error}")
                    else:
                        outcomes[name] = outcome
                        if error:
                            log.warning("[%s] %s", name, error)
                        log.info("[%s] Ended: %d of %d jobs", name, len(outcomes), len(jobs))
        finally:
            stop_jobs([*running.values()])
        return {job.name: outcomes[job.name] for job in jobs}

    def _retry_job(
        self, failed: RunningJob, running: Sequence[RunningJob], resources: dict[str, int]
    ) -> RunningJob:
        """Start the next attempt on the least busy node other than that of `failed`."""
        busy_ids = [attempt.node_id for attempt in running]
        node = min(
            (node for node in self.list_nodes() if node.id != failed.node_id),
            key=lambda node: busy_ids.count(node.id) / node.cpu_count,
            default=None,
        )
        if node is None:
            log.warning("[%s] No other node is alive, so it waits for any node", failed.job.name)
        strategy = select_node(node, soft=True) if node else "SPREAD"
        return self.start_job(
            failed.job, failed.attempt + 1, scheduling_strategy=strategy, **resources
        )


def run_jobs_locally(jobs: Sequence[Job]) -> dict[str, Outcome]:
    """Run `jobs` in order in this process, as `RayCluster.run_jobs` does with `keep_going`."""
    outcomes = {}
    for number, job in enumerate(jobs, 1):
        log.info("\nJob %d of %d: %s", number, len(jobs), job.name)
        if job.prepare:
            job.prepare()
        outcomes[job.name] = Outcome.capture(partial(job.function, JobContext(is_retry=False)))
        if error := outcomes[job.name].error:
            log.warning("[%s] %s", job.name, error)
    return outcomes


def choose_job_resources(nodes: Sequence[Node], job_count: int, gpus: int) -> dict[str, int]:
    """Return the request of each of `job_count` jobs that need `gpus` GPUs. It fits every node."""
    if gpus:
        cpus = min((node.cpu_count * gpus // node.gpu_count for node in nodes), default=1)
    else:
        jobs_per_node = max(1, -(-job_count // max(1, len(nodes))))
        node_cpus = min((node.cpu_count for node in nodes), default=1)
        cpus = min(node_cpus, max(MIN_CPUS_PER_JOB, node_cpus // jobs_per_node))
    return {"num_cpus": max(1, cpus), "num_gpus": gpus}


def select_node(node: Node, soft: bool = False) -> Any:
    """Return Ray's scheduling strategy for `node`. If `soft`, another replaces a dead one."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node.id, soft=soft)


def stop_jobs(jobs: Sequence[RunningJob]) -> None:
    """Interrupt `jobs`, and kill those that outlast STOP_TIMEOUT or a further Ctrl-C."""
    deadline = time.monotonic() + STOP_TIMEOUT
    try:
        for job in jobs:
            job.interrupt()
        while jobs and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
            jobs = [job for job in jobs if job.poll() is None]
    finally:
        for job in jobs:
            job.kill()


def _is_ready(reference: Any) -> bool:
    import ray

    return bool(ray.wait([reference], timeout=0)[0])

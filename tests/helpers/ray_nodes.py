"""A Ray cluster of local nodes, which listens on loopback and contacts no other address."""

import contextlib
import tempfile
import threading
import time

import psutil
import pytest

NODE_OPTIONS = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0}
# Declare a killed node dead after a few seconds, and start workers only on demand.
SYSTEM_CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


class LocalCluster:
    """A head, to which the driver connects, and a second node that a test may kill."""

    def __init__(self, cluster):
        self._cluster, self._second_node = cluster, None
        self.address = cluster.address
        self.head_id = cluster.head_node.node_id
        self.log_directory = cluster.head_node.get_logs_dir_path()

    def start_second_node(self):
        self._second_node = self._second_node or self._cluster.add_node(**NODE_OPTIONS)

    def list_second_node_processes(self):
        raylet = psutil.Process(self._second_node.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def kill_second_node(self):
        """Kill all of its processes at once, as a power failure would."""
        for process in self.list_second_node_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node, self._second_node = self._second_node, None
        self._cluster.remove_node(node, allow_graceful=False)

    def list_files_open_on_second_node(self):
        paths = []
        for process in self.list_second_node_processes():
            with contextlib.suppress(psutil.Error):
                paths += [file.path for file in process.open_files()]
        return paths


@contextlib.contextmanager
def start_local_cluster():
    # A short path, since Ray puts Unix sockets in it.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as root:
        patch.setenv("RAY_TMPDIR", root)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Otherwise Ray finds its own IP address from the route to a public DNS server.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        pytest.importorskip("ray")
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        # The API server queries the clouds' metadata addresses, even without usage statistics.
        patch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
        cluster = Cluster(shutdown_at_exit=False, enable_token_auth=False)
        try:
            cluster.add_node(
                **NODE_OPTIONS,
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
                _system_config=SYSTEM_CONFIG,
            )
            yield LocalCluster(cluster)
        finally:
            cluster.shutdown()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def run_in_thread(function):
    """Run `function` during the block, and then raise its exception, if any."""
    errors = []

    def call():
        try:
            function()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    yield
    thread.join()
    if errors:
        raise errors[0]

"""Jobs and commands on two local Ray nodes. They are in one file, so that they share a cluster."""

import http.client
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

import vda
from tests.helpers.cameras import add_haze, read_images, save_video
from tests.helpers.ray_nodes import run_in_thread, start_local_cluster, wait_until
from tests.helpers.support import (
    TOY_CONFIG,
    as_in_a_terminal,
    same_weights,
    saved_weights,
    toy_settings,
)
from vda.data.camera_list import Camera
from vda.engine import ray_cluster, ray_worker
from vda.engine.ray_cluster import Job, Node, choose_job_resources, connect_cluster
from vda.errors import UserError
from vda.outputs import LOCK_NAME, OutputDirectory
from vda.serving.cluster_stream import divide_cameras
from vda.video.recipe import Recipe

CAMERA_URL = "rtsp://admin:hunter2secret@127.0.0.1/stream"
STREAM_FRAME_COUNT = 128


@pytest.fixture(scope="module")
def shared_cluster():
    with start_local_cluster() as cluster:
        yield cluster


@pytest.fixture
def nodes(shared_cluster):
    shared_cluster.start_second_node()
    return shared_cluster


def run_jobs(nodes, directory, jobs, **options):
    with connect_cluster(nodes.address, "auto") as cluster, cluster.share_directory(directory):
        return cluster.run_jobs(jobs, **options)


def list_files(directory):
    files = filter(Path.is_file, directory.rglob("*"))
    return sorted(str(file.relative_to(directory)) for file in files if "tfevents" not in file.name)


def test_jobs_get_paths_and_variables_and_return_redacted_logs_and_errors(
    nodes, tmp_path, monkeypatch, caplog
):
    def write_file(_):
        logging.getLogger("vda.test").warning("cannot open %s", CAMERA_URL)
        os.write(2, f"from a C library: {CAMERA_URL}\n".encode())
        Path("out/first.txt").write_text(os.environ["VDA_DATASETS"])

    def raise_user_error(_):
        raise UserError(f"{CAMERA_URL}: {Path('out/first.txt').read_text()}")

    def raise_other_error(_):
        raise ValueError(CAMERA_URL)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VDA_DATASETS", "from the driver")
    Path("out").mkdir()
    caplog.set_level(logging.INFO, "vda")
    jobs = [
        Job("first", write_file),
        Job("second", raise_user_error, dependencies=["first"]),
        Job("third", raise_other_error),
    ]
    first, second, third = run_jobs(nodes, Path("out"), jobs, keep_going=True).values()
    assert first.error is None and list_files(tmp_path) == ["out/first.txt"]
    with pytest.raises(UserError, match=r"^rtsp://\*\*\*@127.0.0.1/stream: from the driver$"):
        second.unwrap()
    assert "ValueError: rtsp://***@" in str(third.error)
    levels = {record.getMessage(): record.levelname for record in caplog.records}
    assert levels["[first] cannot open rtsp://***@127.0.0.1/stream"] == "WARNING"
    assert levels["[first] from a C library: rtsp://***@127.0.0.1/stream"] == "INFO"
    log_files = [*filter(Path.is_file, Path(nodes.log_directory).rglob("*"))]
    assert log_files and not [file for file in log_files if b"hunter2" in file.read_bytes()]


def test_retry_runs_on_other_node_despite_stale_lock(nodes, tmp_path, monkeypatch):
    def die_once(context):
        import ray

        node_id = ray.get_runtime_context().get_node_id()
        if not context.is_retry:
            (tmp_path / "node").write_text(node_id)
            time.sleep(0.5)  # until the driver has seen it start
            os.kill(os.getpid(), signal.SIGKILL)
        with OutputDirectory(tmp_path).lock():
            return node_id

    monkeypatch.setattr(ray_cluster, "STALE_LOCK_TIMEOUT", 0.1)
    with FileLock(tmp_path / LOCK_NAME):
        outcomes = run_jobs(nodes, tmp_path, [Job("job", die_once, [tmp_path])])
    assert outcomes["job"].unwrap() != (tmp_path / "node").read_text()


def test_nodes_must_share_files_and_version(nodes, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="has a GPU"), connect_cluster(nodes.address, "cuda"):
        pass
    with connect_cluster(nodes.address, "cpu") as cluster:
        monkeypatch.chdir(tmp_path)
        Path("local").mkdir()
        monkeypatch.setattr(Path, "cwd", lambda: tmp_path / "not mounted")
        with pytest.raises(UserError, match="cannot write to local"):
            cluster.share_directory(Path("local")).__enter__()
        monkeypatch.setattr(ray_worker, "_compute_source_digest", lambda: "other")
        with pytest.raises(UserError, match="another version of vda"):
            cluster.share_directory(tmp_path).__enter__()
    assert list_files(tmp_path) == []


DRIVER_SCRIPT = """
import os, pathlib, sys, time
from vda.engine.ray_cluster import Job, connect_cluster

def run_forever(_):
    try:
        pathlib.Path("pid").write_text(str(os.getpid()))
        while True:
            time.sleep(0.05)
    finally:
        pathlib.Path("cleaned").touch()

with connect_cluster(sys.argv[1], "cpu") as cluster, cluster.share_directory(pathlib.Path()):
    cluster.run_jobs([Job("forever", run_forever)])
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_job_ends_with_its_driver(nodes, tmp_path, stop_signal):
    command, pid_file = [sys.executable, "-c", DRIVER_SCRIPT, nodes.address], tmp_path / "pid"
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=as_in_a_terminal) as driver:
        try:
            pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
            driver.send_signal(stop_signal)
            wait_until(lambda: not psutil.pid_exists(pid), timeout=20)
        finally:
            driver.kill()
    assert (tmp_path / "cleaned").exists() or stop_signal == signal.SIGKILL


def test_bad_address_device_or_installation_is_refused(shared_cluster, monkeypatch):
    def get_error(address, device="cpu"):
        with pytest.raises(UserError) as error, connect_cluster(address, device):
            pass
        return str(error.value)

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Connection refused" in get_error(f"127.0.0.1:{unused.getsockname()[1]}")
    assert "expected auto, HOST:PORT" in get_error("local")
    assert "must be auto, cpu or cuda" in get_error(shared_cluster.address, "cuda:1")
    monkeypatch.setitem(sys.modules, "ray", None)
    assert '[ray]"' in get_error(shared_cluster.address)


@pytest.mark.parametrize(
    ("sizes", "job_count", "gpus", "expected_cpus"),
    [
        ([(64, 8), (16, 1)], 20, 1, 8),
        ([(64, 8)], 20, 2, 16),
        ([(2, 4)], 20, 1, 1),
        ([(32, 0), (32, 0)], 2, 0, 32),
        ([(32, 0), (32, 0)], 3, 0, 16),
        ([(32, 0), (32, 0)], 100, 0, 4),
        ([(32, 0), (2, 0)], 100, 0, 2),
    ],
)
def test_job_resources_fit_every_node(sizes, job_count, gpus, expected_cpus):
    cluster_nodes = [Node("", "", *size) for size in sizes]
    expected = {"num_cpus": expected_cpus, "num_gpus": gpus}
    assert choose_job_resources(cluster_nodes, job_count, gpus) == expected


def test_cameras_are_divided_by_capacity_and_load():
    cameras = [Camera(name=name, input="") for name in "abcdef"]
    large, small = Node("large", "", 8, 2), Node("small", "", 4, 1)

    def divide(loads, uses_gpus):
        groups = divide_cameras(cameras, loads, uses_gpus)
        assert sorted(row.name for _, share in groups for row in share) == list("abcdef")
        return [(node.id, len(share)) for node, share in groups]

    assert divide({large: 0, small: 0}, False) == [("large", 4), ("small", 2)]
    assert divide({large: 0, small: 0}, True) == [("large", 2), ("large", 2), ("small", 2)]
    assert divide({large: 0, small: 3}, False) == [("large", 6)]


def test_study_equals_local_one_after_node_is_killed(nodes, toy_data, tmp_path, caplog):
    def run_study(name, **options):
        settings = {
            "ADAPT.DA_FASTER": "{}",
            "STUDY.SEEDS": 0,
            "STUDY.ORACLE": toy_data / "fog/train/labels.json",
            "SOLVER.MAX_ITER": 8,
            "SOLVER.CHECKPOINT_PERIOD": 2,
        }
        settings = toy_settings(toy_data, tmp_path / name, settings)
        return vda.transfer(vda.StudyConfig.load(TOY_CONFIG, settings), **options)

    def has_checkpoint_on_second_node():
        locks = [Path(path) for path in nodes.list_files_open_on_second_node() if LOCK_NAME in path]
        return any(lock.with_name("checkpoint.pt").exists() for lock in locks)

    def kill_second_node():
        wait_until(has_checkpoint_on_second_node)
        nodes.kill_second_node()

    caplog.set_level(logging.INFO, "vda")
    with run_in_thread(kill_second_node):
        run_study("cluster", ray_address=nodes.address)
    assert "Resuming, because its process died" in caplog.text
    assert f"] Resuming {tmp_path}/cluster/runs/" in caplog.text
    assert "[da faster, seed 0] Reusing the first" in caplog.text
    metrics = run_study("local")
    assert list_files(tmp_path / "cluster") == list_files(tmp_path / "local")
    for row in metrics["rows"].values():
        [run] = row["runs"]
        assert same_weights(
            *(saved_weights(tmp_path / name / run) for name in ("cluster", "local"))
        )


def test_cameras_resume_with_validated_model_after_node_is_killed(
    nodes, trained_run, large_toy_data, tmp_path
):
    images = [add_haze(image) for image in read_images(large_toy_data / "clear/val/video.mp4")]
    videos = [save_video(tmp_path / f"{name}.mp4", images[:STREAM_FRAME_COUNT]) for name in "ab"]
    output, killed, recipe = tmp_path / "out", {}, Recipe(effort=3, views=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def request(path, method="GET"):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        with closing(connection):
            connection.request(method, path)
            response = connection.getresponse()
            assert response.status == 200
            return response.read()

    def find_camera_on_second_node():
        locks = [Path(path) for path in nodes.list_files_open_on_second_node() if LOCK_NAME in path]
        return next((lock.parent.name for lock in locks), None)

    def kill_second_node():
        name = wait_until(find_camera_on_second_node)
        other_name = "b" if name == "a" else "a"
        wait_until(lambda: json.loads(request(f"/cameras/{other_name}"))["state"] == "running")
        request(f"/cameras/{other_name}/pause", "POST")  # which shortens the test
        wait_until(lambda: json.loads(request(f"/cameras/{name}"))["serving_model"])
        assert request(f"/cameras/{name}/frame.jpg").startswith(b"\xff\xd8")
        status = json.loads(request(f"/cameras/{name}/pause", "POST"))
        nodes.kill_second_node()
        killed.update(status)

    with run_in_thread(kill_second_node):
        metrics = vda.stream(
            trained_run, videos, output, serve=port, ray_address=nodes.address, recipe=recipe
        )
    assert killed["learning"] == "paused" and killed["frames"] < STREAM_FRAME_COUNT
    resumed = metrics["cameras"][killed["name"]]
    assert [row["name"] for row in resumed["models"] if row["serving"]] == [killed["serving_model"]]
    for name, camera in metrics["cameras"].items():
        assert (camera["state"], camera["frames"]) == ("finished", STREAM_FRAME_COUNT)
        assert f"cameras/{name}/" in (output / "report.html").read_text()
    first_rows, second_rows = (
        (output / f"cameras/{name}/detections.txt").read_text().splitlines() for name in "ab"
    )
    assert first_rows[:20] == second_rows[:20]

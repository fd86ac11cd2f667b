"""Resuming interrupted runs, with one process and with two."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers.support import (
    ALL_METHODS,
    ROOT,
    TOY_CONFIG,
    as_in_a_terminal,
    same_weights,
    saved_weights,
    toy_config,
    toy_settings,
    vda,
    weights_after,
)
from vda.detection.train import train
from vda.engine.checkpoint import load_checkpoint

TRAIN_NET = [str(ROOT / "tools/train_net.py"), "--config-file", TOY_CONFIG]
RUN_SETTINGS = ALL_METHODS | {
    "SOLVER.MAX_ITER": 16,
    "SOLVER.CHECKPOINT_PERIOD": 1,
    "ADAPT.BURN_IN": 0.25,
}


def interrupt_run(arguments, checkpoint, delay, signal_number=signal.SIGKILL):
    """Start a run, signal it `delay` seconds after it writes `checkpoint`, and return stderr."""

    def get_checkpoint_mtime():
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None

    initial_mtime = get_checkpoint_mtime()
    command = [sys.executable, *TRAIN_NET, *arguments]
    with subprocess.Popen(
        command,
        preexec_fn=as_in_a_terminal,
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while get_checkpoint_mtime() == initial_mtime:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        time.sleep(delay)
        os.killpg(process.pid, signal_number)
        return process.stderr.read()


def test_repeatedly_killed_run_matches_uninterrupted_weights(toy_data, tmp_path):
    expected = weights_after(toy_data, tmp_path / "uninterrupted", RUN_SETTINGS)
    run_directory, rng = tmp_path / "interrupted", random.Random(0)
    for signal_number in signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        arguments = ["--resume", *toy_settings(toy_data, run_directory, RUN_SETTINGS)]
        assert "Traceback" not in interrupt_run(
            arguments, run_directory / "checkpoint.pt", rng.uniform(0, 0.2), signal_number
        )
    assert 3 <= load_checkpoint(run_directory / "checkpoint.pt")["steps_done"] < 16
    assert same_weights(weights_after(toy_data, run_directory, RUN_SETTINGS, resume=True), expected)


def test_run_resumes_after_crash_before_every_rename(toy_data, tmp_path, monkeypatch):
    class SimulatedCrash(BaseException):
        pass

    settings = RUN_SETTINGS | {"SOLVER.MAX_ITER": 3, "ADAPT.BURN_IN": 0.5, "SOLVER.ACCUMULATE": 2}
    settings["DATASETS.TEST"] = toy_data / "fog/val/labels.json"
    expected = weights_after(toy_data, tmp_path / "uninterrupted", settings)
    original_replace, crash_points = Path.replace, []

    def crash_once_per_rename(temporary_path, path):
        global_step = (
            load_checkpoint(temporary_path)["steps_done"] if path.suffix == ".pt" else None
        )
        if (path.name, global_step) not in crash_points:
            crash_points.append((path.name, global_step))
            raise SimulatedCrash
        return original_replace(temporary_path, path)

    monkeypatch.setattr(Path, "replace", crash_once_per_rename)
    monkeypatch.setattr("vda.detection.training.results.write_report", lambda *_: None)
    run_directory = tmp_path / "interrupted"
    while not (run_directory / "metrics.json").exists():
        with suppress(SimulatedCrash):
            train(toy_config(toy_data, run_directory, settings), resume=True)
    assert {("checkpoint.pt", 1), ("checkpoint.pt", 3), ("model", None)} <= set(crash_points)
    assert same_weights(saved_weights(run_directory), expected)


def test_resumed_two_process_run_matches_torchrun(toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    spawn_arguments = [
        "--num-gpus",
        "2",
        "--resume",
        *toy_settings(toy_data, tmp_path / "spawned", RUN_SETTINGS),
    ]
    interrupt_run(spawn_arguments, tmp_path / "spawned/checkpoint.pt", 0.3)
    assert load_checkpoint(tmp_path / "spawned/checkpoint.pt")["steps_done"] < 16
    subprocess.run([sys.executable, *TRAIN_NET, *spawn_arguments], check=True, timeout=200)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = toy_settings(toy_data, tmp_path / "torchrun", RUN_SETTINGS)
    subprocess.run([*torchrun, *loopback, *TRAIN_NET, *settings], check=True, timeout=200)
    assert same_weights(saved_weights(tmp_path / "spawned"), saved_weights(tmp_path / "torchrun"))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_killed_worker_stops_all_processes_and_keeps_checkpoint(toy_data, tmp_path):
    settings = toy_settings(toy_data, tmp_path, RUN_SETTINGS | {"SOLVER.MAX_ITER": 10_000})
    command = [sys.executable, *TRAIN_NET, "--num-gpus", "2", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "checkpoint.pt").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        child_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(child_pids[-1]), signal.SIGKILL)
        _, stderr = process.communicate(timeout=60)  # waits for all that hold the pipe
    assert process.returncode and "--resume" in stderr and "Traceback" not in stderr
    assert load_checkpoint(tmp_path / "checkpoint.pt")["steps_done"] > 0


def test_worker_user_error_is_reported_without_traceback(toy_data, tmp_path):
    settings = toy_settings(toy_data, tmp_path, {"DATASETS.TEST": "missing.json"})
    result = vda("train", "--config-file", TOY_CONFIG, "--num-gpus", 2, *settings)
    assert result.returncode == 1 and "missing.json: no such dataset" in result.stderr
    assert "Traceback" not in result.stderr

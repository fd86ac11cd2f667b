"""Measure `vda stream` on many RTSP cameras, served on loopback by GStreamer. Linux only.

    python tools/benchmarks/streams.py throughput MODEL.pt VIDEO   # beside Ultralytics
    python tools/benchmarks/streams.py memory MODEL VIDEO          # beside a process per camera
    python tools/benchmarks/streams.py latency MODEL VIDEO         # with and without learning
    python tools/benchmarks/streams.py soak MODEL VIDEO --seconds 3600

Every camera loops the start of VIDEO. Memory is the proportional set size of a command and its
children. Arguments that this script does not know are passed to `vda stream`.
"""

import argparse
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import psutil

from vda.data.frames import open_source
from vda.detection.detectors import load_detector

CLIP_FRAME_COUNT, KEY_FRAME_PERIOD = 190, 10
START_TIMEOUT_SECONDS = 600
SECONDS_BETWEEN_FAULTS = 120  # of each camera, on average
SOAK_REPORT_COUNT = 12
ULTRALYTICS_SCRIPT = """
import itertools, sys, time
from ultralytics import YOLO
model, streams, count, warmup_seconds, seconds = *sys.argv[1:3], *map(float, sys.argv[3:])
results, times = YOLO(model).track(streams, stream=True, verbose=False), []
# The results of a batch arrive together, so whole batches are timed.
for _ in itertools.islice(results, 0, None, int(count)):
    times.append(time.monotonic())
    timed = [value for value in times if value > times[0] + warmup_seconds]
    if timed and timed[-1] > timed[0] + seconds:
        break
print("rate", count * (len(timed) - 1) / (timed[-1] - timed[0]), flush=True)
sys.stdin.read()
"""


def encode_clip(images: Sequence[np.ndarray], frame_rate: int) -> list[bytes]:
    """Return `images` as H.264 access units, without B-frames, as a camera sends them."""
    codec = av.CodecContext.create("libx264", "w")
    assert isinstance(codec, av.VideoCodecContext)
    codec.height, codec.width = (side // 2 * 2 for side in images[0].shape[:2])
    codec.pix_fmt, codec.time_base = "yuv420p", Fraction(1, frame_rate)
    codec.framerate, codec.gop_size = Fraction(frame_rate), KEY_FRAME_PERIOD
    codec.options = {"preset": "veryfast", "tune": "zerolatency"}
    frames = [av.VideoFrame.from_ndarray(image) for image in images]
    return [bytes(packet) for frame in [*frames, None] for packet in codec.encode(frame)]


@contextmanager
def run_process(*command: object, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Run `command` with a pipe as its standard input and output, and kill it on exit."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def measure_mebibytes(process: subprocess.Popen[str]) -> list[float]:
    """Return the proportional set size of `process`, and then that of each child."""
    parent = psutil.Process(process.pid)
    return [row.memory_full_info().pss / 2**20 for row in (parent, *parent.children())]


class Benchmark:
    """The measurements, for the parsed `arguments` and further `vda_options`, in `directory`."""

    def __init__(
        self, arguments: argparse.Namespace, vda_options: list[str], directory: Path
    ) -> None:
        self._arguments, self._vda_options, self._directory = arguments, vda_options, directory
        frames = open_source(arguments.video).frames(range(1, CLIP_FRAME_COUNT + 1))
        self._images = [frame.picture for frame in frames]
        self._ports: dict[int, int] = {}  # of each page, by process id

    @contextmanager
    def serve_cameras(
        self, frame_rate: int, clips: Sequence[Sequence[np.ndarray]] = (), fault_seconds: int = 0
    ) -> Iterator[list[str]]:
        """Run the cameras on `clips`, by default VIDEO, and yield their URLs."""
        path, count = self._directory / "clips.pickle", self._arguments.cameras
        clips = clips or [self._images]
        path.write_bytes(pickle.dumps([encode_clip(images, frame_rate) for images in clips]))
        scheme = "http" if self._arguments.http else "rtsp"
        script = Path(__file__).with_name(f"{scheme}_cameras.py")
        command: list[object] = [sys.executable, script, path, frame_rate]
        if scheme == "rtsp":
            command = ["/usr/bin/python3", script, path, count, frame_rate, fault_seconds]
        with run_process(*command) as server:
            assert server.stdout
            port = int(server.stdout.readline())
            yield [f"{scheme}://127.0.0.1:{port}/{index}" for index in range(count)]
            server.kill()
            if faults := Counter(server.stdout.read().split()):
                print("faults:", dict(faults))

    @contextmanager
    def run_vda(
        self, urls: Sequence[str], name: str, *options: str
    ) -> Iterator[subprocess.Popen[str]]:
        """Run `vda stream` on `urls` in the directory `name`, with its log in `name.log`."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        output = self._directory / name
        command = [sys.executable, "-m", "vda", "stream", self._arguments.model, *urls]
        command += ["--output", output, "--serve", port, *options, *self._vda_options]
        with (
            output.with_suffix(".log").open("a") as log,
            run_process(*command, stderr=log) as process,
        ):
            self._ports[process.pid] = port
            yield process

    def open_page(
        self, process: subprocess.Popen[str], path: str, body: bytes | None = None
    ) -> Any:
        """Return the response for `path` on the page of `process`. A `body` makes it a POST."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{self._ports[process.pid]}/{path}", body)

    def read_statuses(self, process: subprocess.Popen[str]) -> list[dict[str, Any]]:
        """Return the status of each camera of the `vda stream` that `process` runs."""
        with self.open_page(process, "status") as response:
            return json.load(response)["cameras"]

    def wait_until(
        self, process: subprocess.Popen[str], condition: Callable[[list[dict[str, Any]]], bool]
    ) -> None:
        """Wait until `condition` holds for the statuses of `process`."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if condition(self.read_statuses(process)):
                    return
            time.sleep(1)
        logs = "".join(path.read_text() for path in self._directory.glob("*.log"))
        sys.exit(f"vda stream did not start:\n{logs}")

    def wait_for_frames(self, process: subprocess.Popen[str]) -> None:
        self.wait_until(process, lambda rows: all(row["frames"] for row in rows))

    def measure_frame_rate(self, urls: Sequence[str], name: str, *options: str) -> float:
        """Print and return the total frame rate of `vda stream` with `options`."""
        with self.run_vda(urls, name, *options) as process:
            self.wait_for_frames(process)
            time.sleep(self._arguments.warmup)
            start_time, before = time.monotonic(), self.read_statuses(process)
            time.sleep(self._arguments.seconds)
            end_time, after = time.monotonic(), self.read_statuses(process)
            counts = [new["frames"] - old["frames"] for old, new in zip(before, after, strict=True)]
            rates = np.divide(counts, end_time - start_time)
            print(
                f"{name}: {rates.sum():.1f} frames/s, {rates.min():.2f} to {rates.max():.2f} a "
                f"camera, median p95 latency {1000 * np.median(list_latencies(after)):.0f} ms, "
                f"{sum(measure_mebibytes(process)):.0f} MiB",
                flush=True,
            )
        return float(rates.sum())

    def measure_ultralytics(self, urls: Sequence[str]) -> float:
        """Print and return the total frame rate of Ultralytics' `track` on `urls`."""
        arguments, streams = self._arguments, self._directory / "cameras.streams"
        streams.write_text("\n".join(urls))
        settings = arguments.model, streams, len(urls), arguments.warmup, arguments.seconds
        offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
        environment = os.environ | offline | {"YOLO_CONFIG_DIR": str(self._directory)}
        with run_process(
            sys.executable, "-c", ULTRALYTICS_SCRIPT, *settings, env=environment
        ) as process:
            assert process.stdout
            rate = next(float(line[5:]) for line in process.stdout if line.startswith("rate "))
            memory = sum(measure_mebibytes(process))
        print(f"ultralytics: {rate:.1f} frames/s, {memory:.0f} MiB", flush=True)
        return rate

    def compare_throughput(self) -> None:
        with self.serve_cameras(self._arguments.frame_rate) as urls:
            peer_rate = self.measure_ultralytics(urls)
            for name, options in ("vda-no-adapt", ["--no-adapt"]), ("vda", []):
                rate = self.measure_frame_rate(urls, name, *options)
                print(f"  {rate / peer_rate:.2f} times Ultralytics", flush=True)

    def compare_memory(self) -> None:
        with self.serve_cameras(self._arguments.frame_rate) as urls:
            self.measure_frame_rate(urls, "vda-no-adapt", "--no-adapt")
            with ExitStack() as stack:
                processes = [
                    stack.enter_context(self.run_vda([url], f"single-{index}", "--no-adapt"))
                    for index, url in enumerate(urls)
                ]
                for process in processes:
                    self.wait_for_frames(process)
                time.sleep(self._arguments.warmup + self._arguments.seconds)
                memory = sum(sum(measure_mebibytes(process)) for process in processes)
                print(f"{len(urls)} processes with --no-adapt: {memory:.0f} MiB")

    def compare_latency(self) -> None:
        """Find the capacity, and then serve half of it on hazy cameras, which need training."""
        arguments, clips = self._arguments, [[*map(add_haze, self._images)]]
        with self.serve_cameras(arguments.frame_rate, clips) as urls:
            capacity = self.measure_frame_rate(urls, "capacity", "--no-adapt")
        frame_rate = max(1, round(capacity / 2 / arguments.cameras))
        print(f"{frame_rate} frames/s a camera is {frame_rate * len(urls) / capacity:.0%} of that")
        latencies: dict[str, list[float]] = {"pause": [], "continue": []}
        with (
            self.serve_cameras(frame_rate, clips) as urls,
            self.run_vda(urls, "latency") as process,
        ):
            self.wait_for_frames(process)
            self.wait_until(process, lambda rows: count_learning(rows) > 0)
            # One process, since the cameras' phases decide how often their frames collide.
            for action, fraction in ("pause", 0.5), ("continue", 1), ("pause", 0.5):
                for status in self.read_statuses(process):
                    self.open_page(process, f"cameras/{status['name']}/{action}", b"").close()
                latencies[action] += self._measure_latency(process, action, fraction)
        paused, learning = (np.percentile(values, 95) for values in latencies.values())
        print(f"p95 {1000 * paused:.0f} ms paused, {learning / paused - 1:+.0%} with learning")

    def _measure_latency(
        self, process: subprocess.Popen[str], name: str, fraction: float
    ) -> list[float]:
        """Return the latency of all cameras' frames in a `fraction` of the measurement time."""
        time.sleep(self._arguments.warmup)
        seconds, children = (
            fraction * self._arguments.seconds,
            psutil.Process(process.pid).children(),
        )
        start_cpu_seconds = sum(sum(child.cpu_times()[:2]) for child in children)
        latencies, end_time = [], time.monotonic() + seconds
        with self.open_page(process, "detections") as lines:
            while time.monotonic() < end_time:
                latencies.append(json.loads(next(lines))["latency"])
        cpu_seconds = sum(sum(child.cpu_times()[:2]) for child in children) - start_cpu_seconds
        p50, p95 = np.percentile(latencies, [50, 95])
        print(
            f"{name}: {len(latencies) / seconds:.1f} frames/s, latency p50 {1000 * p50:.0f} ms, "
            f"p95 {1000 * p95:.0f} ms, the learner used {cpu_seconds / seconds:.2f} cores",
            flush=True,
        )
        return latencies

    def run_soak(self) -> None:
        hazy = [*map(add_haze, self._images)]
        clips = [hazy, self._images, [cv2.resize(image, None, fx=1.5, fy=1.5) for image in hazy]]
        arguments = self._arguments
        with self.serve_cameras(arguments.frame_rate, clips, SECONDS_BETWEEN_FAULTS) as urls:
            with self.run_vda(urls, "soak") as process:
                self.wait_for_frames(process)
                start_time = time.monotonic()
                for index in range(1, SOAK_REPORT_COUNT + 1):
                    end_time = start_time + arguments.seconds * index / SOAK_REPORT_COUNT
                    time.sleep(max(0, end_time - time.monotonic()))
                    statuses = self.read_statuses(process)
                    print(
                        f"{(time.monotonic() - start_time) / 60:.0f} min: "
                        f"MiB {np.round(measure_mebibytes(process)).astype(int).tolist()}, "
                        f"{psutil.Process(process.pid).num_threads()} threads, "
                        f"{psutil.Process(process.pid).num_fds()} descriptors, "
                        f"{sum(row['frames'] for row in statuses)} frames, "
                        f"{len(list_models(statuses))} models, "
                        f"{dict(Counter(row['state'] for row in statuses))}",
                        flush=True,
                    )
            with self.run_vda(urls, "soak", "--resume") as process:  # the first got SIGKILL
                self.wait_until(
                    process, lambda rows: all(row["state"] != "connecting" for row in rows)
                )
                self.wait_for_frames(process)
                resumed_statuses = self.read_statuses(process)
        before, after = list_models(statuses), list_models(resumed_statuses)
        for name, model in before & after:
            load_detector(self._directory / "soak/cameras" / name / "models" / model)
        print(f"after SIGKILL and --resume, {len(before & after)} of {len(before)} models load")
        for label, rows in ("before", statuses), ("after", resumed_statuses):
            print(f"{label}: {sum(bool(row['serving_model']) for row in rows)} adapted cameras")
        log = (self._directory / "soak.log").read_text()
        print({text: log.count(text) for text in ("Traceback", "learning failed", "has stopped")})


def add_haze(image: np.ndarray) -> np.ndarray:
    return (image * 0.17 + 190).astype(np.uint8)


def count_learning(statuses: Sequence[dict[str, Any]]) -> int:
    return sum(status["learning"] == "active" for status in statuses)


def list_latencies(statuses: Sequence[dict[str, Any]]) -> list[float]:
    return [status["latency_p95"] for status in statuses]


def list_models(statuses: Sequence[dict[str, Any]]) -> set[tuple[str, str]]:
    return {(status["name"], model["name"]) for status in statuses for model in status["models"]}


def main() -> None:
    measurements = {
        "throughput": Benchmark.compare_throughput,
        "memory": Benchmark.compare_memory,
        "latency": Benchmark.compare_latency,
        "soak": Benchmark.run_soak,
    }
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("--cameras", type=int, default=16)
    parser.add_argument("--frame-rate", type=int, default=10, help="of each camera")
    parser.add_argument("--seconds", type=float, default=60, help="of each measurement")
    parser.add_argument("--warmup", type=float, default=10, help="seconds before each")
    parser.add_argument("--http", action="store_true", help="serve raw H.264, without GStreamer")
    parser.add_argument("--directory", type=Path, help="where to keep the outputs and the logs")
    arguments, vda_options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        measurements[arguments.measurement](Benchmark(arguments, vda_options, directory))


if __name__ == "__main__":
    main()

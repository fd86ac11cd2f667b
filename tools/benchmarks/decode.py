"""Time decoding to RGB with vda and with OpenCV's VideoCapture, and compare their last frames.

    python tools/benchmarks/decode.py VIDEO... [--frames 150] [--first 1] [--work 0] [--make-4k]

--work sleeps that many milliseconds after each frame, to simulate a detector on a GPU. --make-4k
times a 3840x2160 copy of each video instead.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from vda.data.frames import open_source, write_video

REPEAT_COUNT = 3


def read_with_opencv(video: Path, frame_range: range) -> Iterator[np.ndarray]:
    """Yield the RGB images of `frame_range` in `video`, decoded by OpenCV."""
    capture = cv2.VideoCapture(str(video))
    for number in range(1, frame_range.stop):
        if capture.grab() and number in frame_range:
            yield cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)


def read_with_vda(video: Path, frame_range: range) -> Iterator[np.ndarray]:
    """Return the RGB images of `frame_range` in `video`, decoded by `open_source`."""
    return (frame.picture for frame in open_source(video).frames(frame_range))


def compare_readers(video: Path, frame_range: range, work_ms: float) -> str:
    """Return both readers' median times per frame over `frame_range` of `video`, as one line.

    Each reader's consumer sleeps `work_ms` milliseconds per frame.
    """
    readers = {"OpenCV": read_with_opencv, "vda": read_with_vda}
    wall_ms: dict[str, list[float]] = {name: [] for name in readers}
    cpu_ms: dict[str, list[float]] = {name: [] for name in readers}
    last_images = {}
    for _ in range(REPEAT_COUNT):
        for name, read_images in readers.items():
            wall_start, cpu_start, frame_count = time.perf_counter(), time.process_time(), 0
            for image in read_images(video, frame_range):
                last_images[name] = image
                frame_count += 1
                if work_ms:
                    time.sleep(work_ms / 1000)
            wall_ms[name].append(1000 * (time.perf_counter() - wall_start) / frame_count)
            cpu_ms[name].append(1000 * (time.process_time() - cpu_start) / frame_count)
    timings = ", ".join(
        f"{name} {statistics.median(wall_ms[name]):.1f} ms per frame "
        f"(CPU {statistics.median(cpu_ms[name]):.1f})"
        for name in readers
    )
    height, width = last_images["vda"].shape[:2]
    difference = cv2.absdiff(last_images["OpenCV"], last_images["vda"]).max()
    return f"{width}x{height}: {timings}; the last frames differ by at most {difference}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--frames", type=int, default=150)
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--work", type=float, default=0)
    parser.add_argument("--make-4k", action="store_true")
    arguments = parser.parse_args()
    frame_range = range(arguments.first, arguments.first + arguments.frames)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for video in arguments.videos:
            timed_video = Path(temporary_directory) / "4k.mp4" if arguments.make_4k else video
            if arguments.make_4k:
                write_video(
                    timed_video, read_with_vda(video, range(1, frame_range.stop)), (3840, 2160), 25
                )
            print(video, compare_readers(timed_video, frame_range, arguments.work), flush=True)


if __name__ == "__main__":
    main()

"""Measure the disk space and the CPU time of a live camera's rows, by replaying detections.

python tools/benchmarks/live_rows.py MOT17/train/MOT17-04-FRCNN/det/det.txt ...
"""

import argparse
import bz2
import tempfile
import time
from pathlib import Path

import numpy as np

from vda.data.formats import mot
from vda.data.frame_writer import DEFAULT_LIVE_MIN_SCORE, FrameWriter
from vda.video.tracking import Tracker

FRAME_RATE = 30.0
FRAMES_PER_DAY = 86_400 * FRAME_RATE
# The frame numbers and track ids of a run that is two weeks old.
FIRST_FRAME, FIRST_ID = 36_000_000, 1_000_000


def measure_rows(path: Path, directory: Path) -> str:
    """Return a table row for the detections in `path`, which are written to `directory`."""
    rows, tracker, frames = mot.read_rows(path), Tracker(FRAME_RATE), []
    tracker.next_id = FIRST_ID
    for number in np.unique(rows.frames).tolist():
        mask = rows.frames == number
        detections = rows.boxes[mask], rows.classes[mask] - 1, rows.scores[mask]
        ids, confirmed = tracker.update(number, *detections)
        frames.append((FIRST_FRAME + number, (*detections, np.where(confirmed, ids, -1))))

    start_time, row_count = time.process_time(), 0
    with FrameWriter(directory / "detections.txt", directory / "tracks.txt", True, False) as writer:
        for number, (boxes, labels, scores, ids) in frames:
            seconds = number / FRAME_RATE
            times = seconds, FRAME_RATE, 1.8e9 + seconds
            row_count += writer.write_frame(
                number, *times, boxes, labels, scores, ids, DEFAULT_LIVE_MIN_SCORE
            )
    write_time = time.process_time()
    contents = [file.read_bytes() for file in directory.iterdir()]
    compressed = list(map(bz2.compress, contents))
    durations = write_time - start_time, time.process_time() - write_time
    cells = [
        f"{row_count / len(frames):.0f}",
        *(
            f"{sum(map(len, files)) / len(frames) * FRAMES_PER_DAY / 1e9:.2f}"
            for files in (contents, compressed)
        ),
        *(f"{duration / len(frames) * 1e6:.0f}" for duration in durations),
    ]
    return f"| {path.parents[1].name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detections", type=Path, nargs="+", help="a sequence's det/det.txt")
    paths = parser.parse_args().detections
    print("| Sequence | Boxes a frame | GB a day | Compressed | Writing, us | Compressing, us |")
    for path in paths:
        with tempfile.TemporaryDirectory() as directory:
            print(measure_rows(path, Path(directory)))


if __name__ == "__main__":
    main()

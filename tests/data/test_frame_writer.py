"""`FrameWriter`: live rows, wall-clock times, rotation and resuming."""

import csv
import os
import threading
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from vda.data import rotation, segments
from vda.data.formats import mot
from vda.data.frame_writer import (
    FrameWriter,
    list_row_files,
    read_last_written,
    resolve_min_score,
)
from vda.data.timestamps import get_timestamps_path, read_timestamps
from vda.errors import UserError
from vda.outputs import OutputDirectory

BOXES = np.array([[10.26, 20, 30.5, 60.75], [1, 2, 1.2, 4], [5, 5, 9, 9]], np.float32)
LABELS, SCORES = np.array([0, 1, 0]), np.array([0.999, 0.3731, 0.1], np.float32)
START_TIME = 1_800_000_000.0


def open_writer(directory, is_live=True, append=False):
    return FrameWriter(directory / "detections.txt", directory / "tracks.txt", is_live, append)


def write_frames(writer, numbers, start_time=START_TIME):
    """Write two detections and two tracked boxes for each frame, and wait for any rotation."""
    wait_for_rotation()
    for number in numbers:
        seconds, ids = number / 10, np.array([1, -1, number + 1])
        writer.write_frame(
            number, seconds, 10.0, start_time + seconds, BOXES, LABELS, SCORES, ids, 0.373
        )
        wait_for_rotation()


def wait_for_rotation():
    for thread in threading.enumerate():
        if thread.name == rotation.THREAD_NAME:
            thread.join()


def read_frame_numbers(path):
    return mot.read_rows(path).frames.tolist()


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(rotation, "MAX_SEGMENT_BYTES", 300)
    monkeypatch.setattr(segments, "BLOCK_BYTES", 100)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_recording_has_full_precision_and_no_segments(tmp_path, small_segments):
    with open_writer(tmp_path, is_live=False) as writer:
        write_frames(writer, range(1, 20))
    assert sorted(os.listdir(tmp_path)) == [  # noqa: PTH208
        "detections.timestamps.csv",
        "detections.txt",
        "tracks.txt",
    ]
    first_row = (tmp_path / "detections.txt").read_text().splitlines()[0]
    assert first_row == "1,-1,11.26,21.00,20.24,40.75,0.999000,1,-1,-1"


def test_live_rows_are_rounded_and_tracks_ignore_min_score(tmp_path):
    with open_writer(tmp_path) as writer:
        write_frames(writer, [7])
    assert (tmp_path / "detections.txt").read_text().splitlines() == [
        "7,-1,11,21,20,41,0.99,1,-1,-1",
        "7,-1,2,3,1,2,0.38,2,-1,-1",
    ]
    assert (tmp_path / "tracks.txt").read_text().splitlines() == [
        "7,1,11,21,20,41,0.99,1,-1,-1",
        "7,8,6,6,4,4,0.1,1,-1,-1",
    ]


def test_segments_are_read_as_one_file_and_recorded(tmp_path, small_segments):
    directory, path = OutputDirectory(tmp_path), tmp_path / "detections.txt"
    with directory.lock(), open_writer(tmp_path) as writer:
        write_frames(writer, range(1, 101))
    assert len(list(tmp_path.glob("segments/detections.0*.txt.bz2"))) > 10
    assert not list(tmp_path.glob("segments/*.txt"))
    for name in "detections.txt", "tracks.txt":
        assert read_frame_numbers(tmp_path / name) == sorted([*range(1, 101)] * 2)
    files = list_row_files(path) + list_row_files(tmp_path / "tracks.txt")
    assert sorted(files) == sorted(directory.list_outputs(tmp_path))
    assert read_last_written(path, tmp_path / "tracks.txt", 80) == (set(range(81, 101)), 101)

    with directory.lock(), open_writer(tmp_path, is_live=False) as writer:
        write_frames(writer, [1])
    assert read_frame_numbers(path) == [1, 1]
    assert not (tmp_path / "segments").exists()


def test_file_rotates_on_the_hour(tmp_path, monkeypatch):
    clock = SimpleNamespace(**vars(rotation.time) | {"time": lambda: START_TIME})
    monkeypatch.setattr(rotation, "time", clock)
    with open_writer(tmp_path) as writer:
        for number, offset in enumerate([0, 3599, 3600, 3601], 1):
            clock.time = lambda offset=offset: START_TIME + offset
            write_frames(writer, [number])
    [segment] = tmp_path.glob("segments/detections.*.2027-01-15T08Z.txt.bz2")
    assert read_frame_numbers(segment)[:4] == [1, 1, 2, 2]
    assert read_frame_numbers(tmp_path / "detections.txt") == [1, 1, 2, 2, 3, 3, 4, 4]


def test_kill_at_any_step_of_a_rotation_loses_and_doubles_nothing(
    tmp_path, small_segments, monkeypatch
):
    output, snapshots = tmp_path / "output", []

    def take_snapshot():
        files = filter(Path.is_file, output.rglob("*"))
        snapshots.append({file.relative_to(output): file.read_bytes() for file in files})

    with monkeypatch.context() as patch:
        for method in Path.rename, Path.replace, Path.unlink:

            def run_between_snapshots(*arguments, function=method, **keywords):
                take_snapshot()
                function(*arguments, **keywords)
                take_snapshot()

            patch.setattr(Path, method.__name__, run_between_snapshots)
        with OutputDirectory(output).lock():
            with FrameWriter(output / "detections.txt", None, True, False) as writer:
                snapshots.clear()
                write_frames(writer, range(1, 7))
            states = {tuple(sorted(snapshot.items())) for snapshot in snapshots}

    assert any(Path("detections.txt") not in dict(state) for state in states)
    assert len(states) > 6
    for index, state in enumerate(states):
        directory = OutputDirectory(tmp_path / str(index))
        for name, content in state:
            (directory.path / name).parent.mkdir(parents=True, exist_ok=True)
            (directory.path / name).write_bytes(content)
        path = directory.path / "detections.txt"
        assert read_frame_numbers(path) == sorted([*range(1, 7)] * 2)
        assert read_last_written(path, None, 4) == ({5, 6}, 0)
        with directory.lock(), open_writer(directory.path, append=True) as writer:
            write_frames(writer, range(7, 9))
        assert read_frame_numbers(path) == sorted([*range(1, 9)] * 2)
        assert not list(directory.path.glob("segments/*.txt"))
        directory.delete()
        assert not directory.path.exists()


def test_reader_is_not_affected_by_a_concurrent_rotation(tmp_path, small_segments):
    with open_writer(tmp_path) as writer:
        write_frames(writer, range(1, 9))
        parts = segments.open_parts(tmp_path / "detections.txt")
        content = next(parts)[1].read()
        write_frames(writer, range(9, 30))
        content += b"".join(stream.read() for _, stream in parts)
    frames = [int(line.split(b",")[0]) for line in content.splitlines()]
    assert frames[-1] >= 8
    assert frames == sorted([*range(1, frames[-1] + 1)] * 2)


def test_resume_discards_an_incomplete_row(tmp_path, small_segments):
    path = tmp_path / "detections.txt"
    with open_writer(tmp_path) as writer:
        write_frames(writer, range(1, 9))
    with path.open("a") as file:
        file.write("9,-1,11")
    assert read_frame_numbers(path)[-1] == max(read_last_written(path, None, 0)[0]) == 8
    with open_writer(tmp_path, append=True) as writer:
        write_frames(writer, [9])
    assert read_frame_numbers(path) == sorted([*range(1, 10)] * 2)


def test_error_names_the_segment_and_its_line(tmp_path, small_segments):
    with open_writer(tmp_path) as writer:
        write_frames(writer, range(1, 20))
    segment = segments.list_segments(tmp_path / "detections.txt")[2]
    compressed_path = segments.get_compressed_path(segment)
    compressed_path.write_bytes(compressed_path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{compressed_path.name}: cannot read"):
        mot.read_rows(tmp_path / "detections.txt")
    segment.write_text("7,-1,1,1,1,1,0.5,1,-1,-1\n7,-1\n")
    with pytest.raises(UserError, match=f"{segment.name}:2: expected as many fields"):
        mot.read_rows(tmp_path / "detections.txt")


def test_failed_rotation_keeps_writing(tmp_path, small_segments, caplog):
    (tmp_path / "segments").write_text("a user's file")
    with open_writer(tmp_path) as writer:
        write_frames(writer, range(1, 30))
    assert read_frame_numbers(tmp_path / "detections.txt") == sorted([*range(1, 30)] * 2)
    assert caplog.text.count("detections.txt: cannot rotate") == 1


def test_clock_follows_outage_clock_change_and_resume(tmp_path):
    offsets = {range(1, 50): 0, range(50, 80): 600, range(80, 100): -3600, range(100, 130): 7200}
    for append, parts in (False, list(offsets)[:3]), (True, list(offsets)[3:]):
        with open_writer(tmp_path, append=append) as writer:
            for numbers in parts:
                write_frames(writer, numbers, START_TIME + offsets[numbers])
    with (tmp_path / "detections.clock.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) < 20
    for numbers, offset in offsets.items():
        for number in numbers:
            row = [row for row in rows if int(row["frame"]) <= number][-1]
            assert datetime.fromisoformat(row["utc"]).timestamp() == float(row["unix_time"])
            elapsed = (number - int(row["frame"])) / float(row["frame_rate"])
            assert elapsed <= 1
            expected = START_TIME + offset + number / 10
            assert float(row["unix_time"]) + elapsed == pytest.approx(expected, abs=1e-3)
    timestamps = read_timestamps(get_timestamps_path(tmp_path / "detections.txt"))
    assert timestamps.get_seconds(np.array([99, 100])) == pytest.approx([9.9, 10 + 10800])


def test_irregular_timestamps_are_read_across_segments(tmp_path, small_segments):
    seconds = np.cumsum(np.random.default_rng(0).uniform(0.2, 0.5, 60))
    with open_writer(tmp_path) as writer:
        for number, timestamp in enumerate(seconds.tolist(), 1):
            writer.write_frame(number, timestamp, 10.0, None, BOXES[:0], LABELS[:0], SCORES[:0])
            wait_for_rotation()
    assert list(tmp_path.glob("segments/detections.timestamps.*"))
    timestamps = read_timestamps(get_timestamps_path(tmp_path / "detections.txt"))
    assert timestamps.get_seconds(np.arange(1, 61)) == pytest.approx(seconds, abs=1e-5)
    # A resumed run must not reuse the number of a frame that has a time but no box.
    assert max(read_last_written(tmp_path / "detections.txt", None, 10)[0]) == 60


def test_resolve_min_score():
    assert resolve_min_score(0.0, 0.6, is_live=True) == 0
    assert resolve_min_score(None, 0.6, is_live=True) == 0.6
    assert resolve_min_score(None, None, is_live=True) == 0.25
    assert resolve_min_score(None, 0.6, is_live=False) == 0
    for value in 50, -0.1, float("nan"):
        with pytest.raises(UserError, match="--min-score must be from 0 to 1"):
            resolve_min_score(value, None, is_live=False)

"""`track` and `TrackWriter`: input files, timestamps, score scales and output."""

import json

import numpy as np
import pytest

from tests.evaluation.mot_rows import (
    make_label_rows,
    make_moving_rows,
    make_row,
    track_rows,
    write_rows,
    write_sequence,
)
from vda.cli import main
from vda.data.formats import mot
from vda.data.frames import Frame, write_video
from vda.data.frames.image_sequence import ImageSequenceSource
from vda.data.images import encode_jpeg
from vda.data.timestamps import TimestampWriter, get_timestamps_path, read_timestamps
from vda.errors import UserError
from vda.evaluation.tracking import evaluate_tracks
from vda.video.tracking import files
from vda.video.tracking.files import TrackWriter, track


class PausedSource(ImageSequenceSource):
    """Ten frames per second, with frames 4 and 5 closer together and a pause after frame 8."""

    seconds = (0, 0.1, 0.2, 0.3, 0.32, 0.5, 0.6, 0.7, 600, 600.1, 600.2)

    def __init__(self):
        super().__init__("paused", ["frame.png"] * len(self.seconds), 10)

    def get_timestamps(self):
        return np.array(self.seconds)

    def frames(self, selection=range(1, 12)):
        for number in selection:
            yield Frame(number, self.seconds[number - 1], np.zeros((32, 32, 3), np.uint8))


def run_command(capsys, *arguments):
    """Run `vda` with `arguments`, check that it succeeds, and return its standard output."""
    with pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments)])
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def test_track_and_evaluate_commands_process_several_sequences(tmp_path, capsys):
    dataset = tmp_path / "dataset"
    write_sequence(dataset / "complete")
    write_sequence(dataset / "gap", [*range(1, 8), *range(12, 21)])
    for name, options, expected_mota in ("offline", [], 100), ("online", ["--online"], 90):
        run_command(capsys, "track", dataset, "--output", tmp_path / name, *options)
        metrics = json.loads(run_command(capsys, "evaluate", dataset, tmp_path / name, "--json"))
        assert (metrics["MOTA"], metrics["sequences"]["complete"]["HOTA"]) == (expected_mota, 100)

    # The table's last three cells are MOTA, IDF1 and the identity switches.
    command = "evaluate", dataset / "gap", tmp_path / "online/gap/tracks.txt"
    assert run_command(capsys, *command).split()[-3:] == ["80.0", "88.9", "0"]
    assert run_command(capsys, *command, "--frames", "1:7").split()[-3:] == ["100.0", "100.0", "0"]
    assert "AP50" in run_command(capsys, *command, "--metric", "coco")
    with pytest.raises(UserError, match="already exists"):
        track(dataset, tmp_path / "online")
    assert len(track(dataset, tmp_path / "online", overwrite=True)) == 2


def test_track_preserves_classes_and_frame_step(tmp_path):
    frames = range(1, 18, 4)
    rows = make_moving_rows([1, 5, 13, 17], label=1) + make_moving_rows(frames, label=2)
    spurious_rows = make_moving_rows([9], label=1, top=400)
    tracks = track_rows(tmp_path, rows + spurious_rows)
    assert tracks.frames.tolist() == sorted([*frames] * 2)
    assert tracks.tracks.tolist() == tracks.classes.tolist() == [1, 2] * 5

    car_rows = make_label_rows(range(1, 18), track_id=1, label=3)
    pedestrian_rows = make_label_rows(range(1, 18), track_id=2, label=1, top=400)
    labels = write_rows(tmp_path / "gt.txt", car_rows + pedestrian_rows)
    path = tmp_path / "tracks.txt"
    metrics = evaluate_tracks(labels, path, {"person": "pedestrian"}, ["person", "car"], frames)
    by_class = metrics["classes"]
    assert (by_class["car"]["MOTA"], by_class["pedestrian"]["MOTA"]) == (100, -100)
    with pytest.raises(UserError, match="Name them in order"):
        evaluate_tracks(labels, path)


@pytest.mark.parametrize(
    ("high", "expected_scores"), [(None, [80]), (-0.4, [-0.4, 80]), (-0.3, [80]), (81, [])]
)
def test_high_threshold_applies_on_scale_of_unbounded_scores(tmp_path, high, expected_scores):
    rows = make_moving_rows(range(1, 21), score=80)
    rows += make_moving_rows(range(1, 6), score=-0.4, top=300)
    assert np.unique(track_rows(tmp_path, rows, high=high).scores).tolist() == expected_scores


def test_real_detections_with_unbounded_scores_are_tracked(shared_data, tmp_path):
    sequence = shared_data / "formats/mot/MOT15/train/PETS09-S2L1"
    [path] = track(sequence, tmp_path, online=True)
    assert evaluate_tracks(sequence, path)["HOTA"] > 50


def test_high_threshold_is_inferred_for_uniformly_low_scores(tmp_path, caplog):
    objects = (0.25, 10), (0.15, 200), (0.02, 400)
    rows = [make_row(n, 1, score, left) for n in range(1, 6) for score, left in objects]
    assert track_rows(tmp_path, rows).scores.tolist() == [0.25, 0.15] * 5
    assert len(track_rows(tmp_path, rows, high=0.5).frames) == 0
    assert "15 detections gave no track" in caplog.text


def test_camera_motion_is_estimated_from_video_or_sequence_images(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
    texture, pans = blocks.repeat(12, 0).repeat(12, 1), [0, 0, 0, 12, 12, 12]
    images = [np.ascontiguousarray(texture[:, pan : pan + 320]) for pan in pans]
    rows = [(number, -1, 100 - pan, 50, 6, 16, 0.9) for number, pan in enumerate(pans, 1)]
    sequence = write_sequence(tmp_path / "sequence")
    detections = write_rows(sequence / "det/det.txt", rows)

    def count_tracks(**options):
        [path] = track(detections, tmp_path, frame_rate=30, overwrite=True, **options)
        return mot.read_rows(path).tracks.max()

    write_video(tmp_path / "video.mp4", images[:5], (320, 240), 30)
    assert (count_tracks(), count_tracks(video=tmp_path / "video.mp4")) == (2, 1)
    (sequence / "img1").mkdir()
    for number, image in enumerate(images, 1):
        (sequence / f"img1/{number:06}.jpg").write_bytes(encode_jpeg(image))
    assert count_tracks() == 1


@pytest.mark.parametrize("timestamp_origin", ["video", "file"])
def test_timestamps_determine_expiry_and_gap_filling(tmp_path, monkeypatch, timestamp_origin):
    source, video = PausedSource(), ""
    if timestamp_origin == "video":
        video = "paused.mp4"
        monkeypatch.setattr(files, "open_source", lambda _: source)
    else:
        with TimestampWriter(tmp_path / "detections.txt") as writer:
            for frame in source.frames():
                writer.write_timestamp(frame.number, frame.seconds, source.rate)
        timestamps = read_timestamps(get_timestamps_path(tmp_path / "detections.txt"))
        assert timestamps.frames.tolist() == [1, 5, 6, 9]
    rows = [
        make_row(number, left=1 + 100 * min(seconds, 0.7))
        for number, seconds in enumerate(source.seconds, 1)
        if number != 5
    ]
    tracks = track_rows(tmp_path, rows, video=video)
    assert tracks.tracks.tolist() == [1] * 8 + [2] * 3
    assert tracks.boxes[4, 0] == pytest.approx(32, abs=0.5)


def test_track_writer_uses_frame_timestamps(tmp_path, caplog):
    source = PausedSource()
    for score, expected_ids in (0.9, [1] * 8 + [2] * 2), (0.2, []):
        detection = np.array([[1.0, 1, 9, 9]]), np.array([0]), np.array([score])
        writer = TrackWriter(tmp_path / str(score))
        writer(((frame, detection) for frame in source.frames()), source)
        assert mot.read_rows(writer.path).tracks.tolist() == expected_ids
        assert ("11 detections gave no track" in caplog.text) == (not expected_ids)


def test_large_frame_numbers_and_ids_are_supported(tmp_path):
    frames = [start + offset for start in (2_000_000, 10**12) for offset in range(3)]
    tracks = track_rows(tmp_path, map(make_row, frames))
    assert (tracks.frames.tolist(), tracks.tracks.tolist()) == (frames, [1, 1, 1, 2, 2, 2])
    label_rows = [make_row(frame, score=1, track_id=10**15 + frame // 10**12) for frame in frames]
    labels = write_rows(tmp_path / "gt.txt", label_rows)
    assert evaluate_tracks(labels, tmp_path / "tracks.txt")["HOTA"] == 100


def test_empty_detections_give_empty_tracks_file(tmp_path):
    sequence = write_sequence(tmp_path / "sequence", detected_frames=[])
    [path] = track(sequence, tmp_path / "output")
    assert path.read_text() == ""
    assert evaluate_tracks(sequence, path)["HOTA"] == 0


def test_missing_or_malformed_detections_are_rejected(tmp_path):
    write_rows(tmp_path / "output/a/tracks.txt", make_moving_rows([1, 2], track_id=1))
    with pytest.raises(UserError, match=r"found no det/det\.txt"):
        track(tmp_path / "output", tmp_path)
    with pytest.raises(UserError, match=r"bad\.txt:1: expected 6 to 10"):
        track(write_rows(tmp_path / "bad.txt", [[1, 2]]), tmp_path)

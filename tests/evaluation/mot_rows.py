"""MOTChallenge files for the tests of tracking and of its metrics."""

from vda.data.formats import mot
from vda.video.tracking.files import track

LABEL_COLUMN_COUNT = 9


def make_row(frame, label=1, score=0.9, left=10, top=10, track_id=-1):
    return frame, track_id, left, top, 40, 100, score, label, -1, -1


def make_moving_rows(frames, track_id=-1, score=0.9, label=-1, top=50):
    """Return the rows of an object that moves right by 2 pixels per frame."""
    return [make_row(frame, label, score, 10 + 2 * frame, top, track_id) for frame in frames]


def make_label_rows(frames, track_id, label, top=50):
    """Return the gt.txt rows of the object that `make_moving_rows` describes."""
    rows = make_moving_rows(frames, track_id, score=1, label=label, top=top)
    return [row[:LABEL_COLUMN_COUNT] for row in rows]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_sequence(directory, detected_frames=range(1, 21)):
    """Write a sequence of 20 frames with one pedestrian, detected in `detected_frames`."""
    write_rows(directory / "seqinfo.ini", [["[Sequence]"], ["frameRate=10"], ["seqLength=20"]])
    write_rows(directory / "gt/gt.txt", make_label_rows(range(1, 21), track_id=5, label=1))
    write_rows(directory / "det/det.txt", make_moving_rows(detected_frames))
    return directory


def track_rows(directory, rows, **options):
    """Run `track` with `options` on the detection `rows`, and return the parsed tracks.txt."""
    detections = write_rows(directory / "detections.txt", rows)
    [path] = track(detections, directory, overwrite=True, **options)
    return mot.read_rows(path)

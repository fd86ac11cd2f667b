"""MOTChallenge files as labelling tools and spreadsheets save them."""

import numpy as np
import pytest

from tests.helpers.videos import corrupt_packets, encode_video
from vda.data.formats import mot, read_labelled
from vda.data.images import encode_jpeg
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate
from vda.evaluation.tracking import evaluate_tracks, has_track_ids

ROWS = "1,4,11.5,21,30,40,1,3,0.5\n2,4,13,21,30,40,1,3,1\n"
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class,visibility\n"


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace(",", ";").replace(".", ","),
        ROWS.replace(",", "\t"),
        ROWS.replace(",", "  "),
        ROWS.replace("\n", ",,\n,,,,\n"),
        ROWS.replace("11.5", '"11,5"').replace("0.5", '"0,5"'),
        "".join(f'"{row}"\n' for row in ROWS.split()),
        "sep=,\n# " + HEADER + ROWS,
        "class,Frame,Track ID,x2,y2,x1,y1,vis\n3,1,4,41.5,61,11.5,21,0.5\n3,2,4,43,61,13,21,1\n",
        ",frame,id,cx,cy,w,h,cls,vis\n0,1,4,26.5,41,30,40,3,0.5\n1,2,4,28,41,30,40,3,1\n",
    ],
)
def test_csv_dialects_and_headers_parse_to_the_same_rows(tmp_path, text):
    rows = mot.read_rows(write_text(tmp_path / "gt.txt", text))
    assert rows.boxes.tolist() == [[10.5, 20, 40.5, 60], [12, 20, 42, 60]]
    columns = rows.frames, rows.tracks, rows.scores, rows.classes, rows.visibility
    assert np.array(columns).T.tolist() == [[1, 4, 1, 3, 0.5], [2, 4, 1, 3, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS + "\n0,4,1,1,9,9,1,3,1", "4: the frame is 0"),
        (ROWS + "3,4,1,1,9,9,1,-1,1", "3: the class must be"),
        (ROWS + "3,4,1,1,9,9,1,3,80", "3: the visibility"),
        (ROWS + "3,4,1,1,9,9,1,2,1", "3: MOTChallenge never scores this class"),
        (ROWS * 3000 + "3,4,x,1,9,9,1,3,1", "6001: 'x' is not a number"),
        ('1,4,"1,200",1,9,9,1,3,1', "1: '1,200' has a comma"),
        ("1;4;1.200;1,5;9;9;1;3;1", "1: '1,5' has a comma"),
        (HEADER.replace("bb_width", "a") + ROWS, "1: the header is incomplete"),
        ("frame,id,x,y,w,h,p\n1,1,1,1,9,9,0\n2,1,1,1,9,9,1", "1: the header has the unknown name"),
    ],
    ids=lambda text: text[:30],
)
def test_ambiguous_file_is_rejected_with_its_line_number(tmp_path, text, message):
    with pytest.raises(UserError, match=f"gt.txt:{message}"):
        read_labelled(write_text(tmp_path / "gt.txt", text))


@pytest.mark.parametrize("ending", ["-1,-1,-1,-1", "1,3,7,-1", "1,2.5,0.5,0", "-1,0,-1", "1,1,0"])
def test_placeholders_and_world_coordinates_do_not_mark_boxes_ignored(tmp_path, ending):
    labels = write_text(tmp_path / "gt.txt", f"1,1,11,21,30,40,{ending}\n")
    tracks = write_text(tmp_path / "result.txt", "frame;x;y;w;h;id\n1;11;21;30;40;7\n")
    assert read_labelled(labels).ignored.tolist() == [False]
    assert has_track_ids(labels, tracks)
    assert evaluate_tracks(labels, tracks)["HOTA"] == 100


def test_labels_txt_defines_classes_per_sequence(tmp_path):
    for name, names in ("a", ["car", "person", "bus"]), ("b", ["person", "car"]):
        write_text(tmp_path / f"set/{name}/gt/labels.txt", "\r\n".join(names))
        car, person = names.index("car") + 1, names.index("person") + 1
        rows = "1,1,1,1,9,9,{},{},1\n1,2,51,1,9,9,{},{},1\n"
        write_text(tmp_path / f"set/{name}/gt/gt.txt", rows.format(1, car, 1, person))
        write_text(tmp_path / f"out/{name}.txt", rows.format(0.9, 2, 0.9, 1))
    dataset = read_labelled(tmp_path / "set/a")
    assert dataset.count_boxes_by_class() == {"car": 1, "person": 1, "bus": 0}
    metrics = evaluate_tracks(tmp_path / "set", tmp_path / "out", classes=["person", "car"])
    assert {name: row["HOTA"] for name, row in metrics["classes"].items()} == {
        "car": 100,
        "person": 100,
    }
    for names, message in ("car", "gt.txt:2: expected a class"), ("a\n\nb", "labels.txt:2: is bl"):
        write_text(tmp_path / "set/a/gt/labels.txt", names)
        with pytest.raises(UserError, match=message):
            read_labelled(tmp_path / "set/a")


def test_tracks_keep_their_scores_and_class_numbers(tmp_path):
    dataset = read_labelled(write_text(tmp_path / "tracks.txt", "1,1,1,1,9,9,0.5,2,-1,-1\n"))
    assert (dataset.count_boxes_by_class(), dataset.scores.tolist()) == ({"class 2": 1}, [0.5])


@pytest.mark.parametrize("frame", [1, 15_000_000])
def test_detections_with_large_frame_numbers_are_evaluated(tmp_path, frame):
    labels = write_text(tmp_path / "gt.txt", f"{frame},1,1,1,9,9,1,1,1\n")
    rows = "".join(f"{number},-1,1,1,9,9,0.9,1,-1,-1\n" for number in (frame, 300_000_000))
    assert evaluate(labels, write_text(tmp_path / "detections.txt", rows))["AP50"] == 100


@pytest.mark.parametrize("is_first_frame_corrupt", [False, True])
def test_length_and_size_are_read_from_the_video(tmp_path, is_first_frame_corrupt):
    write_text(tmp_path / "gt.txt", "2,1,1,1,9,9,1,1,1\n")
    video = encode_video(tmp_path / "video.mp4", 5, "mjpeg", pix_fmt="yuvj420p")
    if is_first_frame_corrupt:
        corrupt_packets(video, [0])
    assert read_labelled(tmp_path).sizes.tolist() == [[64, 48]] * 5


def test_frame_1_is_the_first_image_when_images_count_from_0(tmp_path):
    write_text(tmp_path / "gt/gt.txt", "1,1,1,1,9,9,1,1,1\n")
    (tmp_path / "img1").mkdir()
    for index in range(2):
        image = encode_jpeg(np.zeros((16, 16, 3), np.uint8))
        (tmp_path / f"img1/frame_{index:06}.jpg").write_bytes(image)
    dataset = read_labelled(tmp_path)
    assert (len(dataset), dataset.image_indices.tolist()) == (2, [0])
    detections = write_text(tmp_path / "detections.txt", "1,-1,1,1,9,9,0.9,1,-1,-1\n")
    assert evaluate(tmp_path, detections)["AP50"] == 100

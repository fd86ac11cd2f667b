"""The MOTChallenge directory layout."""

from tests.data.formats.utilities import assert_matches_scene
from tests.helpers import layouts
from tests.helpers.layouts import write_lines
from vda.data.formats import mot, read_labelled


def test_classes_ignore_flags_and_detector_copies_are_resolved(root):
    for detector in "DPM", "FRCNN", "SDP":
        layouts.write_mot(root, f"MOT17-02-{detector}")
    assert_matches_scene(read_labelled(f"{root}?sequence=2"))
    last_columns = "1,1,1", "1,1,0.1", "0,7,1", "0,9,1", "0,6,1"
    rows = [f"2,{n},{n},1,10,10,{columns}" for n, columns in enumerate(last_columns, 1)]
    for name, expected_class_6 in ("MOT16-01", "non-motorised vehicle"), ("MOT20-01", "pedestrian"):
        file = write_lines(layouts.write_mot(root, name) / "train" / name / "gt/gt.txt", *rows)
        dataset = read_labelled(file)
        class_names = [dataset.classes[label] for label in dataset.labels]
        assert class_names == [*["pedestrian"] * 3, "occluder", expected_class_6]
        assert dataset.ignored.tolist() == [False, True, True, True, True]
    assert read_labelled(f"{file}?min_visibility=0").count_boxes_by_class()["pedestrian"] == 2
    assert mot.read_rows(file).tracks.tolist() == [1, 2, 3, 4, 5]
    write_lines(
        file, "1,1,1,1,10,10,1,3,7,0", "2,1,1,1,10,10,1,7,3,0"
    )  # MOT15 has world coordinates
    assert read_labelled(file).count_boxes_by_class() == {"pedestrian": 2}


def test_metadata_and_rows_tolerate_quotes_comments_and_cr_line_endings(root):
    directory = layouts.write_mot(root / "mot") / "train/MOT17-02-FRCNN"
    write_lines(
        directory / "seqinfo.ini",
        "[Sequence]",
        "  imDir = img1  # checked",
        'seqLength="3"',
        "imWidth=",
    )
    rows = (directory / "gt/gt.txt").read_text().split()
    write_lines(
        directory / "gt/gt.txt", *('"{}",'.format(row.replace(",", '", "')) for row in rows)
    )
    assert_matches_scene(read_labelled(directory))
    yaml = layouts.write_ultralytics(root / "yolo") / "data.yaml"
    yaml.write_text(yaml.read_text(), newline="\r")
    assert_matches_scene(read_labelled(yaml.parent))

"""The YOLO reader: row types, class files and configs."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.formats.utilities import assert_matches_scene, assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import write_image, write_lines
from vda.data.convert import convert
from vda.data.formats import read_labelled

BOX = "0 0.25 0.5 0.2 0.4"  # [30, 30, 70, 70]
POLYGON = "0 0.15 0.5 0.25 0.3 0.35 0.5 0.25 0.7"


def write_yolo(root, *rows, config_lines=()):
    write_image(root / "images/0.jpg", np.zeros((100, 200), np.uint8))
    write_lines(root / "labels/0.txt", *rows)
    if config_lines:
        write_lines(root / "data.yaml", *config_lines)
    return root


@pytest.mark.parametrize(
    ("rows", "config_lines", "expected_scores"),
    [
        ([f"{BOX} 0", f"{BOX} 7"], [], [None, None]),
        ([BOX, f"{BOX} 1"], [], [None, None]),
        ([f"{BOX} 1", f"{BOX} 0.5"], [], [1, 0.5]),
        ([f"{BOX} 1.0"], [], [1]),
        ([f"{BOX} 0.5 1"], [], [0.5]),
        ([POLYGON, f"{POLYGON} 4"], [], [None, None]),
        ([f"{POLYGON} 0.5"], [], [0.5]),
        ([f"{BOX} 0.2 0.4 2 0 0 0"], [], [None]),
        ([f"{BOX} 0.2 0.4 1"], [], [None]),
        ([f"{BOX} 0.2 0.4 0.5"], ["names: [car]", "kpt_shape: [1, 2]"], [0.5]),
        ([BOX, "0 0.250 0.5 0.2 0.4"], [], [None]),
    ],
)
def test_extra_columns_are_parsed_as_scores_track_ids_or_keypoints(
    root, rows, config_lines, expected_scores
):
    dataset = read_labelled(write_yolo(root, *rows, config_lines=config_lines))
    np.testing.assert_allclose(dataset.boxes, [[30, 30, 70, 70]] * len(expected_scores))
    np.testing.assert_array_equal(dataset.scores, np.array(expected_scores, float))
    assert len(dataset.problems) == len(rows) - len(expected_scores)


@pytest.mark.parametrize(
    ("rows", "config_lines", "message"),
    [
        ([f"{BOX} 0.5", f"{BOX} 7"], [], "0.txt:2: the value after the coordinates"),
        ([f"{BOX} -0.78"], [], "0.txt:1: the value after the coordinates"),
        ([f"{BOX} 0.2 0.4 0.3 0.4"] * 5, [], "0.txt:1: this could be a box with keypoints"),
        ([POLYGON], ["names: [car]", "kpt_shape: [17, 3]"], "0.txt:1: expected a class, a box"),
    ],
)
def test_ambiguous_rows_are_rejected(root, rows, config_lines, message):
    assert_refused(write_yolo(root, *rows, config_lines=config_lines), message)


def test_boxes_scale_to_the_displayed_image_and_keypoints_are_skipped(root):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (120, 160)).save(
        layouts.write_roboflow(root) / "train/images/0.jpg", exif=exif
    )
    assert_matches_scene(read_labelled(root))
    write_lines(root / "data.yaml", "train: train", "names: [bus, car]", "kpt_shape: [1, 2]")
    write_lines(root / "train/labels/1.txt", "0 0.5 0.5 0.5 0.5 0.1 0.9")
    assert get_box_set(read_labelled(root), 1) == {("bus", 40, 30, 120, 90, False)}
    shutil.rmtree(root / "train/images")
    (root / "train/images").mkdir()
    assert_refused(
        root, "its boxes are fractions of its size", lambda path: convert(path, root / "a.json")
    )


@pytest.mark.parametrize(
    ("file", "lines", "expected"),
    [
        ("notes.json", ['{"categories": [{"id": 1, "name": "car"}]}'], "car"),
        ("labelmap.txt", ["bus", "car"], "car"),
        ("labels/_darknet.labels", ["bus", "car"], "car"),
        ("labels/Classes.TXT", ["1: car", "0: bus"], "car"),
        ("obj.names", ["10 mph", "20 mph"], "20 mph"),
        ("data.yaml", ["names: [no, 1.10]"], "1.10"),
        ("data.yaml", ["names: {'1': 007}"], "007"),
    ],
)
def test_class_names_are_read_from_any_class_file(root, file, lines, expected):
    write_lines(write_yolo(root, "1 0.5 0.5 0.2 0.2") / file, *lines)
    dataset = read_labelled(root)
    assert dataset.classes[dataset.labels[0]] == expected and not dataset.problems


def test_conflicting_class_files_are_rejected(root):
    write_lines(write_yolo(root, BOX, config_lines=["nc: 2"]) / "classes.txt", "bus", "car")
    assert read_labelled(root).count_boxes_by_class() == {"bus": 1, "car": 0}
    write_lines(root / "obj.names", "car", "bus")
    assert_refused(root, "obj.names name different classes")


def test_empty_line_among_class_names_is_rejected(root):
    write_lines(write_yolo(root, BOX) / "classes.txt", "bus", "car", "", "van")
    assert_refused(root, "classes.txt:3: this empty line")


def test_class_file_is_resolved_per_split(root):
    for split, names in ("train", ["bus", "car"]), ("val", ["van", "Car"]):
        write_lines(layouts.write_ultralytics(root, split) / f"labels/{split}/classes.txt", *names)
    (root / "data.yaml").unlink()
    assert read_labelled(f"{root}?split=val").count_boxes_by_class() == {"van": 0, "Car": 3}


def test_config_path_is_resolved_under_the_data_root(root, tmp_path, monkeypatch):
    monkeypatch.setenv("VDA_DATASETS", str(root))
    layouts.write_ultralytics(root / "coco8")
    lines = "path: coco8", "train: images/train", "names: [bus, car]"
    dataset = read_labelled(write_lines(tmp_path / "a.yaml", *lines))
    assert dataset.count_boxes_by_class() == {"bus": 0, "car": 3}


def test_captions_beside_images_are_not_labels(root):
    write_image(root / "0.jpg")
    write_lines(root / "0.txt", "a street")
    write_lines(root / "notes.yaml", "camera:", "  names: [left]")
    assert_refused(root, "found no labels")

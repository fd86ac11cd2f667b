"""The BDD100K and Scalabel reader."""

import json

import numpy as np

from tests.data.formats.utilities import assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import write_image, write_lines
from vda.data.formats import read_labelled, read_unlabelled


def test_attributes_old_class_names_and_ignore_regions_are_read(root, caplog):
    frames = layouts.create_bdd100k_frames()
    box = {"x1": 1200, "y1": 5, "x2": 1280, "y2": 14}
    frames[1]["labels"] = [
        {"category": "motor", "box2d": box},
        {"category": "other vehicle", "box2d": box},
        {"category": "person", "box2d": box, "attributes": {"Crowd": True}},
    ]
    del frames[2]["labels"]
    layouts.write_bdd100k_images(root)
    write_image(root / "images/100k/val/unrecorded.jpg")
    file = write_lines(root / "labels/bdd100k_labels_images_val.json", json.dumps(frames))
    night = read_labelled(f"{file}?timeofday=night&weather!=foggy")
    expected = ("motorcycle", False), ("car", True), ("pedestrian", True)
    assert len(night) == 2 and "1 images that have no record" in caplog.text
    assert get_box_set(night) == {(name, 1200, 5, 1280, 15, ignored) for name, ignored in expected}
    assert [len(read_unlabelled(name)) for name in (root, f"{root}?timeofday=daytime")] == [4, 1]
    assert_refused(f"{file}?timeofday=day", "It has 'dawn/dusk', 'daytime', 'night'")


def test_scalabel_file_keeps_custom_classes_and_image_size(root):
    write_image(root / "data/0.jpg", np.zeros((1080, 1920), np.uint8))
    box = {"x1": 1500, "y1": 800, "x2": 1599, "y2": 899}
    labels = [{"category": name, "box2d": box} for name in ("trailer", "crane")]
    dataset = read_labelled(
        write_lines(root / "a.json", json.dumps([{"name": "0", "labels": labels}]))
    )
    assert dataset.count_boxes_by_class() == {"trailer": 1, "crane": 1}
    assert dataset.boxes.tolist() == [[1500, 800, 1600, 900]] * 2
    assert dataset.sizes.tolist() == [[1920, 1080]]

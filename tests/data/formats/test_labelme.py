"""LabelMe: shapes, flags and where the image is."""

import base64
import re

import cv2
import numpy as np
import pytest

from tests.helpers.annotation_tool_layouts import (
    create_shape,
    format_labelme_object,
    list_boxes,
    write_labelme,
)
from tests.helpers.layouts import write_image, write_lines
from vda.data.formats import read_labelled, read_unlabelled
from vda.data.images import read_image
from vda.errors import UserError

CORNERS = [[10, 20], [50, 40]]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "set/a.json"


def encode_png(pixels):
    return base64.b64encode(cv2.imencode(".png", np.array(pixels, np.uint8))[1]).decode()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (create_shape("rectangle", [[50, 40], [10, 20]]), (10, 20, 50, 40)),
        (create_shape("rotation", [[5, 0], [9, 4], [5, 8], [1, 4]], direction=0.78), (1, 0, 9, 8)),
        ({"label": "car", "points": [[5, 9], [30, 2], [11, 40]]}, (5, 2, 30, 40)),
        (create_shape("circle", [[20, 30], [23, 34]]), (15, 25, 25, 35)),
        (
            create_shape("mask", [[7, 8], [9, 9]], mask=encode_png([[0, 0, 0], [0, 1, 1]])),
            (8, 9, 10, 10),
        ),
    ],
)
def test_a_shape_becomes_its_extent(file, shape, expected):
    dataset = read_labelled(write_labelme(file, shape))
    assert list_boxes(dataset) == [("a.jpg", "car", *expected, False)]


def test_group_id_joins_the_parts_of_one_class(file):
    write_labelme(
        file,
        create_shape("rectangle", CORNERS, group_id=0),
        create_shape("polygon", [[60, 5], [70, 5], [70, 30]], group_id=0),
        create_shape("rectangle", CORNERS, "driver", group_id=0),
        create_shape("point", [[150, 100]], group_id=0),
    )
    assert read_labelled(file).boxes.tolist() == [[10, 5, 70, 40], [10, 20, 50, 40]]


def test_reserved_labels_and_flags_are_not_objects(file):
    write_labelme(
        file,
        create_shape("rectangle", CORNERS, "__ignore__"),
        create_shape("rectangle", CORNERS, "_background_"),
        create_shape("rectangle", CORNERS, flags={"difficult": True}),
        create_shape("rectangle", CORNERS, difficult=True),
        create_shape("rectangle", CORNERS, flags={"difficult": False}, score=0.8),
    )
    dataset = read_labelled(file)
    assert dataset.classes == ("car",) and np.isnan(dataset.scores).all()
    assert (dataset.labels.tolist(), dataset.ignored.tolist()) == ([-1, 0, 0, 0], [1, 1, 1, 0])
    assert dataset.problems[0].startswith("left out 1 annotations")


def test_embedded_image_is_extracted_to_the_cache_and_refreshed(file):
    for value in 50, 200:
        write_labelme(file, imageData=encode_png(np.full((120, 160), value)))
        for read in read_labelled, read_unlabelled:
            assert (read_image(read(file.parent)[0].path) == value).all()
    assert list(file.parent.iterdir()) == [file]


def test_stale_image_path_falls_back_to_the_sibling_image(file):
    image = write_image(file.with_suffix(".png"))
    assert read_labelled(write_labelme(file, imagePath="D:\\old\\b.jpg"))[0].path == image


def test_images_are_resolved_per_nested_directory(file):
    for name in "north", "south":
        write_labelme(file.parent / name / "a.json", create_shape("rectangle", CORNERS, name))
    image = write_image(file.parent / "north/a.jpg")
    write_lines(file.parent / "settings.json", "{}")
    dataset = read_labelled(file.parent)
    assert [record.path for record in dataset] == [image, file.parent / "south/a.jpg"]
    assert dataset.problems[0].startswith("left out 1 files that are not LabelMe's")


def test_xml_rotation_is_applied_and_deleted_objects_are_skipped(file):
    rotated = "<type>bounding_box</type><attributes>rotation=90.0</attributes>"
    objects = [
        format_labelme_object((10, 20, 50, 40), x) for x in (rotated, "<deleted>1</deleted>")
    ]
    write_lines(file.with_suffix(".xml"), "<annotation>", *objects, "</annotation>")
    write_image(file.with_suffix(".jpg"))
    assert list_boxes(read_labelled(file.parent)) == [("a.jpg", "car", 20, 10, 40, 50, False)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"imagePath": "b.jpg"}, "a.json: its image is ambiguous"),
        ({"shapes": [create_shape("circle", [[1, 2]])]}, "shapes[0] is a circle with 1 points"),
        ({"shapes": [create_shape("mask", CORNERS, mask="AAAA")]}, "shapes[0].mask is not"),
        ({"shapes": [create_shape("polygon", [[1]])]}, "shapes[0].points[0]"),
    ],
)
def test_ambiguous_or_malformed_file_is_rejected(file, fields, message):
    for name in "a.jpg", "b.jpg":
        write_image(file.with_name(name))
    with pytest.raises(UserError, match=re.escape(message)):
        read_labelled(write_labelme(file, **fields))

"""The COCO reader and writer."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.data.formats.utilities import assert_refused, assert_same_labels, write_coco
from tests.helpers import layouts
from tests.helpers.layouts import write_image, write_lines
from tests.helpers.support import edited_labels
from vda.data.convert import convert
from vda.data.formats import read_labelled, read_unlabelled
from vda.data.images import check_images
from vda.errors import UserError


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reader_tolerates_encodings_string_ids_and_stale_paths(coco_file, tmp_path, encoding):
    content = json.loads(coco_file.read_text())
    content["images"].reverse()
    for image in content["images"]:
        image.update(id=str(image["id"]), file_name=f"D:\\old\\{image['id']:06}.jpg", width=0)
    shutil.copytree(coco_file.parent / "images", tmp_path / "val2017")
    file = tmp_path / "annotations/instances_val2017.JSON"
    file.parent.mkdir()
    file.write_text(json.dumps(content), encoding=encoding)
    assert_same_labels(read_labelled(coco_file), read_labelled(file))
    check_images(read_labelled(file))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.pop("categories"), "missing required field `categories`"),
        (lambda content: content["annotations"][2].update(bbox=[1, 2]), "annotations[2].bbox"),
        (
            lambda content: content["annotations"][3].update(image_id=99),
            "annotations[3] refers to image 99",
        ),
        (lambda content: content["images"][1].update(id=1), "image id 1 is used more than once"),
        (lambda content: content.update(images=[], annotations=[]), "contains no images"),
        (
            lambda content: content["images"][0].update(width=512),
            "000001.jpg is 256x128, but its labels",
        ),
    ],
)
def test_malformed_file_error_names_the_file(coco_file, tmp_path, edit, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        check_images(read_labelled(edited_labels(coco_file, tmp_path / "bad.json", edit)))
    assert "bad.json" in str(error.value)


@pytest.mark.parametrize(
    ("fields", "is_rotated"),
    [
        ({"attributes": {"rotation": 90.0}, "segmentation": []}, True),
        ({"attributes": {"rotation": "270"}}, True),
        ({"rotation": 90, "segmentation": [[60, 40, 140, 40, 140, 60, 60, 60]]}, True),
        ({"attributes": {"rotation": 90}, "segmentation": {"counts": "x"}}, False),
        ({"attributes": {"rotation": "left"}}, False),
        ({"attributes": ["parked"]}, False),
    ],
)
def test_rotation_attribute_gives_the_extent_of_an_unmasked_box(root, fields, is_rotated):
    dataset = read_labelled(write_coco(root / "a.json", [[60, 40, 80, 20]], **fields))
    expected = [90, 10, 110, 90] if is_rotated else [60, 40, 140, 60]
    np.testing.assert_allclose(dataset.boxes, [expected])


def test_normalized_coordinates_are_rejected(root):
    assert_refused(write_coco(root / "a.json", [[0.1, 0.2, 0.3, 0.4]]), "must be pixels")


@pytest.mark.parametrize(
    ("file", "name", "expected"),
    [
        ("x.json", "ulm/0.jpg", "leftImg8bit/train/ulm/0.jpg"),
        ("gtFine_train.json", "0.jpg", "leftImg8bit/train/ulm/0.jpg"),
        ("person_keypoints_val2017.json", "0.jpg", "val2017/0.jpg"),
        ("x.json?images=leftImg8bit/train", "D:\\old\\0.jpg", "leftImg8bit/train/ulm/0.jpg"),
        ("x.json?images=val2017", "0.jpg", "val2017/0.jpg"),
    ],
)
def test_image_directory_is_located(root, file, name, expected):
    write_image(root / "leftImg8bit/train/ulm/0.jpg")
    write_image(root / "val2017/0.jpg")
    write_coco(root / "annotations" / file.partition("?")[0], [], names=[name])
    for read in read_labelled, read_unlabelled:
        assert read(root / "annotations" / file).files.tolist() == [(root / expected).as_posix()]


def test_ambiguous_or_invalid_image_directory_is_rejected(root):
    for directory in "clear", "fog":
        write_image(root / directory / "0.jpg")
    file = write_coco(root / "annotations/x.json", [])
    assert_refused(file, "x.json?images=DIRECTORY")
    assert_refused(f"{file}?images=rain", "images=rain is no directory")
    assert_refused(f"{file}?images=annotations", "contains none of the images")


def test_convert_rejects_bare_rows_and_omits_unknown_image_sizes(root):
    rows = write_lines(root / "run/detections.txt", "1,-1,5,5,10,10,0.5,1,-1,-1")
    with pytest.raises(UserError, match="no images or image size"):
        convert(rows, root / "out.json")
    assert not (root / "out.json").exists()
    write_lines(layouts.write_kitti_object(root / "kitti") / "training/image_2/000001.png")
    images = json.loads(convert(root / "kitti", root / "out.json").read_text())["images"]
    assert [image.get("width") for image in images] == [160, None, 160]

"""Assertions and label writers for the tests of dataset formats."""

import json
import re

import numpy as np
import pytest

from tests.helpers.layouts import ROWS, write_lines
from vda.data.classes import select_classes
from vda.data.formats import read_labelled
from vda.data.images import check_images
from vda.errors import UserError


def assert_matches_scene(dataset):
    """Assert that `dataset` has exactly the images and cars of tests.helpers.layouts."""
    cars = select_classes(dataset, ["car"])
    assert len(cars) == 3 and len(dataset.boxes) == 3 and not cars.ignored.any()
    assert cars.image_indices.tolist() == [row[0] for row in ROWS]
    np.testing.assert_allclose(cars.boxes, [row[2:] for row in ROWS], atol=1e-6)
    check_images(dataset)


def assert_same_labels(expected, actual):
    """Assert that two datasets have equal image sizes and boxes, matching classes by name."""
    actual = select_classes(actual, expected.classes)
    for column in "sizes", "image_indices", "boxes", "labels", "ignored":
        np.testing.assert_array_equal(getattr(expected, column), getattr(actual, column))


def assert_refused(name, message, read=read_labelled):
    """Assert that `read(name)` raises a UserError that contains `message`."""
    with pytest.raises(UserError, match=re.escape(message)):
        read(name)


def get_box_set(dataset, image_index=None):
    """Return {(class name, x1, y1, x2, y2, ignored)} for one image, or for all by default.

    The class name of an ANY_CLASS region is None.
    """
    class_names = [*dataset.classes, None]
    columns = dataset.image_indices, dataset.labels, dataset.boxes, dataset.ignored
    return {
        (class_names[label], *np.round(box, 3).tolist(), bool(ignored))
        for index, label, box, ignored in zip(*columns, strict=True)
        if image_index in (None, index)
    }


def write_coco(file, bboxes, size=(160, 120), names=("0.jpg",), **fields):
    """Write a COCO file of the images `names`, where image i has the box `bboxes[i]`."""
    width, height = size
    content = {
        "images": [
            {"id": id, "file_name": name, "width": width, "height": height}
            for id, name in enumerate(names)
        ],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [
            {"image_id": id, "category_id": 1, "bbox": bbox, **fields}
            for id, bbox in enumerate(bboxes)
        ],
    }
    return write_lines(file, json.dumps(content))


def format_xml(**children):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in children.items())


def write_voc(root, *objects, header=""):
    rows = (format_xml(object=content) for content in objects)
    write_lines(root / "Annotations/0.xml", "<annotation>", header, *rows, "</annotation>")
    return root

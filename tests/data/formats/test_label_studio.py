"""Label Studio: regions, annotations and image references."""

import base64
import re

import numpy as np
import pytest

from tests.helpers.annotation_tool_layouts import (
    create_region,
    create_result,
    create_task,
    list_boxes,
    write_json,
)
from tests.helpers.layouts import write_image
from vda.data.formats import read_dataset, read_labelled, read_unlabelled
from vda.errors import UserError

BOX = 40, 30, 80, 50


@pytest.fixture
def file(tmp_path):
    return tmp_path / "export.json"


def read_results(file, *results):
    return read_labelled(write_json(file, [create_task(1, "a.jpg", *results)]))


def encode_brush(*runs):
    """Encode (pixel count, value) runs with 8-bit values and 16-bit lengths."""
    bits = f"{4 * sum(count for count, _ in runs):032b}{7:05b}" + "1111" * 4
    bits += "".join(f"100{4 * count - 1:016b}{value:08b}" for count, value in runs)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (create_region(BOX, rotation=90), (20, 30, 40, 70)),
        (create_region(BOX, rotation=330), (40, 10, 84.64, 47.32)),
        (create_region(BOX) | {"image_rotation": 90}, BOX),
        (create_region((80, 50, 40, 30)), BOX),
        (
            create_result({"points": [[25, 25], [50, 30], [30, 50]], "polygonlabels": ["car"]}),
            (40, 30, 80, 60),
        ),
        (
            create_result(
                {
                    "x": 50,
                    "y": 50,
                    "radiusX": 25,
                    "radiusY": 10,
                    "rotation": 90,
                    "ellipselabels": ["car"],
                }
            ),
            (68, 20, 92, 100),
        ),
        (
            create_result(
                {
                    "rle": encode_brush((60 * 160 + 5, 0), (10, 255), (60 * 160 - 15, 0)),
                    "brushlabels": ["car"],
                }
            ),
            (5, 60, 15, 61),
        ),
    ],
)
def test_a_region_becomes_its_extent(file, result, expected):
    assert list_boxes(read_results(file, result)) == [("a.jpg", "car", *expected, False)]


def test_a_rectangle_and_its_labels_result_are_one_box(file):
    rectangle = create_region(BOX, [])
    labels = create_result(rectangle["value"] | {"labels": ["car"]})
    expected = [("a.jpg", "car", *BOX, False)]
    assert list_boxes(read_results(file, rectangle | {"id": "r"}, labels | {"id": "r"})) == expected
    size = {"original_width": 160, "original_height": 120}
    record = {
        "image": "a.jpg",
        "box": [rectangle["value"] | size],
        "label": [labels["value"] | size],
    }
    assert list_boxes(read_labelled(write_json(file, [record]))) == expected


def test_regions_without_one_label_or_an_area_are_counted(file):
    keypoint = create_result({"x": 1, "y": 1, "width": 0.5}, type="keypointlabels")
    regions = create_region((1, 1, 5, 5), []), create_region(BOX, ["car", "red"]), keypoint
    dataset = read_results(file, *regions)
    assert sorted(dataset.labels.tolist()) == [-1, 0, 1] and dataset.classes == ("car", "red")
    assert len(dataset.problems) == 3 and "keypointlabels at task 1" in dataset.problems[0]


def test_only_a_submitted_annotation_makes_an_image_labelled(file):
    prediction = [{"result": [create_region(BOX)]}]
    tasks = [
        create_task(1, "1.jpg", annotations=[], predictions=prediction, drafts=prediction),
        create_task(2, "2.jpg", annotations=[{"result": [], "was_cancelled": True}]),
        create_task(3, "3.jpg", predictions=prediction),
    ]
    for number in 1, 2, 3:
        write_image(file.parent / f"{number}.jpg")
    dataset = read_labelled(write_json(file, tasks))
    assert (len(dataset), dataset[0].path.name, len(dataset.boxes)) == (1, "3.jpg", 0)
    assert dataset.problems == (
        "left out 2 images that were skipped or not annotated, such as task 1",
    )
    assert len(read_unlabelled(file)) == 3
    assert len(read_dataset(write_json(file, tasks[:2]))) == 2


@pytest.mark.parametrize(("has_ground_truth", "expected"), [(True, "first"), (False, "latest")])
def test_the_ground_truth_or_else_the_latest_annotation_is_read(file, has_ground_truth, expected):
    annotations = [
        {"result": [create_region(BOX, [name])], "updated_at": f"2025-01-0{day}T00:00:00Z"}
        for name, day in [("first", 1), ("latest", 3), ("second", 2), ("skipped", 4)]
    ]
    annotations[0]["ground_truth"], annotations[3]["was_cancelled"] = has_ground_truth, True
    write_json(file, [create_task(1, "a.jpg", annotations=annotations)])
    assert read_labelled(file).classes == (expected,)


@pytest.mark.parametrize(
    "reference",
    [
        "/data/upload/7/0a1b2c3d-café_1.jpg",
        "/data/local-files/?d=photos/caf%C3%A9%20%281%29.jpg",
        "s3://bucket/photos/café (1).jpg",
        "https://user:secret@example.invalid/photos/caf%C3%A9%20(1).jpg?Signature=secret/x.png",
        "/tasks/1/presign/?fileuri="
        + base64.urlsafe_b64encode("gs://b/café (1).jpg".encode()).decode(),
        "http://localhost:8081/me@home/café (1).jpg;session=secret",
        "C:\\photos\\café (1).jpg",
    ],
)
def test_a_reference_resolves_to_a_local_file_and_shows_no_secret(file, reference):
    write_json(file, [create_task(1, reference, create_region(BOX))])
    assert "secret" not in repr(read_labelled(file))
    image = write_image(file.parent / "photos/café (1).jpg")
    assert read_labelled(file)[0].path == image


def test_an_image_of_the_same_name_in_another_directory_is_not_taken(file):
    image = write_image(file.parent / "north/1.jpg")
    write_json(
        file, [create_task(n, f"s3://b/{name}/1.jpg") for n, name in enumerate(["south", "north"])]
    )
    assert [record.path for record in read_labelled(file) if record.path.exists()] == [image]


def test_percentages_apply_to_a_resized_copy(file):
    write_image(file.parent / "a.jpg", np.zeros((60, 80, 3), np.uint8))
    assert list_boxes(read_results(file, create_region(BOX))) == [
        ("a.jpg", "car", 20, 15, 40, 25, False)
    ]


def test_regions_are_assigned_by_index_in_an_image_list(file):
    write_json(file, [create_task(1, ["a.jpg", "b.jpg"], create_region(BOX) | {"item_index": 1})])
    dataset = read_labelled(file)
    assert len(dataset) == 2 and list_boxes(dataset) == [("b.jpg", "car", *BOX, False)]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (
            [create_task(5, "a.mp4", create_result({"sequence": [{"frame": 1}]}))],
            "task 5 has video regions",
        ),
        ([create_task(5, "a.jpg", create_region(BOX, x="left"))], "task 5: Expected `float"),
        (
            [create_task(5, "", data={"left": "/a.jpg", "right": "/b.jpg"})],
            "task 5: it is ambiguous",
        ),
        ([create_task(5, "/data/upload/1/b.jpg")], "task 5: the image 'b.jpg' is ambiguous"),
        (
            [create_task(n, f"/data/upload/1/0000000{n}-a.jpg") for n in (5, 6)],
            "tasks 5 and 6 have different images",
        ),
    ],
)
def test_ambiguous_or_malformed_task_is_rejected(file, tasks, message):
    for name in "a.jpg", "north/b.jpg", "south/b.jpg":
        write_image(file.parent / name)
    with pytest.raises(UserError, match=re.escape(message)):
        read_labelled(write_json(file, tasks))

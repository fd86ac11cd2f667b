"""CVAT XML: shapes, tracks and projects."""

import re

import pytest

from tests.helpers.annotation_tool_layouts import (
    format_cvat_box,
    format_cvat_image,
    format_cvat_task,
    format_cvat_track,
    list_boxes,
    write_cvat,
)
from tests.helpers.layouts import write_image, write_lines
from vda.data.documents import MAX_XML_BYTES
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS, read_labelled
from vda.errors import UserError

BOX = 10, 20, 50, 40


@pytest.fixture
def file(tmp_path):
    return tmp_path / "annotations.xml"


def read_shapes(file, *shapes):
    return read_labelled(write_cvat(file, format_cvat_image("a.jpg", *shapes)))


def list_left_edges(dataset):
    return [(name, x1) for name, _, x1, *_ in list_boxes(dataset)]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (format_cvat_box(BOX, 'label="car" rotation="90"'), (20, 10, 40, 50)),
        ('<polygon label="car" points="5,9;30.5,2;11,40"/>', (5, 2, 30.5, 40)),
        # Each half extent is the square root of (20² + 10²) / 2.
        (
            '<ellipse label="car" cx="50" cy="50" rx="20" ry="10" rotation="45"/>',
            (34.19, 34.19, 65.81, 65.81),
        ),
        (
            '<mask label="car" rle="5, 2, 2, 1, 6" left="7" top="8" width="4" height="4"/>',
            (8, 9, 10, 11),
        ),
        (
            '<mask label="car" rle="3, 2, 11" left="7" top="8" width="4" height="4"/>',
            (7, 8, 11, 10),
        ),
    ],
)
def test_a_shape_becomes_its_extent(file, shape, expected):
    assert list_boxes(read_shapes(file, shape)) == [("a.jpg", "car", *expected, False)]


def test_grouped_polygons_are_one_object_and_grouped_boxes_are_not(file):
    dataset = read_shapes(
        file,
        '<polygon label="bus" group_id="1" points="1,1;5,1;5,5"/>',
        '<polygon label="bus" group_id="1" points="20,3;30,3;30,9"/>',
        format_cvat_box(BOX, 'label="car" group_id="2"'),
        format_cvat_box((60, 20, 90, 40), 'label="car" group_id="2"'),
    )
    assert dataset.boxes.tolist() == [[1, 1, 30, 9], [*BOX], [60, 20, 90, 40]]


def test_a_difficult_shape_is_an_ignore_region(file):
    shape = (
        '<polygon label="car" points="1,1;5,5"><attribute name="difficult">{}</attribute></polygon>'
    )
    assert read_shapes(file, *map(shape.format, ("true", "false"))).ignored.tolist() == [
        True,
        False,
    ]


def test_classes_follow_the_meta_block_and_shapes_without_area_are_counted(file):
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in [("van", "any"), ("night", "tag"), ("car", "rectangle")]
    )
    shapes = '<tag label="night"/>', '<points label="van" points="1,2"/>', format_cvat_box(BOX)
    meta = format_cvat_task(extra=f"<labels>{labels}</labels>")
    dataset = read_labelled(write_cvat(file, format_cvat_image("a.jpg", *shapes), meta=meta))
    assert dataset.count_boxes_by_class() == {"van": 0, "car": 1} and dataset.classes == (
        "van",
        "car",
    )
    assert dataset.problems == (
        f"left out 2 annotations that give no box, such as the <tag> at {file}:4",
    )


def test_keyframes_are_interpolated_per_step_until_the_object_is_outside(file):
    track = format_cvat_track(
        (10, BOX, 0), (14, (30, 20, 70, 40), 0), (16, BOX, 1), (20, (5, 5, 9, 9), 0)
    )
    dataset = read_labelled(write_cvat(file, track, meta=format_cvat_task(7, start=10, step=2)))
    expected = [(10, 10), (12, 20), (14, 30), (20, 5), (22, 5)]
    assert list_left_edges(dataset) == [(f"frame_{n:06}.PNG", x1) for n, x1 in expected]
    assert len(dataset) == 7


def test_a_single_shape_near_the_end_is_not_extended(file):
    # CVAT writes no closing shape for it.
    write_cvat(file, format_cvat_track((1, BOX, 0)), meta=format_cvat_task(3))
    assert list_left_edges(read_labelled(file)) == [("frame_000001.PNG", 10)]


def test_a_deleted_frame_is_left_out(file):
    for frame in 0, 2:
        write_image(file.parent / f"images/frame_{frame:06}.PNG")
    write_cvat(file, format_cvat_track((0, BOX, 0), (2, BOX, 0)), meta=format_cvat_task(3))
    dataset = read_labelled(file)
    assert dataset.image_indices.tolist() == [0, 1] and len(dataset) == 2
    assert dataset.problems == ("left out 1 frames that have no image, such as frame_000001",)


def test_frames_extracted_with_numbers_from_one_are_never_shifted(file):
    write_cvat(file, format_cvat_track((0, BOX, 0), (1, BOX, 1)), meta=format_cvat_task(2))
    images = [write_image(file.parent / f"images/{number:04}.jpg") for number in (1, 2)]
    assert list_left_edges(read_labelled(file)) == [("0001.jpg", 10)]
    for image in images:
        image.rename(image.with_name(f"frame_00{image.name}"))
    with pytest.raises(UserError, match="numbered from 1"):
        read_labelled(file)


def format_project(*subsets):
    tasks = (
        format_cvat_task(2, extra=f"<id>{n}</id><name>clip{n}</name><subset>{subset}</subset>")
        for n, subset in enumerate(subsets, 1)
    )
    return f"<project><tasks>{''.join(tasks)}</tasks></project>"


def test_subsets_are_splits_even_where_image_names_repeat(file):
    images = [
        format_cvat_image("a.jpg", format_cvat_box((n, 1, 9, 9)), attributes=f'subset="{subset}"')
        for n, subset in enumerate(["Train", "Validation"])
    ]
    train, val = (
        write_image(file.parent / f"images/{name}/a.jpg") for name in ("Train", "Validation")
    )
    for meta in format_project("Train", "Validation"), "":
        write_cvat(file, *images, meta=meta)
        for splits, image, x1 in (TRAINING_SPLITS, train, 0), (TEST_SPLITS, val, 1):
            dataset = read_labelled(file.parent, splits)
            assert (len(dataset), dataset[0].path, dataset.boxes[0, 0]) == (1, image, x1)


def test_frame_numbers_restart_in_a_projects_second_video(file):
    track = format_cvat_track((3, BOX, 0), attributes='label="car" task_id="2" subset="default"')
    write_cvat(file, track, meta=format_project("default", "default"))
    assert len(read_labelled(file)) == 4
    dataset = read_labelled(f"{file}?task=clip2")
    assert len(dataset) == 2 and list_left_edges(dataset) == [("frame_000001.PNG", 10)]


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (
            format_cvat_image("a.jpg", '<box label="car"/>'),
            ":4: cannot read CVAT's <box>: it has no attribute 'xtl'",
        ),
        (format_cvat_image("a.jpg", format_cvat_box(("1,5", 2, 3, 4))), ":4: cannot read"),
        (format_cvat_image("a.jpg") * 2, "a.jpg is also labelled at"),
        (format_cvat_track((7, BOX, 0)), ":4: cannot read CVAT's <box>: frame 7 is not"),
        (format_cvat_track((1, BOX, 0), (1, BOX, 0)), "two shapes in frame 1"),
        (format_cvat_image("a.jpg") + format_cvat_track(), "both <image> and <track>"),
        ("<a>" * 40, "nested deeper than the limit"),
    ],
)
def test_malformed_element_error_has_its_location(file, element, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_labelled(write_cvat(file, element, meta=format_cvat_task(3)))


def test_tracks_of_an_image_task_are_refused(file):
    write_image(file.parent / "images/street.jpg")
    write_cvat(file, format_cvat_track((0, BOX, 0)), meta=format_cvat_task(1, mode="annotation"))
    with pytest.raises(UserError, match='Export it as "CVAT for images"'):
        read_labelled(file)


def test_a_doctype_is_refused(file):
    write_lines(
        file, '<!DOCTYPE a [<!ENTITY b "c">]>', "<annotations><version>&b;</version></annotations>"
    )
    with pytest.raises(UserError, match="DOCTYPE"):
        read_labelled(file)


def test_a_file_over_the_limit_of_other_xml_is_read(file):
    image = format_cvat_image("a.jpg", format_cvat_box(BOX))
    assert read_labelled(write_cvat(file, " " * MAX_XML_BYTES, image)).boxes.tolist() == [[*BOX]]

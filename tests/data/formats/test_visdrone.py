"""VisDrone: categories, splits, results, and distinguishing it from MOTChallenge."""

import re

import pytest

from tests.helpers.annotation_tool_layouts import (
    list_boxes,
    write_visdrone_images,
    write_visdrone_video,
)
from tests.helpers.layouts import write_image, write_lines
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS, read_labelled, read_unlabelled
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate


def test_categories_map_to_classes_and_ignore_regions(tmp_path):
    rows = [
        f"0,5,10,20,{score},{category},0,0"
        for score, category in [(1, 1), (1, 10), (0, 4), (0, 0), (1, 11)]
    ]
    dataset = read_labelled(write_lines(tmp_path / "annotations/a.txt", *rows))
    expected = [("pedestrian", False), ("motor", False), ("car", True), (None, True), (None, True)]
    assert list_boxes(dataset) == [("a.jpg", name, 0, 5, 10, 25, flag) for name, flag in expected]


def test_splits_and_tasks_come_from_directory_names(tmp_path):
    for split in "train", "val", "test-dev":
        write_visdrone_images(tmp_path / f"VisDrone2019-DET-{split}")
    write_image(tmp_path / "VisDrone2019-DET-test-challenge/images/a.jpg")
    write_visdrone_video(tmp_path / "VisDrone2019-MOT-val/VisDrone2019-MOT-val")
    write_lines(
        tmp_path / "VisDrone2019-DET-val/labels/0.txt", "3 0.5 0.5 0.1 0.1"
    )  # from Ultralytics
    for query, splits, expected in [
        ("", TRAINING_SPLITS, "DET-train"),
        ("", TEST_SPLITS, "DET-val"),
        ("/VisDrone2019-DET-val", (), "DET-val"),
        ("?split=test-dev", (), "DET-test-dev"),
        ("?task=MOT", TEST_SPLITS, "MOT-val"),
    ]:
        dataset = read_labelled(f"{tmp_path}{query}", splits)
        assert dataset.format == "VisDrone" and len(dataset) == 3
        assert all(f"/VisDrone2019-{expected}/" in file for file in dataset.files)
    assert len(read_unlabelled(f"{tmp_path}?split=test-challenge")) == 1


def test_results_keep_their_scores_and_can_be_evaluated(tmp_path):
    labels = write_visdrone_images(tmp_path / "set")
    write_lines(tmp_path / "results/0.txt", "10,20,60,44,0.9,4,-1,-1", "90,50,60,60,0.25,4,-1,-1")
    write_lines(tmp_path / "results/1.txt")
    write_lines(tmp_path / "results/2.txt", "0,0,40,48,1,4,-1,-1")
    assert read_labelled(tmp_path / "results").scores.tolist() == [0.9, 0.25, 1]
    assert evaluate(labels, tmp_path / "results")["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("name", "last_columns", "expected"),
    [
        ("street.txt", "1,4,0,1", "VisDrone"),
        ("uav0000086_00000_v.txt", "0.9,4,-1,-1", "VisDrone"),
        ("detections.txt", "0.9,4,-1,-1", "MOTChallenge"),
        ("street.txt", "1,-1,-1,-1", "MOTChallenge"),
        ("street.txt", "1,0,0,0", "MOTChallenge"),
        ("street.txt", "1,1,1", "MOTChallenge"),
    ],
)
def test_single_file_is_distinguished_from_motchallenge(tmp_path, name, last_columns, expected):
    assert (
        read_labelled(write_lines(tmp_path / name, f"1,1,10,20,30,40,{last_columns}")).format
        == expected
    )


def test_spreadsheet_export_is_not_read_as_motchallenge(tmp_path):
    file = write_lines(tmp_path / "a.txt", "9.0,5.0,10.0,20.0,1.0,4.0,0.0,0.0", ",,,,,,,")
    assert list_boxes(read_labelled(file)) == [("a.jpg", "car", 9, 5, 19, 25, False)]
    with pytest.raises(UserError, match=r"a\.txt:1: expected VisDrone's 8"):
        read_labelled(write_lines(file, "9,5,10,20,1,4,0,"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,3,4,1,4", "expected VisDrone's 8"),
        ("1,2,3,4,1,12,0,0", "the category must be"),
        ("1,2,3,4,0.5,4,0,0", "expected a score of 0 or 1"),
    ],
)
def test_malformed_row_error_has_file_and_line(tmp_path, row, message):
    write_lines(write_visdrone_images(tmp_path) / "1.txt", "1,2,3,4,1,4,0,0", row)
    with pytest.raises(UserError, match=re.escape(f"1.txt:2: {message}")):
        read_labelled(tmp_path)

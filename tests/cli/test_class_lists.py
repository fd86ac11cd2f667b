"""Class names that contain commas, in command-line lists."""

import json

import pytest

from vda.cli.common import parse_name_list
from vda.data.classes import require_classes
from vda.errors import UserError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("car, person,", ["car", "person"]),
        ('person, "car, van"', ["person", "car, van"]),
        ('12" pipe,"a ""b"", c"', ['12" pipe', 'a "b", c']),
    ],
)
def test_name_list_is_parsed_as_csv_row(text, expected):
    assert parse_name_list(text) == expected


def test_unquoted_name_with_comma_gets_quoting_hint():
    with pytest.raises(UserError, match="""as in CSV: '"car, van"'"""):
        require_classes(parse_name_list("car, van"), ["car, van", "person"], "the model")


def test_evaluate_accepts_quoted_class_name(run_cli, tmp_path):
    labels = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": 50, "height": 50}],
        "categories": [{"id": 1, "name": "car, van"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [4, 4, 30, 20]}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "detections.txt").write_text("1,-1,5,5,30,20,0.8,1,-1,-1\n")
    start = "evaluate", tmp_path / "labels.json", tmp_path / "detections.txt"
    code, table = run_cli(*start, "--classes", '"car, van"')
    assert code == 0 and "car, van" in table and "100.0" in table
    renaming = *start, "--classes", '"car, van"', "--class-map"
    code, table = run_cli(*renaming, '"car, van=vehicle"')
    assert code == 0 and "vehicle" in table and "100.0" in table
    assert "double quotes" in run_cli(*renaming, "car, van=vehicle")[0]
    assert """'"car, van"'""" in run_cli(*start, "--classes", "car, van")[0]

"""The Pascal VOC reader."""

import json
import math
import shutil

import numpy as np
import pytest

from tests.data.formats.utilities import assert_refused, assert_same_labels, format_xml, write_voc
from tests.helpers.layouts import write_lines
from vda.data.dataset import ANY_CLASS
from vda.data.formats import read_labelled
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate


def convert_to_voc(coco_file, directory):
    """Convert `coco_file` to Pascal VOC in `directory`, without vda's readers."""
    content = json.loads(coco_file.read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    shutil.copytree(coco_file.parent / "images", directory / "JPEGImages")
    (directory / "Annotations").mkdir()
    for image in content["images"]:
        objects = [
            f"<object>\n<name>{names[row['category_id']]}</name>"
            f"<difficult>{row['iscrowd']}</difficult>"
            f"<bndbox><xmin>{x + 1}</xmin><xmax>{x + w}</xmax>"
            f"<ymin>{y + 1}</ymin><ymax>{y + h}</ymax>"
            "</bndbox></object>\n"
            for row in content["annotations"]
            for x, y, w, h in [row["bbox"]]
            if row["image_id"] == image["id"]
        ]
        xml = f"<annotation><filename>C:\\stale.png</filename>{''.join(objects)}</annotation>"
        (directory / "Annotations" / f"{image['id']:06}.xml").write_text(xml)
    return directory


def test_coco_and_voc_agree_on_boxes_classes_and_ap(trained_run, large_toy_data, tmp_path):
    coco = large_toy_data / "clear/val/labels.json"
    voc = convert_to_voc(coco, tmp_path)
    assert_same_labels(read_labelled(coco), read_labelled(voc))
    scores = evaluate(coco, trained_run / "detections.json")
    assert scores == evaluate(voc, trained_run / "detections.json") and scores["AP50"] > 50


def test_reader_tolerates_encodings_image_sets_and_flat_layout(coco_file, tmp_path):
    voc = convert_to_voc(coco_file, tmp_path / "données 1")
    for file in (voc / "Annotations").iterdir():
        file.with_suffix(".XML").write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
        file.unlink()
    (voc / "JPEGImages/000001.jpg").rename(voc / "JPEGImages/000001.JPG")
    (voc / "Annotations/._000001.xml").write_bytes(b"\0")
    assert_same_labels(read_labelled(coco_file), read_labelled(voc))

    (voc / "ImageSets/Main").mkdir(parents=True)
    (voc / "ImageSets/Main/val.txt").write_bytes(b"\xef\xbb\xbf000002\r\n\r\n000005 \r\n")
    assert [file[-5] for file in read_labelled(voc / "ImageSets/Main/val.txt").files] == ["2", "5"]

    flat = shutil.copytree(voc / "JPEGImages", tmp_path / "flat")
    shutil.copytree(voc / "Annotations", flat, dirs_exist_ok=True)
    assert_same_labels(read_labelled(coco_file), read_labelled(flat))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "no element found"),
        ("xmin", "left", "has no <bndbox/xmin>"),
        (".0<", ",5<", ",5"),
    ],
)
def test_malformed_file_error_names_the_file(coco_file, tmp_path, old, new, message):
    file = convert_to_voc(coco_file, tmp_path) / "Annotations/000003.xml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=rf"000003\.xml: .*{message}"):
        read_labelled(tmp_path)


def test_rotated_boxes_dont_care_and_label_map_are_read(root):
    box = format_xml(xmin=60, ymin=40, xmax=140, ymax=60)
    rotation = format_xml(attribute=format_xml(name="rotation", value=90.0))
    write_voc(
        root,
        format_xml(name="car", bndbox=box, attributes=rotation),
        format_xml(name="car", robndbox=format_xml(cx=100, cy=50, w=80, h=20, angle=math.pi / 2)),
        format_xml(name="DontCare", bndbox=box),
        header=format_xml(source=format_xml(annotation="Unknown", image="Unknown")),
    )
    write_lines(
        root / "labelmap.txt", "# label:color_rgb:parts:actions", "background:0,0,0::", "bus:::"
    )
    dataset = read_labelled(root)
    np.testing.assert_allclose(dataset.boxes, [[90, 10, 110, 90]] * 2 + [[60, 40, 140, 60]])
    assert dataset.count_boxes_by_class() == {"bus": 0, "car": 2}
    assert dataset.labels.tolist() == [1, 1, ANY_CLASS]
    write_voc(root, format_xml(name="car", bndbox=box + format_xml(angle=1)))
    assert_refused(root, "0.xml: cannot read as Pascal VOC: a <bndbox> has an <angle>")

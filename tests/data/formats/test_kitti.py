"""The KITTI reader."""

import json
import re

import numpy as np

from tests.data.formats.utilities import assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import format_kitti_row, write_image, write_lines
from vda.data.augmentation.geometric import GeometricAugmentation
from vda.data.batches import IGNORE_LABEL
from vda.data.classes import rename_classes, select_classes
from vda.data.convert import convert
from vda.data.dataset import ANY_CLASS
from vda.data.formats import read_labelled
from vda.data.images import check_images
from vda.data.sampling import ImageSampler, Resize


def test_skipped_images_and_dropped_boxes_are_reported(root, caplog):
    layouts.write_kitti_object(root)
    write_image(root / "training/image_2/000009.png")
    write_lines(root / "training/label_2/000001.txt", "", format_kitti_row((9, 9, 5, 20)))
    write_lines(root / "training/label_2/000007.txt", format_kitti_row((9, 9, 500, 20)))
    dataset = read_labelled(root)
    assert "left out 1 images that have no label file" in caplog.text
    assert re.search(r"dropped 1 .*000001\.txt:2", caplog.text)
    assert get_box_set(dataset, 3) == {("Car", 9, 9, 500, 20, False)}
    assert_refused(dataset, "000007.png: cannot read the image", check_images)


def test_dontcare_is_preserved_by_class_maps_sampling_and_conversion(root, tmp_path):
    rows = [
        format_kitti_row((8, 8, 40, 40), "DontCare", -1, -1),
        format_kitti_row((50, 8, 90, 60), "Van", 0.2),
        format_kitti_row((100, 8, 120, 60), "Pedestrian", 0, 3),
    ]
    write_lines(layouts.write_kitti_object(root) / "training/label_2/000001.txt", *rows)
    write_lines(root / "one.txt", "000001")
    original = read_labelled(f"{root}?list=one")
    file = convert(f"{root}?list=one", tmp_path / "coco.json")
    for dataset in original, read_labelled(file):
        assert get_box_set(dataset) == get_box_set(original) and dataset.levels.tolist() == [
            -1,
            1,
            3,
        ]
        cars = select_classes(rename_classes(dataset, {"van": "car"}), ["car"])
        assert cars.labels.tolist() == [ANY_CLASS, 0] and cars.count_boxes_by_class() == {"car": 1}
        sampler = ImageSampler([cars], Resize(), GeometricAugmentation(), (0,))
        sampled_labels = sampler.sample(0)[2]
        assert sampled_labels.tolist() == [IGNORE_LABEL, 0]
    crowds = [row for row in json.loads(file.read_text())["annotations"] if row["iscrowd"]]
    assert [row["category_id"] for row in crowds] == [1, 2, 3]


def test_cvat_export_with_unit_scores_is_ground_truth(root):
    write_image(root / "default/image_2/0.png")
    write_lines(
        root / "default/label_2/0.txt", "car 0.0 0 -1 10 20 170 60 -1 -1 -1 -1 -1 -1 -1 1.0"
    )
    dataset = read_labelled(root)
    assert dataset.boxes.tolist() == [[10, 20, 160, 60]] and np.isnan(dataset.scores).all()

"""The Cityscapes and Foggy Cityscapes reader."""

import json
import shutil

from tests.data.formats.utilities import assert_matches_scene, assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import create_mask, write_image, write_lines
from vda.data.formats import TRAINING_SPLITS, read_labelled, read_unlabelled
from vda.data.images import check_images


def test_polygons_crowds_and_fog_levels_are_read(root):
    def create_object(label, x1, y1, x2, y2, **fields):
        return {"label": label, "polygon": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]], **fields}

    objects = [
        create_object("car", 10, 10, 59, 39),
        create_object("polegroup", 50, 0, 69, 50),
        create_object("license plate", 0, 0, 20, 50),
        create_object("persongroup", 80, 10, 99, 39),
        create_object("caravan", 110, 10, 129, 39),
        create_object("bus", 10, 60, 59, 89, deleted=1),
    ]
    stem = layouts.write_cityscapes(root) / "gtFine/train/ulm/ulm_000000_000001_gtFine"
    content = {"imgWidth": 160, "imgHeight": 120, "objects": objects}
    write_lines(stem.with_name(f"{stem.name}_polygons.json"), json.dumps(content))
    assert_matches_scene(read_labelled(root))
    stem.with_name(f"{stem.name}_instanceIds.png").unlink()
    assert get_box_set(read_labelled(root), 1) == {
        ("car", 10, 10, 50, 40, False),
        ("person", 80, 10, 100, 40, True),
        (None, 110, 10, 130, 40, True),
    }
    assert read_labelled(root / "leftImg8bit_foggy").files[0].endswith("beta_0.02.png")
    assert read_labelled(f"{root}?fog=0.005").files[0].endswith("beta_0.005.png")
    assert len(read_labelled(f"{root}?fog!=none")) == 9
    assert_refused(f"{layouts.write_cityscapes(root, 'test')}?split=test", "they are withheld")
    shutil.rmtree(root / "gtFine")
    assert len(read_unlabelled(f"{root}?fog=0.01", TRAINING_SPLITS)) == 3


def test_label_colors_file_defines_custom_classes(root):
    write_image(root / "imgsFine/leftImg8bit/test/0_leftImg8bit.png")
    write_image(
        root / "gtFine/test/0_gtFine_instanceIds.png", create_mask([((5, 6, 20, 30), 1001)])
    )
    write_lines(root / "label_colors.txt", "0 0 0 background", "255 0 0 fork lift")
    dataset = read_labelled(root)
    assert dataset.count_boxes_by_class() == {"fork lift": 1}
    assert dataset.boxes.tolist() == [[5, 6, 20, 30]]
    check_images(dataset)

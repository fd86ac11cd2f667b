"""Reading masks in each layout and encoding."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import mask_datasets as layouts
from tests.helpers.mask_datasets import write_array, write_blank_image
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS
from vda.data.segmentation.dataset import read_mask_dataset
from vda.data.segmentation.label_sets import CITYSCAPES_19
from vda.data.segmentation.validation import check_mask_dataset
from vda.errors import UserError

INDICES = np.array([[0, 1, 2]], np.uint8)
COLOURS = np.array([(0, 0, 0), (128, 64, 128), (0, 0, 142)], np.uint8)
NAMES = "sky\nroad\nparked car\n"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def read_names(path, splits=()):
    """Return the class name of each pixel of the first mask, or None where it is ignored."""
    dataset = check_mask_dataset(read_mask_dataset(path, splits)).dataset
    return [dict(enumerate(dataset.classes)).get(label) for label in dataset.read_labels(0).flat]


def write_plain(root, mask, table=NAMES, palette=None, names=("a.jpg", "a.png", "classes.txt")):
    write_blank_image(root / "images" / names[0], mask)
    write_array(root / "masks" / names[1], mask, palette)
    (root / names[2]).write_text(table, "utf-8")
    return root


@pytest.mark.parametrize(
    ("mask", "palette", "table"),
    [
        (INDICES, None, NAMES),
        (INDICES, None, "\ufeffsky\r\nroad\r\nparked car\r\n\r\n"),
        (INDICES.astype(np.uint16), None, NAMES),
        (np.dstack([INDICES] * 3), None, NAMES),
        (INDICES, COLOURS[::-1], NAMES),
        (INDICES * 100, None, "Pixel Value, Class\n0, sky\n100, road\n200, parked car"),
        (COLOURS[INDICES], None, "0 0 0\tsky\n128 64 128\troad\n0 0 142\tparked car"),
        (COLOURS[INDICES], None, "name,r,g,b\nsky,0,0,0\nroad,128,64,128\nparked car,0,0,142"),
        (2 - INDICES, COLOURS[::-1], "# l\nsky:0,0,0::\nroad:128,64,128::\nparked car:0,0,142::"),
    ],
)
def test_encodings_give_the_same_classes(tmp_path, mask, palette, table):
    assert read_names(write_plain(tmp_path, mask, table, palette)) == ["sky", "road", "parked car"]


def test_binary_masks(tmp_path):
    write_plain(tmp_path, np.array([[0, 255]], np.uint8), "0 soil\n255 weed")
    assert read_names(tmp_path) == ["soil", "weed"]
    Image.fromarray(np.array([[False, True]])).save(tmp_path / "masks/a.png")
    (tmp_path / "classes.txt").write_text("soil\nweed")
    assert read_names(tmp_path) == ["soil", "weed"]


def test_void_and_255_are_ignored_and_mask_suffix_is_matched(tmp_path):
    mask, names = np.array([[0, 1, 255]], np.uint8), ("a.jpg", "a_mask.png", "classes.txt")
    write_plain(tmp_path, mask, "Void\nroad", names=names)
    assert read_names(tmp_path) == [None, "road", None]


@pytest.mark.parametrize(
    ("mask", "table", "name", "message"),
    [
        (INDICES + 1, NAMES, "a.png", r"a\.png: has the value 3, which .*classes\.txt"),
        (COLOURS[INDICES], NAMES, "a.png", "needs a class file with lines of R G B NAME"),
        (INDICES, NAMES, "a.jpg", "JPEG compression changes class values"),
        (INDICES, "name,b,g,r\nsky,1,2,3", "a.png", "R, G, B in this order"),
        (INDICES, "r,g,b\n1,2,3", "a.png", "has no class name"),
        (INDICES, "1 2 3 sky\n1 2 3 road", "a.png", "repeats a colour"),
        (INDICES, "1 2 3 sky\n1 2 4 car\n1 2 road", "a.png", r"classes\.txt:3: expected"),
    ],
)
def test_invalid_files_are_refused(tmp_path, mask, table, name, message):
    with pytest.raises(UserError, match=message):
        read_names(write_plain(tmp_path, mask, table, names=("a.jpg", name, "classes.txt")))


def test_missing_class_file_is_refused_unless_labels_are_named(tmp_path):
    write_plain(tmp_path, INDICES, names=("a.jpg", "a.png", "notes.md"))
    with pytest.raises(UserError, match="found no class file"):
        read_names(tmp_path)
    assert read_names(f"{tmp_path}?labels=cityscapes19") == ["road", "sidewalk", "building"]


def test_unusable_items_are_reported_and_cache_notices_changes(tmp_path):
    layouts.write_shapes(tmp_path, count=6)
    assert len(check_mask_dataset(read_mask_dataset(tmp_path)).dataset) == 6
    write_array(tmp_path / "masks/0.png", INDICES)
    (tmp_path / "masks/1.png").write_bytes((tmp_path / "masks/1.png").read_bytes()[:60])
    (tmp_path / "masks/2.png").unlink()
    dataset, pixel_counts = check_mask_dataset(read_mask_dataset(tmp_path))
    assert pixel_counts.sum(1).tolist() == [56 * 70] * 3
    assert "left out 1 images" in dataset.problems[0]
    assert "skipped 2 of 5" in dataset.problems[1] and "is 3x1" in dataset.problems[1]


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}"])
def test_default_split_depends_on_role(tmp_path, pattern):
    for split, mask in ("train", INDICES[:, :1]), ("val", INDICES[:, 1:2]):
        write_blank_image(tmp_path / pattern.format(split=split, kind="images") / "a.jpg", mask)
        write_array(tmp_path / pattern.format(split=split, kind="masks") / "a.png", mask)
    (tmp_path / "classes.txt").write_text(NAMES)
    assert read_names(tmp_path, TRAINING_SPLITS) == ["sky"]
    assert read_names(tmp_path, TEST_SPLITS) == read_names(f"{tmp_path}?split=val") == ["road"]


def test_cityscapes_and_gta5_have_the_19_classes(tmp_path):
    ids = np.array([[7, 9, 26, 33]], np.uint8)
    cityscapes = layouts.write_cityscapes(tmp_path / "cityscapes", "val", [ids])
    for root in cityscapes, layouts.write_gta5(tmp_path / "gta5", ids):
        assert read_mask_dataset(root).classes == CITYSCAPES_19
        assert read_names(root) == ["road", None, "car", "bicycle"]
    layouts.write_cityscapes(cityscapes, "test", [ids])
    with pytest.raises(UserError, match="withheld"):
        read_mask_dataset(f"{cityscapes}?split=test")


def test_synthia_reads_the_low_byte_of_the_red_channel(tmp_path):
    layouts.write_synthia(tmp_path, np.array([[0, 3, 12, 22]], np.uint8))
    assert read_names(tmp_path) == [None, "road", "motorcycle", "lane marking"]
    assert read_mask_dataset(tmp_path).problems == ()


def test_real_synthia_frame_has_sky_above_road(shared_data):
    dataset = read_mask_dataset(shared_data / "formats/synthia")
    labels = dataset.read_labels(0)
    sky_rows, road_rows = (
        np.nonzero(labels == dataset.classes.index(n))[0] for n in ("sky", "road")
    )
    assert sky_rows.mean() < len(labels) / 2 < road_rows.mean()


@pytest.mark.parametrize(
    "archives", [("", ""), ("vkitti_2.0.3_rgb", "vkitti_2.0.3_classSegmentation")]
)
def test_virtual_kitti_2(tmp_path, archives):
    colours = np.array([[(255, 127, 80), (250, 100, 255), (0, 0, 0)]], np.uint8)
    layouts.write_vkitti2(tmp_path, colours, ("clone", "fog"), archives)
    assert read_names(tmp_path) == ["car", "guard rail", None]
    assert len(read_mask_dataset(f"{tmp_path}?variant=fog")) == 1


def test_virtual_kitti_1_merges_instances(tmp_path):
    write_blank_image(tmp_path / "vkitti_1.3.1_rgb/0001/clone/00000.png", INDICES)
    write_array(tmp_path / "vkitti_1.3.1_scenegt/0001/clone/00000.png", COLOURS[INDICES])
    table = "Category(:id) r g b\nTrafficSign 0 0 0\nCar:0 128 64 128\nCar:12 0 0 142\n"
    (tmp_path / "vkitti_1.3.1_scenegt/0001_clone_scenegt_rgb_encoding.txt").write_text(table)
    assert read_names(tmp_path) == ["traffic sign", "car", "car"]


def test_camvid_in_segnet_and_original_layouts(tmp_path):
    write_blank_image(tmp_path / "segnet/train/0001TP_006690.png", INDICES)
    write_array(tmp_path / "segnet/trainannot/0001TP_006690.png", np.uint8([[2, 3, 11]]))
    original = tmp_path / "original"
    write_blank_image(original / "701_StillsRaw_full/0001TP_006690.png", INDICES)
    colours = np.uint8([[(192, 192, 128), (128, 0, 192), (0, 0, 0)]])
    write_array(original / "LabeledApproved_full/0001TP_006690_L.png", colours)
    table = "192 192 128\tColumn_Pole\n128 0 192\tLaneMkgsDriv\n0 0 0\t\tVoid\n"
    (original / "label_colors.txt").write_text(table)
    assert read_names(tmp_path / "segnet") == read_names(original) == ["pole", "road", None]

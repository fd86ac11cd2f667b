"""Training and test images are disjoint in every layout."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import layouts
from tests.helpers.layouts import write_image, write_lines
from vda.data.formats import (
    TEST_SPLITS,
    TRAINING_SPLITS,
    read_dataset,
    read_labelled,
    read_unlabelled,
)
from vda.data.splits import classify_split_names
from vda.errors import UserError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "test/sets/root"  # a split's name above the root must not matter


def get_stems(dataset):
    return [Path(file).stem for file in dataset.files]


def assert_splits(name, train_marker, test_marker, count=3, readers=None):
    """Assert that training and testing each get `count` images whose paths have their marker."""
    for read in readers or (read_labelled, read_unlabelled):
        for splits, marker in (TRAINING_SPLITS, train_marker), (TEST_SPLITS, test_marker):
            files = [file.partition("/sets/")[2] for file in read(name, splits).files]
            assert [marker in file for file in files] == [True] * count


def write_voc(root, **lists):
    for stem in "abcd":
        write_image(root / f"JPEGImages/{stem}.jpg")
        write_lines(root / f"Annotations/{stem}.xml", "<annotation/>")
    for name, stems in lists.items():
        write_lines(root / f"ImageSets/Main/{name}.txt", *stems)
    return root


def write_coco(file, prefix=""):
    images = [{"id": frame, "file_name": f"{prefix}{frame}.jpg"} for frame in range(3)]
    return write_lines(file, json.dumps({"images": images, "categories": [], "annotations": []}))


def test_classify_split_names_accepts_variants_and_rejects_substrings():
    names = "Train", "val2017", "test-dev", "valid_images", "train_station", "contest", "oval"
    assert classify_split_names([*names, "fog_train", "fog_val"]) == {
        "Train": "train",
        "val2017": "val",
        "test-dev": "test",
        "valid_images": "val",
        "fog_train": "train",
        "fog_val": "val",
    }


@pytest.mark.parametrize(
    "pattern", ["{}", "images/{}", "a/b/c/{}/city", "{}2017", "night_{}/train", "{}/images"]
)
def test_image_directories_define_splits(root, pattern):
    for split in "train", "val", "test":
        write_image(root / pattern.format(split) / f"{split}.jpg")
    assert get_stems(read_unlabelled(root, TRAINING_SPLITS)) == ["train"]
    assert get_stems(read_dataset(root, TEST_SPLITS)) == ["val"]
    assert get_stems(read_unlabelled(f"{root}?split!=val", TRAINING_SPLITS)) == ["test", "train"]
    assert len(read_unlabelled(root)) == 3


def test_images_outside_split_directories_are_for_training(root):
    for directory in "day", "test", "train_station":
        write_image(root / directory / f"{directory}.jpg")
    assert get_stems(read_unlabelled(root, TRAINING_SPLITS)) == ["day", "train_station"]
    assert get_stems(read_unlabelled(root, TEST_SPLITS)) == ["test"]
    assert get_stems(read_unlabelled(root / "test", TRAINING_SPLITS)) == ["test"]


def test_unrelated_files_named_like_splits_are_ignored(root):
    write_image(root / "0.jpg")
    write_lines(root / "val.json", '{"exposure": 3}')
    (root / "test.txt").write_bytes(b"caf\xe9")
    assert get_stems(read_dataset(root)) == ["0"]


def test_class_directory_named_train_is_not_a_split(root):
    for directory in "bus", "train":
        write_image(root / directory / "0.jpg")
    for splits in TRAINING_SPLITS, TEST_SPLITS:
        assert len(read_unlabelled(root, splits)) == 2
    with pytest.raises(UserError, match="has no split 'val'"):
        read_unlabelled(f"{root}?split=val")


@pytest.mark.parametrize(
    ("lists", "expected_train", "expected_test"),
    [
        ({"train": "a", "val": "b", "trainval": "ab", "test": "cd", "car_val": "a"}, "a", "b"),
        ({"trainval": "ab", "test": "c"}, "ab", "c"),
        ({"trainval": "abc", "val": "c"}, "ab", "c"),
        ({"Train": "abc", "Validation": "d"}, "abc", "d"),
        ({"test": "a"}, "bcd", "a"),
        ({"train": "abc"}, "abc", "d"),
        ({"trainval10k": "abcd"}, "abcd", "abcd"),
    ],
)
def test_voc_image_sets_define_splits(root, lists, expected_train, expected_test):
    write_voc(root, **lists)
    for splits, expected in (TRAINING_SPLITS, expected_train), (TEST_SPLITS, expected_test):
        assert get_stems(read_labelled(root, splits)) == list(expected)
        assert get_stems(read_unlabelled(root / "JPEGImages", splits)) == list(expected)
    assert len(read_labelled(root)) == 4


def test_voc_image_sets_apply_per_year(root):
    write_voc(root / "VOCdevkit/VOC2007", trainval="ab", test="c")
    write_voc(root / "VOCdevkit/VOC2012", trainval="cd")
    for path in root, root / "VOCdevkit":
        assert get_stems(read_labelled(f"{path}?list=trainval")) == list("abcd")
        assert get_stems(read_labelled(f"{path}?list=trainval&year=2012")) == list("cd")
        assert get_stems(read_labelled(path, TRAINING_SPLITS)) == list("abcd")
        [file] = read_labelled(path, TEST_SPLITS).files
        assert file.endswith("VOC2007/JPEGImages/c.jpg")


def test_kitti_image_sets_subdivide_the_training_directory(root):
    layouts.write_kitti_object(root)
    for name, stems in {"train": "01", "val": "2", "test": "0"}.items():
        write_lines(root / f"ImageSets/{name}.txt", *(f"00000{stem}" for stem in stems))
    assert get_stems(read_unlabelled(root, TRAINING_SPLITS)) == ["000000", "000001"]
    assert get_stems(read_labelled(root, TEST_SPLITS)) == ["000002"]
    assert len(read_labelled(f"{root}?split=training", TEST_SPLITS)) == 3


@pytest.mark.parametrize("key", ["validation", "valid", "Val", "eval", "Test"])
def test_yolo_config_keys_define_splits(root, key):
    layouts.write_ultralytics(layouts.write_ultralytics(root, "first"), "second")
    write_lines(
        root / "data.yaml", "Train: images/first", f"{key}: images/second", "names: [bus, car]"
    )
    assert_splits(root / "data.yaml", "/first/", "/second/")


def test_yolo_list_files_define_splits_without_a_config(root):
    layouts.write_frames(root / "images", "{}.jpg")
    layouts.write_yolo_labels(root / "labels")
    write_lines(root / "train.txt", "./images/0.jpg")
    write_lines(root / "val.txt", "C:\\old\\images\\2.jpg")
    assert_splits(root, "0.jpg", "2.jpg", count=1)


def test_a_stale_yolo_path_does_not_lead_to_another_split(root):
    layouts.write_frames(root / "images", "{}.jpg")
    layouts.write_yolo_labels(root / "labels")
    write_lines(
        root / "data.yaml", "train: /old/a/images", "val: /old/b/images", "names: [bus, car]"
    )
    with pytest.raises(UserError, match="both lead to"):
        read_labelled(root, TEST_SPLITS)


def write_kitti_split(root):
    shutil.move(layouts.write_kitti_object(root.parent / ".temporary") / "training", root)


def write_roboflow_coco(root):
    layouts.write_frames(root, "{}.jpg")
    write_coco(root / "_annotations.coco.json")


@pytest.mark.parametrize(
    "write",
    [
        write_kitti_split,
        write_roboflow_coco,
        layouts.write_kitti_tracking,
        layouts.write_labelimg_yolo,
        layouts.write_sim10k,
        layouts.write_synthia,
        layouts.write_vkitti1,
        layouts.write_vkitti2,
    ],
)
def test_subdirectories_define_splits_in_any_format(root, write):
    for split in "train", "valid", "test":
        write(root / split)
    assert_splits(root, "root/train/", "root/valid/")


def test_an_unlabelled_split_does_not_fall_back_to_training(root):
    write_roboflow_coco(root / "train")
    layouts.write_frames(root / "test", "{}.jpg")
    assert_splits(root, "root/train/", "root/test/", readers=[read_dataset, read_unlabelled])


def test_coco_annotation_files_define_splits(root):
    for split in "train2017", "val2017", "test2017":
        layouts.write_frames(root / split, "{}.jpg")
    for name in "instances_train2017", "instances_val2017", "captions_val2017":
        write_coco(root / f"annotations/{name}.json")
    assert_splits(root, "train2017", "val2017")
    assert len(read_labelled(root)) == 6


def test_bdd100k_flat_layout_has_splits(root):
    for split in "train", "val", "test":
        layouts.write_frames(root / "100k" / split, "{}.jpg")
        for number, frame in enumerate(layouts.create_bdd100k_frames() if split != "test" else ()):
            content = {"name": str(number), "frames": [{"objects": frame["labels"]}]}
            write_lines(root / f"100k/{split}/{number}.json", json.dumps(content))
    for path in root, root / "100k":
        assert_splits(path, "100k/train", "100k/val")
    assert read_labelled(root, TEST_SPLITS).boxes.tolist() == [[*row[2:]] for row in layouts.ROWS]


def test_bdd100k_unlabelled_training_split_is_selected(root):
    layouts.write_frames(layouts.write_bdd100k(root) / "images/100k/train", "{}.jpg")
    assert_splits(root, "100k/train", "100k/val", readers=[read_dataset, read_unlabelled])


def test_foggy_cityscapes_renderings_have_splits(root):
    for split in "train", "val", "test":
        layouts.write_cityscapes(root, split)
    shutil.copytree(root / "leftImg8bit_foggy", root / "leftImg8bit_foggyDBF")
    assert_splits(root / "leftImg8bit_foggyDBF", "DBF/train", "DBF/val")
    assert_splits(f"{root}?fog=0.02", "foggy/train", "foggy/val")
    assert_splits(f"{root}?fog=0.02&rendering=foggyDBF", "DBF/train", "DBF/val")

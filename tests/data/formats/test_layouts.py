"""Behaviour that every format shares, on the synthetic scene and on real samples."""

import json
import os
import re
import struct
import zlib

import pytest
from PIL import Image

from tests.data.formats.utilities import assert_matches_scene, assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import LAYOUTS, format_kitti_row, write_lines
from vda.data.classes import rename_classes, select_classes
from vda.data.convert import convert
from vda.data.formats import (
    TEST_SPLITS,
    TRAINING_SPLITS,
    locate_dataset,
    read_labelled,
    read_unlabelled,
)
from vda.data.images import check_images, read_image
from vda.errors import UserError

parametrize_layouts = pytest.mark.parametrize("write", LAYOUTS, ids=lambda write: write.__name__)


@parametrize_layouts
def test_layout_is_read_from_its_root_and_subpaths(write, root, tmp_path):
    write(root)
    for subpath in "", *LAYOUTS[write]:
        dataset = read_labelled(root / subpath)
        assert_matches_scene(dataset)
        assert read_unlabelled(root / subpath).files.tolist() == dataset.files.tolist()
    assert_matches_scene(read_labelled(convert(root, tmp_path / "elsewhere/labels.json")))


@parametrize_layouts
def test_layout_tolerates_bom_crlf_and_uppercase_suffixes(write, root):
    for file in [path for path in write(root).rglob("*") if path.is_file()]:
        if file.suffix in (".jpg", ".png"):
            file.with_name(f"._{file.name}").write_bytes(b"\0")
            if write not in (
                layouts.write_darknet,
                layouts.write_bdd100k,
                layouts.write_bdd100k_per_image,
            ):
                file.rename(file.with_suffix(file.suffix.upper()))  # their labels state the suffix
        else:
            content = file.read_text().replace("\n", "\n\n")
            file.write_text(content, encoding="utf-8-sig", newline="\r\n")
            if file.suffix in (".txt", ".xml") and file.stem not in ("train", "classes"):
                file.rename(file.with_suffix(file.suffix.upper()))
    assert_matches_scene(read_labelled(root))


@parametrize_layouts
def test_unlabelled_images_do_not_depend_on_label_contents(write, root):
    files = read_unlabelled(write(root)).files.tolist()
    for file in root.rglob("*"):
        is_mask = "LABELS" in file.parts or "gtFine" in file.parts
        is_label = file.suffix in (".txt", ".xml", ".json") and file.name != "train.txt"
        if file.is_file() and (is_mask or is_label):
            file.write_text("")
    assert read_unlabelled(root).files.tolist() == files


@pytest.mark.parametrize(
    ("write", "file", "row", "message"),
    [
        (
            layouts.write_kitti_object,
            "training/label_2/000002.txt",
            "Car 0 0 1 2",
            ":3: expected KITTI's",
        ),
        (
            layouts.write_kitti_object,
            "training/label_2/000002.txt",
            format_kitti_row("1x34"),
            ":3: 'x' is not",
        ),
        (
            layouts.write_kitti_tracking,
            "training/label_02/0000.txt",
            f"-1 0 {format_kitti_row('1234')}",
            ":5: the",
        ),
        (
            layouts.write_vkitti1,
            "vkitti_1.3.1_motgt/0001_clone.txt",
            "0 1 Car",
            ":6: expected 13 fields",
        ),
        (layouts.write_vkitti2, "Scene01/clone/bbox.txt", "0 0 9 1 2 3 4 5 0 1 True", ":7: "),
        (
            layouts.write_mot,
            "train/MOT17-02-FRCNN/gt/gt.txt",
            "1,1,nan,2,3,4,1,1,1",
            ":5: 'nan' is not",
        ),
        (
            layouts.write_mot,
            "train/MOT17-02-FRCNN/gt/gt.txt",
            "1,1,2,2,3,4,1",
            ":5: expected as many",
        ),
        (
            layouts.write_mot,
            "train/MOT17-02-FRCNN/gt/gt.txt",
            "1e9,1,2,2,3,4,1,1,1",
            ":5: the frame",
        ),
        (layouts.write_roboflow, "train/labels/2.txt", "2 0.5 0.5 0.1 0.1", ":3: "),
        (layouts.write_roboflow, "train/labels/2.txt", "1 50 50 10 10", ":3: expected fractions"),
        (layouts.write_roboflow, "train/labels/2.txt", "1 0,5 0,5 0,1 0,1", ":3: '0,5' is not"),
        (layouts.write_roboflow, "train/labels/2.txt", "1 0 0 1 1 0 1 1", ":3: expected a class"),
    ],
)
def test_malformed_row_error_has_file_and_line(write, file, row, message, root):
    path = write(root) / file
    path.write_text(f"{path.read_text()}\n{row}\n")
    assert_refused(root, f"{path}{message}")


@pytest.mark.parametrize(
    "write",
    [
        layouts.write_kitti_object,
        layouts.write_roboflow,
        layouts.write_sim10k,
        layouts.write_vkitti2,
        layouts.write_mot,
    ],
)
def test_files_in_unsupported_formats_are_counted(root, write):
    write_lines(root / f"{read_unlabelled(write(root)).files[0]}.heic")
    for read in read_labelled, read_unlabelled:
        [problem] = [problem for problem in read(root).problems if ".heic" in problem]
        assert re.fullmatch(r"skipped 1 files .*\.heic", problem)


@pytest.mark.parametrize("read", [read_labelled, read_unlabelled])
def test_unreadable_image_is_reported_and_keeps_its_frame_number(root, read):
    write_lines(layouts.write_roboflow(root) / "train/images/0.jpg")
    dataset = read(root)
    assert dataset.get_frame_numbers() == [2, 3] and "skipped 1 unreadable" in dataset.problems[0]
    assert [file[-5:] for file in dataset.list_frame_files()] == ["0.jpg", "1.jpg", "2.jpg"]
    for frame in 1, 2:
        write_lines(root / f"train/images/{frame}.jpg")
    with pytest.raises(UserError, match=r"has no readable image.*0\.jpg"):
        read(root)


def test_unread_pages_of_a_multipage_image_are_reported(tmp_path):
    page = Image.new("L", (8, 8))
    page.save(tmp_path / "0.tif", save_all=True, append_images=[page, page])
    [problem] = read_unlabelled(tmp_path).problems
    assert "left out 2 later pages" in problem


def test_locate_dataset_resolves_against_the_data_root(toy_data, monkeypatch):
    monkeypatch.setenv("VDA_DATASETS", str(toy_data))
    assert len(read_unlabelled(locate_dataset("fog"))) == 24
    with pytest.raises(UserError, match=r"mist: no such dataset\. Set VDA_DATASETS"):
        locate_dataset("mist")
    with pytest.raises(UserError, match="found no labels"):
        read_labelled(locate_dataset("fog/val/images"))


@pytest.mark.parametrize("write", [layouts.write_cityscapes, layouts.write_ultralytics])
def test_default_splits_separate_training_and_test_images(write, root):
    write(write(root, "train"), "val")
    for splits in TRAINING_SPLITS, TEST_SPLITS:
        for read in read_labelled, read_unlabelled:
            assert [f"/{splits[0]}/" in file for file in read(root, splits).files] == [True] * 3
    assert len(read_labelled(root)) == 6
    assert "/val/" in read_labelled(f"{root}?split=valid", TRAINING_SPLITS).files[0]


def encode_png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0), b"IDAT"
    header = b"\x89PNG\r\n\x1a\n"
    for chunk in chunks:  # length without the 4-byte type, then type and data, then CRC
        header += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return header


def test_oversized_and_self_expanding_files_are_rejected(root):
    mask = layouts.write_synthia(root / "masks") / "GT/LABELS/0000001.png"
    mask.write_bytes(encode_png_header(5000, 5000))
    assert_refused(root / "masks", "over the limit of 20,000,000 pixels")
    mask.write_bytes(encode_png_header(60000, 60000))
    assert_refused(mask, "over the limit of 100,000,000 pixels", read_image)

    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    xml = layouts.write_sim10k(root / "voc") / "VOC2012/Annotations/3384641.xml"
    write_lines(xml, f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e9;</annotation>')
    assert_refused(root / "voc", "3384641.xml: cannot read as XML: it has a DOCTYPE")
    os.truncate(xml, 20_000_001)
    assert_refused(root / "voc", "over the limit of 20,000,000 bytes")

    merges = [f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}" for n in range(12)]
    yaml = write_lines(root / "data.yaml", "a0: &a0 {x: 1}", *merges, "names: *a12")
    assert_refused(yaml, "past the limit of 100,000 values")
    os.truncate(yaml, 250_001)
    assert_refused(yaml, "over the limit of 250,000 bytes")


def test_real_coco_and_voc_samples_are_read(shared_data):
    carla = rename_classes(read_labelled(shared_data / "carla"), {"VEHICLE": "car", "bike": "Car"})
    assert len(carla) == 1028
    assert select_classes(carla, ["car"]).count_boxes_by_class() == {"car": 1375 + 181}
    kitti = read_labelled(shared_data / "kitti/val.json")
    assert len(kitti) == 317 and kitti.count_boxes_by_class()["Car"] == 1267
    person = read_labelled(shared_data / "formats/voc/voc2012_style")
    assert person.boxes.tolist() == [[173, 100, 349, 351]]  # without its head, hand and feet
    for dataset in carla, kitti, person, read_labelled(shared_data / "formats/voc/labelimg"):
        check_images(dataset)
    for file in (shared_data / "formats/coco").rglob("*.json"):
        assert len(read_labelled(file).boxes) == len(json.loads(file.read_text())["annotations"])


@pytest.mark.parametrize(
    ("name", "image_count", "pattern", "expected_box"),
    [
        ("kitti_object", 20, "*/label_2/*", ("Pedestrian", 712.4, 143, 810.73, 307.92, False)),
        ("kitti_tracking", 787, "*/label_02/*", (None, 356.4, 195.81, 374.1, 216.65, True)),
        ("mot/MOT15", 795, "*/*/gt/*", ("pedestrian", 498, 157, 529.03, 232.17, False)),
        ("mot/MOT16", 525, "*/*/gt/*", ("pedestrian", 259, 449, 361, 711, False)),
        ("vkitti1", 426, "*/*.txt", ("Car", 722, 186, 866, 281, True)),
        ("vkitti2", 5, "*/*/bbox.txt", ("Car", 722, 186, 866, 281, True)),
        (
            "yolo/roboflow",
            12,
            "*/labels/*",
            ("traffic_light_green", 293, 150.25, 306, 190.75, False),
        ),
    ],
)
def test_real_text_labels_give_one_box_per_row(
    shared_data, name, image_count, pattern, expected_box
):
    directory = shared_data / "formats" / name
    lines = [line for file in directory.glob(pattern) for line in file.read_text().splitlines()]
    dataset = read_labelled(directory)
    assert len(dataset) == image_count and expected_box in get_box_set(dataset, 0)
    assert len(dataset.boxes) == sum(not line.startswith("frame") for line in lines)
    assert "Person" not in dataset.classes  # KITTI tracking's name for Person_sitting


def test_real_bdd100k_releases_and_yolo_dialects_are_read(shared_data):
    bdd, yolo = shared_data / "formats/bdd100k", shared_data / "formats/yolo"
    early_release = read_labelled(next(bdd.glob("excerpts/track_early*")))
    assert (
        get_box_set(early_release) == get_box_set(read_labelled(bdd))
        and early_release.ignored.sum() == 132
    )
    assert len(read_labelled(f"{bdd}/excerpts/unitest_val_bdd.json?timeofday=daytime").boxes) == 34
    assert read_labelled(yolo / "darknet").count_boxes_by_class()["person"] == 1
    assert read_labelled(yolo / "ultralytics_polygons").count_boxes_by_class()["sports ball"] == 1

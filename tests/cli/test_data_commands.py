"""Inspecting, converting and training on the formats, and on detectron2's catalog."""

import os
import re
import sys

import pytest

from tests.helpers import layouts
from tests.helpers.layouts import format_kitti_row, write_lines
from tests.helpers.mask_datasets import write_shapes
from tests.helpers.support import toy_config, vda
from vda.data.convert import convert
from vda.data.formats import locate_dataset, read_dataset, read_labelled
from vda.data.images import check_images, read_image
from vda.detection.train import train
from vda.detection.training.datasets import open_sources
from vda.errors import UserError
from vda.evaluation.inspection import inspect


def test_inspect_reports_counts_and_problems_without_importing_torch(tmp_path):
    root = layouts.write_kitti_object(tmp_path / "kitti")
    rows = [
        format_kitti_row((8, 8, 40, 40), "DontCare"),
        *[format_kitti_row((50, 8, 90, 60), "Van")] * 2,
    ]
    write_lines(root / "training/label_2/000003.txt", *rows)
    image = root / "training/image_2/000002.png"
    image.write_bytes(image.read_bytes()[:80])
    profiling_environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = vda("data", "inspect", "kitti", cwd=tmp_path, env=profiling_environment)
    for line in (
        "KITTI object",
        "4 images .* 1 without objects",
        "Car +3 +0 +48",
        r"\(all classes\) +0 +1",
        "1 images are missing, such as .*000003.png",
        "1 images are unusable, such as .*000002.png",
        "1 boxes repeat another",
    ):
        assert re.search(line, result.stdout), result.stdout
    sheet = read_image(tmp_path / "output/inspect/kitti.png")
    assert sheet[160, 40].tolist() == [255, 196, 0]  # the first car's left edge, four times larger
    converted = vda(
        "data",
        "convert",
        root,
        "--to",
        "coco",
        "--output",
        root / "a.json",
        env=profiling_environment,
    )
    assert converted.returncode == 0
    assert not re.search(r"\| +torch", result.stderr + converted.stderr)


def test_inspect_accepts_unlabelled_images_and_refuses_existing_outputs(toy_data, tmp_path):
    sheet = tmp_path / "sheet.png"
    result = inspect(toy_data / "fog/val/images", sheet)
    assert result.images == 12 and "found no labels" in result.summary() and sheet.exists()
    labels = convert(layouts.write_roboflow(tmp_path / "set"), tmp_path / "set/labels.json")
    for action, message in (
        (lambda: inspect(labels, sheet), "already exists"),
        (lambda: convert(tmp_path / "set", labels), "already exists"),
        (lambda: convert(labels, labels, overwrite=True), "would replace the labels"),
    ):
        with pytest.raises(UserError, match=message):
            action()
    check_images(read_labelled((tmp_path / "set").rename(tmp_path / "moved") / "labels.json"))


def test_train_accepts_selections_and_reports_requested_metrics(toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("VDA_DATASETS", str(tmp_path))
    layouts.write_vkitti2(tmp_path / "vkitti2")
    layouts.write_kitti_tracking(layouts.write_kitti_tracking(tmp_path / "kitti"), "0001")
    settings = {
        "DATASETS.TRAIN": "vkitti2?scene=1&variant=clone",
        "DATASETS.UNLABELED": "kitti?sequence!=1",
        "DATASETS.TEST": "kitti?sequence=1",
        "DATASETS.TEST_METRICS": "[voc, KITTI]",
        "ADAPT.DA_FASTER": "{}",
        "SOLVER.MAX_ITER": 2,
    }
    scores = train(toy_config(toy_data, tmp_path / "run", settings))["test"]["kitti?sequence=1"]
    assert scores["images"] == 3 and "AP50" not in scores
    report = (tmp_path / "run/report.html").read_text()
    assert all(key in scores and f"<th>{key}" in report for key in ("VOC_AP50", "KITTI_AP40_hard"))
    with pytest.raises(UserError, match=r"TEST_METRICS: expected some of coco, voc"):
        toy_config(toy_data, tmp_path, {"DATASETS.TEST_METRICS": "ap"})
    for image in (tmp_path / "vkitti2").rglob("rgb_0000[12].jpg"):
        image.unlink()
    with pytest.raises(UserError, match=r"2 of 3 images are unreadable.*rgb_00001.jpg"):
        open_sources(toy_config(toy_data, tmp_path, settings).datasets)


def test_catalog_name_without_detectron2_raises_explanatory_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "detectron2", None)
    with pytest.raises(UserError, match=r"no such dataset.*detectron2, which is not installed"):
        locate_dataset("coco_2017_val")


def test_reads_datasets_from_detectron2_catalog(toy_data, tmp_path, monkeypatch):
    data = pytest.importorskip("detectron2.data")
    labels = toy_data / "clear/val/labels.json"
    script = write_lines(
        tmp_path / "register.py",
        "from detectron2.data.datasets import register_coco_instances",
        f"register_coco_instances('toy_val', {{}}, {str(labels)!r}, {str(labels.parent)!r})",
    )
    with pytest.raises(UserError, match="set VDA_REGISTER"):
        locate_dataset("toy_val")
    monkeypatch.setenv("VDA_REGISTER", str(script))
    registered, direct = read_labelled("toy_val"), read_labelled(labels)
    assert registered.classes == direct.classes
    for column in "files", "sizes", "boxes", "labels", "ignored":
        assert getattr(registered, column).tolist() == getattr(direct, column).tolist()

    file = str(direct.files[0])
    data.DatasetCatalog.register("toy_bare", lambda: [{"file_name": file}])
    unlabelled = read_dataset("toy_bare")
    assert unlabelled.files.tolist() == [file] and not unlabelled.classes
    row = {"bbox": [1, 2, 30, 40], "bbox_mode": 0, "category_id": 0}
    data.DatasetCatalog.register("toy_own", lambda: [{"file_name": file, "annotations": [row]}])
    data.MetadataCatalog.get("toy_own").thing_classes = ["car"]
    assert read_labelled("toy_own").boxes.tolist() == [[1, 2, 30, 40]]
    with pytest.raises(UserError, match=r"coco_2017_val: its detectron2 loader failed.*val2017"):
        read_labelled("coco_2017_val")
    with pytest.raises(UserError, match="did you mean coco_2017_val,"):
        locate_dataset("coco_2017_vall")


def test_inspect_counts_the_pixels_of_masks(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root, sheet = write_shapes(tmp_path / "shapes"), tmp_path / "sheet.png"
    (root / "masks/3.png").write_bytes(b"corrupt")
    code, output = run_cli("data", "inspect", root, "--output", sheet)
    car_percent = 100 * 20 * 24 / (56 * 70)
    assert code == 0 and sheet.exists()
    assert ["car", "3", f"{car_percent:.2f}"] in map(str.split, output.splitlines())
    assert "skipped 1 of 4 images" in output
    code, _ = run_cli("data", "inspect", root, "--output", root / "masks/0.png", "--overwrite")
    assert "0.png" in code


def test_inspect_masks_option_ignores_boxes(run_cli, toy_data, tmp_path):
    arguments = toy_data / "clear/train", "--masks", "--output", tmp_path / "sheet.png"
    assert "found no masks" in run_cli("data", "inspect", *arguments)[0]

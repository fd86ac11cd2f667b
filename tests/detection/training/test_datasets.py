"""How a training run validates its datasets and reports their problems."""

import logging
import re
import shutil

import numpy as np
import pytest

from tests.helpers.support import edited_labels, toy_config, weights_after
from vda.detection.train import train
from vda.errors import UserError


def test_degenerate_boxes_are_repaired_and_reported_once(toy_data, tmp_path, caplog):
    def insert_degenerate_boxes(content):
        boxes = [
            [9, 9, 0, 20],
            [50, 50, -20, -20],
            [900, 9, 20, 20],
            [9, 9, np.nan, 9],
            [-9, 9, 40, 900],
        ]
        for annotation, box in zip(content["annotations"], boxes, strict=False):
            annotation["bbox"] = box

    labels_file = edited_labels(
        toy_data / "clear/train/labels.json", tmp_path / "bad.json", insert_degenerate_boxes
    )
    weights = weights_after(toy_data, tmp_path / "run", {"DATASETS.TRAIN": labels_file})
    assert all(tensor.isfinite().all() for tensor in weights.values())
    [message] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "bad.json: clipped 1 boxes" in message
    assert "dropped 4" in message


def test_class_mismatch_fails_before_training_unless_mapped(toy_data, tmp_path):
    def rename_categories(content):
        content["categories"] = [{"id": 1, "name": "vehicle"}, {"id": 2, "name": "walker"}]

    run_directory, test_file = tmp_path / "run", tmp_path / "other.json"
    edited_labels(toy_data / "clear/val/labels.json", test_file, rename_categories)
    with pytest.raises(UserError, match=r"labels.json: no boxes of 'bus'. Found 'car', 'person'"):
        train(toy_config(toy_data, run_directory, {"DATASETS.CLASSES": "[car, bus]"}))
    message = r"other.json has no boxes of 'car', 'person'. It has 'vehicle'"
    with pytest.raises(UserError, match=message):
        train(toy_config(toy_data, run_directory, {"DATASETS.TEST": test_file}))
    assert not run_directory.exists()

    settings = {"DATASETS.TEST": test_file, "DATASETS.CLASS_MAP": "{Vehicle: car}"}
    metrics = train(toy_config(toy_data, run_directory, settings))
    assert list(metrics["test"][str(test_file)]["classes"]) == ["car"]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_missing_and_corrupt_images_are_skipped_and_counted(toy_data, tmp_path, worker_count):
    data_directory = shutil.copytree(toy_data / "clear/train", tmp_path / "data")
    settings = {
        "DATASETS.TRAIN": data_directory / "labels.json",
        "DATALOADER.NUM_WORKERS": worker_count,
    }
    truncated_file = data_directory / "images/000007.jpg"
    truncated_file.write_bytes(truncated_file.read_bytes()[:2000])
    (data_directory / "images/000009.jpg").unlink()
    [problem] = train(toy_config(toy_data, tmp_path / "run", settings))["data_problems"]
    assert re.search(r"skipped 2 of 12 images .*000007.jpg: .* corrupt or cut short", problem)
    assert "skipped 2 of 12 images" in (tmp_path / "run/report.html").read_text()

    shutil.rmtree(data_directory / "images")
    with pytest.raises(UserError, match=r"12 of 12 images are unreadable.*No such file"):
        train(toy_config(toy_data, tmp_path / "other", settings))


def test_video_as_test_set_error_suggests_detect_command(toy_data, tmp_path):
    (tmp_path / "a.mp4").touch()
    with pytest.raises(UserError, match=r"a\.mp4: DATASETS.TEST takes images.*vda detect"):
        train(toy_config(toy_data, tmp_path / "run", {"DATASETS.TEST": tmp_path / "a.mp4"}))

"""Reading detections files, and matching their images and classes to the labels."""

import json

import pytest

from tests.helpers import layouts
from tests.helpers.layouts import write_lines
from tests.helpers.support import edited_labels
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate


def add_scores(document):
    """Turn the labels in the COCO `document` into perfect detections, in place."""
    for annotation in document["annotations"]:
        annotation.update(score=0.9, iscrowd=0)


def test_classes_and_images_are_matched_by_name_not_id(toy_data, tmp_path):
    def renumber_ids(document):
        add_scores(document)
        document["categories"] = [{"id": 2, "name": "vehicle"}, {"id": 1, "name": "PERSON"}]
        for row in document["annotations"]:
            row.update(category_id=3 - row["category_id"], image_id=100 - row["image_id"])
        for image in document["images"]:
            image.update(file_name=f"/elsewhere/{image['id']:06}.png", id=100 - image["id"])

    labels = toy_data / "clear/val/labels.json"
    detections = edited_labels(labels, tmp_path / "detections.json", renumber_ids)
    metrics = evaluate(labels, detections, {"vehicle": "car"})
    assert metrics["AP"] == 100 and list(metrics["classes"]) == ["car", "PERSON"]


def test_images_absent_from_detections_count_as_missed(toy_data, tmp_path, caplog):
    def keep_first_half(document):
        add_scores(document)
        document["images"] = document["images"][:6]
        document["annotations"] = [row for row in document["annotations"] if row["image_id"] <= 6]

    labels, path = toy_data / "clear/val/labels.json", tmp_path / "detections.json"
    detections = edited_labels(labels, path, keep_first_half)
    assert 30 < evaluate(labels, detections)["AP50"] < 70
    assert "lacks 6 of the labelled images" in caplog.text
    detections = edited_labels(labels, path, lambda document: document.update(annotations=[]))
    assert evaluate(labels, detections)["AP50"] == 0


def test_swapped_or_unrelated_files_are_rejected(toy_data, tmp_path):
    def rename_images(document):
        add_scores(document)
        for image in document["images"]:
            image["file_name"] = f"other{image['id']}.jpg"

    labels = toy_data / "clear/val/labels.json"
    detections = edited_labels(labels, tmp_path / "detections.json", rename_images)
    with pytest.raises(UserError, match="Give the labels first"):
        evaluate(detections, labels)
    with pytest.raises(UserError, match="no image in common"):
        evaluate(labels, detections)


def test_mot_rows_match_unpadded_image_names_in_natural_order(tmp_path):
    numbers = range(1, 13)
    document = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 400, "height": 50} for n in numbers],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [30 * n, 0, 20, 20]} for n in numbers
        ],
        "categories": [{"id": 1, "name": "car"}],
    }
    labels = write_lines(tmp_path / "labels.json", json.dumps(document))
    for frames in numbers, range(2, 6):
        rows = (f"{n},-1,{30 * n + 1},1,20,20,0.9,1,-1,-1" for n in frames)
        assert (
            evaluate(labels, write_lines(tmp_path / "rows.txt", *rows), frames=frames)["AP"] == 100
        )


def test_mot_rows_are_matched_by_frame_number_and_class_id(tmp_path, caplog):
    labels = layouts.write_mot(tmp_path / "mot")
    rows = "1,-1,11,21,60,44,0.9,2,-1,-1", "1,-1,91,51,60,60,0.8,2,-1,-1", "1,-1,1,1,9,9,1,1,-1,-1"
    detections = write_lines(tmp_path / "detections.txt", *rows)
    classes = ["bus", "car"]
    assert evaluate(labels, detections, classes=classes, frames=range(1, 2))["AP"] == 100
    assert "pass the same --frames" not in caplog.text
    assert evaluate(labels, detections, classes=classes, metrics=["voc"])["VOC_AP50"] == 66.67
    assert "only 1 of 3 frames" in caplog.text and "pass the same --frames" in caplog.text
    with pytest.raises(UserError, match="Name them in order with --classes"):
        evaluate(labels, detections)
    with pytest.raises(UserError, match=r"detections.txt:1: --classes names only"):
        evaluate(labels, detections, classes=["car"])
    with pytest.raises(UserError, match="Give the labels first"):
        evaluate(labels, labels / "train/MOT17-02-FRCNN/gt/gt.txt")
    with pytest.raises(UserError, match="has several"):
        evaluate(layouts.write_mot(labels, "MOT17-04-FRCNN"), detections, classes=classes)


def test_sequence_without_first_image_keeps_frame_numbers(tmp_path):
    sequence_directory = layouts.write_mot(tmp_path) / "train/MOT17-02-FRCNN"
    (sequence_directory / "img1/000001.jpg").unlink()
    write_lines(sequence_directory / "gt/gt.txt", "2,1,11,21,60,44,1,1,1")
    detections = write_lines(tmp_path / "det.txt", "2,-1,11,21,60,44,0.9,-1,-1,-1")
    assert evaluate(sequence_directory, detections)["AP"] == 100

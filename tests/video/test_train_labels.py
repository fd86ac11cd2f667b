"""`--train-labels`: reading a few labelled frames, and training on them."""

import json

import numpy as np
import pytest

from tests.helpers.cameras import (
    TEST_FRAMES,
    render_dark_box,
    save_dark_box_labels,
    save_dark_box_video,
)
from tests.helpers.support import edited_labels
from vda.data.frames import ALL_FRAMES, open_source
from vda.detection.detect import detect
from vda.detection.detectors import load_detector
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate
from vda.video.adapt import adapt
from vda.video.recipe import Recipe
from vda.video.stream import stream
from vda.video.train_labels import TrainLabels


@pytest.fixture
def video_source(tmp_path):
    return open_source(save_dark_box_video(tmp_path / "video.mp4"))


def test_labels_without_images_take_the_selected_frames_of_the_video(video_source, tmp_path):
    path = save_dark_box_labels(tmp_path, [3, 7, 11])
    labels = TrainLabels.read(str(path), video_source, range(1, 10), ["car"])
    assert labels.classes == ("car",) and [frame.number for frame in labels.frames] == [3, 7]
    for frame in labels.frames:
        assert np.abs(frame.image - render_dark_box(frame.number).astype(int)).mean() < 3
        assert frame.boxes.tolist() == [[2 * frame.number, 10, 2 * frame.number + 8, 30]]


def test_mot_frames_without_rows_are_not_taken_to_be_empty(video_source, tmp_path):
    (tmp_path / "gt.txt").write_text("2,1,5,11,8,20,1,1,1\n9,1,19,11,8,20,1,1,1\n")
    labels = TrainLabels.read(str(tmp_path / "gt.txt"), video_source, ALL_FRAMES, ["car"])
    assert [frame.number for frame in labels.frames] == [2, 9]


def test_unusable_labels_are_refused_before_any_write(stub_model, video_source, tmp_path):
    path, output = save_dark_box_labels(tmp_path, [3, 7]), tmp_path / "out"
    arguments = stub_model, video_source.name, output
    with pytest.raises(UserError, match="is for vda adapt"):
        stream(*arguments, train_labels=path)
    with pytest.raises(UserError, match="selects none of the labelled frames"):
        adapt(*arguments, frames=range(8, 13), train_labels=path)
    with pytest.raises(UserError, match="at least two images"):
        adapt(*arguments, train_labels=save_dark_box_labels(tmp_path, [3]))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"annotations": []}))
    with pytest.raises(UserError, match="has no boxes to train on"):
        adapt(*arguments, train_labels=path)
    assert not output.exists()


def test_few_labels_add_a_class_and_keep_the_others(
    trained_run, clear_video, video_labels, tmp_path
):
    def keep_few_people_as_walkers(content):
        content["images"] = content["images"][:128:9]
        image_ids = {image["id"] for image in content["images"]}
        [category] = [row for row in content["categories"] if row["name"] == "person"]
        content["categories"] = [category | {"name": "walker"}]
        content["annotations"] = [
            row
            for row in content["annotations"]
            if row["image_id"] in image_ids and row["category_id"] == category["id"]
        ]

    def compute_ap50(model, name, labelled_name):
        rows = detect(model, clear_video, tmp_path / "rows", [name], TEST_FRAMES, overwrite=True)
        return evaluate(video_labels, rows, classes=[labelled_name], frames=TEST_FRAMES)["AP50"]

    original = load_detector(trained_run)
    original.set_classes(["car"])
    original.save(tmp_path / "original")
    labels = edited_labels(video_labels, tmp_path / "few.json", keep_few_people_as_walkers)
    output, options = tmp_path / "out", {"train_labels": labels, "recipe": Recipe(effort=0.06)}
    metrics = adapt(tmp_path / "original", clear_video, output, frames=range(1, 129), **options)
    assert metrics["adapted"] and metrics["validated_on"] == "labels"
    assert load_detector(output).classes == ("car", "walker")
    assert compute_ap50(output, "walker", "person") > 40
    assert (
        compute_ap50(output, "car", "car") > compute_ap50(tmp_path / "original", "car", "car") - 2
    )
    assert not (output / "teacher").exists()

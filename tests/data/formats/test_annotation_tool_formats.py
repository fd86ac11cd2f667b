"""Behaviour that the exports of all annotation tools share."""

import numpy as np
import pytest

from tests.data.formats.utilities import assert_matches_scene
from tests.data.test_fuzz import ROUNDS, fuzz_file
from tests.helpers import layouts
from tests.helpers.annotation_tool_layouts import (
    WRITERS,
    write_cvat_images,
    write_cvat_video,
    write_label_studio,
    write_labelme,
    write_labelme_json,
    write_visdrone_video,
)
from tests.helpers.layouts import ROWS, write_image, write_lines
from vda.data.convert import convert
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS, read_labelled, read_unlabelled
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate

parametrize_writers = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)


def list_label_files(root):
    return sorted(file for file in root.rglob("*.*") if file.suffix in (".xml", ".json", ".txt"))


@parametrize_writers
def test_the_directory_and_the_labels_give_the_same_scene(write, tmp_path):
    root = tmp_path / "données [1]"
    for path in root, write(root):
        dataset = read_labelled(path)
        assert (dataset.format, dataset.problems) == (WRITERS[write], ())
        assert_matches_scene(dataset)
        assert read_unlabelled(path).files.tolist() == dataset.files.tolist()
    assert_matches_scene(read_labelled(convert(root, tmp_path / "converted/labels.json")))


@parametrize_writers
def test_files_saved_on_windows_give_the_same_scene(write, tmp_path):
    write(tmp_path)
    for file in list_label_files(tmp_path):
        content = file.read_text()
        file.unlink()
        file.with_suffix(file.suffix.upper()).write_text(content, "utf-8-sig", newline="\r\n")
    assert_matches_scene(read_labelled(tmp_path))


@parametrize_writers
def test_subdirectories_are_splits(write, tmp_path):
    for split in "train", "val", "test":
        write(tmp_path / split)
    for read in read_labelled, read_unlabelled:
        for splits in TRAINING_SPLITS, TEST_SPLITS:
            expected = read_labelled(tmp_path / splits[0]).files.tolist()
            assert read(tmp_path, splits).files.tolist() == expected
        assert len(read(tmp_path)) == 9


@pytest.mark.parametrize("write", [write_cvat_images, write_label_studio, write_labelme_json])
def test_an_image_without_labels_is_counted_and_remains_available_unlabelled(write, tmp_path):
    write(tmp_path)
    write_image(tmp_path / "images/extra.jpg")
    dataset = read_labelled(tmp_path)
    assert len(dataset) == 3 and len(read_unlabelled(tmp_path)) == 4
    assert dataset.problems[0].startswith("left out 1 images")
    assert dataset.problems[0].endswith("extra.jpg")


@pytest.mark.parametrize("write", [write_cvat_images, write_label_studio])
def test_two_exports_of_the_same_images_are_refused_until_one_is_selected(write, tmp_path):
    file = write(tmp_path)
    file.with_stem("older").write_bytes(file.read_bytes())
    with pytest.raises(UserError, match="also labelled by another export"):
        read_labelled(tmp_path)
    assert_matches_scene(read_labelled(f"{tmp_path}?export=older"))


@pytest.mark.parametrize(
    "write",
    [
        layouts.write_sim10k,
        layouts.write_bdd100k,
        layouts.write_mot,
        layouts.write_roboflow,
        layouts.write_darknet,
    ],
)
def test_an_export_inside_another_format_does_not_replace_it(write, tmp_path):
    expected = read_labelled(write(tmp_path)).format
    write_cvat_images(tmp_path / "source")
    write_labelme(tmp_path / "source/0.json")
    assert read_labelled(tmp_path).format == expected


@pytest.mark.parametrize("write", [write_cvat_video, write_visdrone_video])
def test_video_labels_match_the_frames_of_detections(write, tmp_path):
    rows = (
        f"{frame + 1},-1,{x1 + 1},{y1 + 1},{x2 - x1},{y2 - y1},0.9,1,-1,-1"
        for frame, _, x1, y1, x2, y2 in ROWS
    )
    detections = write_lines(tmp_path / "run/detections.txt", *rows)
    metrics = evaluate(write(tmp_path / "set"), detections, classes=["car"])
    assert metrics["AP"] == pytest.approx(100)


@parametrize_writers
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_damaged_file_gives_valid_boxes_or_a_user_error(write, tmp_path):
    write(tmp_path)

    def read_boxes():
        boxes = read_labelled(tmp_path, quiet=True).boxes
        assert np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all()

    fuzz_file(list_label_files(tmp_path)[0], read_boxes, 2 * ROUNDS)

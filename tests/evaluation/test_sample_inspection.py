"""`vda data inspect` on the datasets of classifiers and pose regressors."""

import numpy as np
import pytest

from tests.helpers.layouts import write_image, write_kitti_object, write_lines
from vda.data.images import read_image
from vda.data.toy_actions import ACTION_PATHS, generate_actions
from vda.errors import UserError
from vda.evaluation.inspection import inspect


@pytest.fixture
def class_tree(tmp_path):
    for name, value in ("cat/a.png", 40), ("cat/b.png", 40), ("dog/a.png", 200), ("stray.png", 0):
        write_image(tmp_path / "pets" / name, np.full((20, 30, 3), value, np.uint8))
    return tmp_path / "pets"


def test_class_directories_are_counted_and_drawn(run_cli, class_tree, tmp_path):
    (class_tree / "dog/broken.png").write_bytes(b"corrupt")
    arguments = "data", "inspect", class_tree, "--output", tmp_path / "sheet.png", "--overwrite"
    assert "pass --samples" in run_cli(*arguments)[1]
    code, output = run_cli(*arguments, "--samples")
    assert code == 0 and "4 images (4 of 30x20), 1 without a label" in output
    assert {("cat", "2"), ("dog", "1")} <= {tuple(line.split()) for line in output.splitlines()}
    assert "broken.png" in output
    assert read_image(tmp_path / "sheet.png")[80, [80, 726, 1372], 0].tolist() == [0, 40, 200]


def test_sheet_does_not_replace_a_sample(class_tree):
    image = class_tree / "cat/a.png"
    content = image.read_bytes()
    with pytest.raises(UserError, match=r"a\.png"):
        inspect(class_tree, image, overwrite=True, samples=True)
    assert image.read_bytes() == content


def test_clips_of_the_training_split_are_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    generate_actions(tmp_path / "toy", {"train": 2, "test": 1})
    directory = min((tmp_path / "toy/actions").iterdir())
    with pytest.raises(UserError, match="pass --samples"):
        inspect(directory, tmp_path / "sheet.png")
    result = inspect(directory, tmp_path / "sheet.png", samples=True)
    assert result.classes == {name: {"samples": 2} for name in ACTION_PATHS}
    assert f"{2 * len(ACTION_PATHS)} clips" in result.summary() and result.sheet


def test_pose_ranges_exclude_images_without_a_pose(class_tree, tmp_path):
    write_lines(class_tree / "poses.csv", "file,x,angle", "cat/a.png,0.5,-10", "dog/a.png,1.5,30")
    result = inspect(class_tree, tmp_path / "sheet.png")
    assert result.classes == {
        "x": {"min": 0.5, "mean": 1, "max": 1.5},
        "angle": {"min": -10, "mean": 10, "max": 30},
    }
    assert "2 without a pose" in result.summary()


def test_boxes_take_precedence_over_poses(tmp_path):
    root = write_kitti_object(tmp_path / "kitti")
    write_lines(root / "poses.csv", "file,x", "a.png,1")
    assert inspect(root, tmp_path / "sheet.png").format == "KITTI object"


def test_feature_table_has_counts_and_no_sheet(tmp_path):
    np.savez(tmp_path / "features.npz", X=np.eye(3), y=[1, 2, 2])
    result = inspect(tmp_path / "features.npz", tmp_path / "sheet.png")
    assert result.classes == {"1": {"samples": 1}, "2": {"samples": 2}}
    assert "3 rows, 0 without a label" in result.summary() and result.sheet is None

"""The commands as users run them."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from pycocotools.mask import iou as box_iou

from tests.helpers.support import ROOT, SHARED, same_weights, vda
from vda.data.images import read_image
from vda.demo import TRAIN_EXAMPLE, run_demo
from vda.detection.config import TrainConfig
from vda.detection.detect import detect
from vda.detection.train import build_trainer
from vda.detection.training.datasets import open_sources, open_targets
from vda.errors import UserError


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("train --help", "numpy torch"),
        ("evaluate {val}/labels.json {run}/detections.json", "torch sklearn matplotlib"),
        ("data inspect {val}/labels.json", "torch sklearn scipy matplotlib"),
        ("data convert {val}/gt.txt --output labels.json", "torch sklearn scipy matplotlib"),
        ("track {val}/gt.txt --output .", "torch sklearn matplotlib"),
        ("classify --source rows.csv --target rows.csv --method coral --output out", "torch"),
        ("detect {run} {val}/video.mp4 --frames 1:1 --output .", "transformers sklearn matplotlib"),
    ],
    ids=lambda value: value.split()[0],
)
def test_command_imports_only_required_frameworks(
    line, unused, trained_run, large_toy_data, tmp_path
):
    (tmp_path / "rows.csv").write_text("a,b,label\n0,1,x\n1,0,y\n0,2,x\n2,1,y\n")
    arguments = [
        word.format(val=large_toy_data / "clear/val", run=trained_run) for word in line.split()
    ]
    result = vda(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert result.returncode == 0 and "typer" in imported
    assert not imported & set(unused.split())


def test_detect_then_evaluate_reproduces_training_score(
    run_cli, trained_run, large_toy_data, tmp_path
):
    val = large_toy_data / "clear/val"
    arguments = (
        "detect",
        trained_run / "model",
        val / "images",
        "--output",
        tmp_path,
        "--classes",
        "Person",
    )
    assert run_cli(*arguments, "--device", "cpu")[0] == 0
    _, printed = run_cli("evaluate", val / "labels.json", tmp_path / "detections.json", "--json")
    [scores] = json.loads((trained_run / "metrics.json").read_text())["test"].values()
    assert json.loads(printed)["classes"] == {"person": scores["classes"]["person"]}
    assert "AP50" in run_cli("evaluate", val / "labels.json", tmp_path / "detections.json")[1]
    assert "already exists" in run_cli(*arguments)[0]


def test_detect_on_video_writes_mot_rows_that_match_ground_truth(trained_run, toy_data, tmp_path):
    val = toy_data / "clear/val"
    path = detect(trained_run, val / "video.mp4", tmp_path, classes=["car"], frames=range(3, 99, 4))
    rows, ground_truth = np.loadtxt(path, delimiter=","), np.loadtxt(val / "gt.txt", delimiter=",")
    assert set(rows[:, 0]) == {3, 7, 11} and rows.shape[1] == 10
    best = rows[rows[:, 6].argmax()]
    cars = ground_truth[(ground_truth[:, 0] == best[0]) & (ground_truth[:, 7] == 3)]
    assert box_iou([best[2:6]], cars[:, 2:6], [False] * len(cars)).max() > 0.7


@pytest.mark.parametrize("input_name", ["video.mp4", "images"])
def test_detect_with_tracking_preserves_identities(
    run_cli, trained_run, toy_data, tmp_path, input_name
):
    val = toy_data / "clear/val"
    arguments = (
        "detect",
        trained_run,
        val / input_name,
        "--output",
        tmp_path,
        "--classes",
        "car",
        "--track",
    )
    assert run_cli(*arguments)[0] == 0
    tracks, detections = (
        np.loadtxt(tmp_path / f"{n}.txt", delimiter=",") for n in ("tracks", "detections")
    )
    assert {*map(tuple, np.delete(tracks, 1, 1))} < {*map(tuple, np.delete(detections, 1, 1))}
    _, output = run_cli("evaluate", val / "gt.txt", tmp_path, "--classes", "car", "--json")
    assert json.loads(output)["IDF1"] > 60
    (tmp_path / "detections.txt").unlink()
    assert "tracks.txt already exists" in run_cli(*arguments)[0]


def test_detect_reports_bad_input_and_preserves_existing_output(
    run_cli, trained_run, toy_data, tmp_path
):
    (tmp_path / "detections.txt").write_text("earlier")
    (tmp_path / "broken.mp4").write_text("not a video")
    video = toy_data / "clear/val/video.mp4"
    for arguments, message in [
        ([tmp_path / "gone"], "gone: no such file"),
        ([tmp_path / "broken.mp4"], "broken.mp4: cannot read the video"),
        ([video, "--classes", "bus"], "has no class 'bus'. It has 'car', 'person'"),
        ([video, "--frames", "0:5"], "counting from 1"),
        ([video, "--frames", "50:60"], "selects none of its frames"),
    ]:
        assert (
            message
            in run_cli("detect", trained_run, *arguments, "--output", tmp_path, "--overwrite")[0]
        )
    assert (tmp_path / "detections.txt").read_text() == "earlier"


def test_generate_overwrite_preserves_user_files(run_cli, tmp_path):
    arguments = "data", "generate", "--output", tmp_path, "--frames", 2
    assert run_cli(*arguments)[0] == 0
    assert "already exists" in run_cli(*arguments)[0]
    notes = tmp_path / "night/train/notes.txt"
    notes.write_text("mine")
    assert run_cli(*arguments[:-1], 1, "--overwrite")[0] == 0
    assert notes.read_text() == "mine"
    assert [file.name for file in (tmp_path / "night/train/images").iterdir()] == ["000001.jpg"]
    (tmp_path / "night/train/labels.json").write_text("corrected")
    assert "has changed since vda wrote it" in run_cli(*arguments, "--overwrite")[0]
    assert (tmp_path / "night/train/labels.json").read_text() == "corrected"


def test_demo_summary_matches_run_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr("vda.demo.FRAME_COUNT", 8)
    result = run_demo(tmp_path, overrides=["SOLVER.MAX_ITER", 3])
    for name in "before", "control", "after":
        [scores] = json.loads((tmp_path / name / "metrics.json").read_text())["test"].values()
        assert re.search(rf"{name} +{scores['AP50']:.1f}", result.summary())
    assert "toy" in result.summary() and TRAIN_EXAMPLE in result.summary()
    assert read_image(tmp_path / "before.jpg").shape == read_image(tmp_path / "after.jpg").shape
    with pytest.raises(UserError, match="not empty"):
        run_demo(tmp_path)


def test_wheel_runs_demo_example_outside_checkout(toy_data, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")  # pure Python: no compiler is needed
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (tmp_path / "labelled.json").write_text((toy_data / "clear/train/labels.json").read_text())
    (tmp_path / "images").symlink_to(toy_data / "clear/train/images")
    (tmp_path / "new_images").symlink_to(toy_data / "fog/train/images")
    installed_environment = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    }

    _, *arguments = shlex.split(TRAIN_EXAMPLE.replace("\\\n", ""))
    offline = "MODEL.BACKBONE.PRETRAINED", "false", "ADAPT.SELF_TRAINING.LABELLER", "null"
    result = vda(*arguments, "SOLVER.MAX_ITER", 2, *offline, **installed_environment)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "output/mine/report.html").exists()
    print_config_directory = [
        sys.executable,
        "-c",
        "from vda.engine.config import SHIPPED_CONFIG_DIRECTORY as path; print(path)",
    ]
    assert subprocess.check_output(
        print_config_directory, text=True, **installed_environment
    ).strip() == str(tmp_path / "site/vda/configs")


@pytest.mark.parametrize("config_directory", ["configs", "configs/detectron2"])
@pytest.mark.parametrize("name", ["da_faster", "mean_teacher"])
def test_shipped_adaptation_configs_depend_on_target_images(
    shared_data, monkeypatch, tmp_path, name, config_directory
):
    if "detectron2" in config_directory:
        pytest.importorskip("detectron2")
    monkeypatch.setenv("VDA_DATASETS", str(shared_data))

    def train_weights(target):
        settings = "SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2, "DATASETS.UNLABELED", target
        config = TrainConfig.load(f"{config_directory}/carla_to_kitti/{name}.yaml", settings)
        trainer = build_trainer(
            config, open_sources(config.datasets), open_targets(config, tmp_path)
        )
        list(trainer.iterate_steps())
        return trainer.objective.student.state_dict()

    assert not same_weights(train_weights("kitti/train"), train_weights("kitti/val"))


def test_real_training_run_matches_independent_scorer(run_cli, shared_data, monkeypatch, tmp_path):
    monkeypatch.setenv("VDA_DATASETS", str(shared_data))
    settings = (
        "SOLVER.MAX_ITER",
        70,
        "INPUT.MIN_SIZE",
        128,
        "INPUT.CROP",
        "[96, 160]",
        "OUTPUT_DIR",
        tmp_path,
    )
    assert (
        run_cli("train", "--config-file", "configs/carla_to_kitti/source_only.yaml", *settings)[0]
        == 0
    )
    scorer = [
        SHARED / "tools/score.py",
        shared_data / "kitti/val.json",
        tmp_path / "detections.json",
    ]
    expected = json.loads(subprocess.check_output([sys.executable, *scorer]))
    scores = json.loads((tmp_path / "metrics.json").read_text())["test"]["kitti/val.json"]
    assert scores["AP50"] == pytest.approx(expected["ap50"], abs=0.06) and scores["AP50"] > 3
    assert scores["AP"] == pytest.approx(expected["ap"], abs=0.06)

"""Self-training in rounds, tested through whole runs."""

import json

import pytest

from tests.helpers.support import (
    edited_labels,
    same_weights,
    saved_weights,
    toy_config,
    weights_after,
)
from vda.data.formats import read_labelled
from vda.detection.methods.self_training import SelfTraining
from vda.detection.train import train
from vda.engine.distributed import Cluster
from vda.errors import UserError


@pytest.fixture(scope="module")
def settings(trained_run, tiny_dino, toy_data):
    return {
        "MODEL.WEIGHTS": trained_run,
        "ADAPT.BURN_IN": 0,
        "ADAPT.SELF_TRAINING": "{SCALES: [1, 1.2], LABELLER_STEPS: 2, MAX_IMAGES: 6, ROUNDS: 2}",
        "ADAPT.SELF_TRAINING.LABELLER": tiny_dino,
        "DATASETS.UNLABELED": toy_data / "clear/val/labels.json",
    }


@pytest.fixture(scope="module")
def reference_run(settings, toy_data, tmp_path_factory):
    """The directory of an uninterrupted single-process run with `settings`."""
    run_directory = tmp_path_factory.mktemp("self-trained")
    train(toy_config(toy_data, run_directory, settings))
    return run_directory


def read_pseudo_labels(run_directory, step=0):
    return read_labelled(run_directory / f"pseudo_labels/step{step}.json")


def test_weights_depend_on_target_images_but_not_target_labels(
    reference_run, settings, toy_data, tmp_path
):
    def corrupt_boxes(content):
        for annotation in content["annotations"]:
            annotation["bbox"] = [1, 2, 30, 40]

    labels_file = toy_data / "clear/val/labels.json"
    corrupted_file = edited_labels(labels_file, tmp_path / "corrupted.json", corrupt_boxes)
    for target, expect_equal in (corrupted_file, True), (toy_data / "night/val/images", False):
        run_settings = settings | {"DATASETS.UNLABELED": target}
        weights = weights_after(toy_data, tmp_path / str(expect_equal), run_settings)
        assert same_weights(weights, saved_weights(reference_run)) == expect_equal


def test_run_keeps_pseudo_labels_of_every_round_and_clears_cache(reference_run):
    file_names = sorted(path.name for path in (reference_run / "pseudo_labels").iterdir())
    assert file_names == ["step0.json", "step2.json"]
    assert any(read_pseudo_labels(reference_run, step=2).count_boxes_by_class().values())


def test_resuming_between_rounds_gives_identical_weights(
    reference_run, settings, toy_data, tmp_path, monkeypatch
):
    begin_round = SelfTraining.begin_round

    def interrupt_second_round(method, start_step):
        if start_step > 0:
            raise KeyboardInterrupt
        return begin_round(method, start_step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SelfTraining, "begin_round", interrupt_second_round)
        train(toy_config(toy_data, tmp_path, settings))
    resumed_weights = weights_after(toy_data, tmp_path, settings, resume=True)
    assert same_weights(resumed_weights, saved_weights(reference_run))


def test_pseudo_labels_do_not_depend_on_process_count(reference_run, settings, toy_data, tmp_path):
    train(toy_config(toy_data, tmp_path, settings), cluster=Cluster(num_gpus=2))
    actual, expected = read_pseudo_labels(tmp_path), read_pseudo_labels(reference_run)
    assert actual.boxes == pytest.approx(expected.boxes, abs=0.5)
    assert (actual.ignored == expected.ignored).all()


def test_outside_labeller_affects_scores_and_is_reported(
    reference_run, settings, trained_run, toy_data, tmp_path
):
    settings = settings | {"ADAPT.SELF_TRAINING.OUTSIDE_LABELLER": trained_run}
    assert train(toy_config(toy_data, tmp_path, settings))["uses_outside_labeller"]
    assert not json.loads((reference_run / "metrics.json").read_text())["uses_outside_labeller"]
    reference_score = read_pseudo_labels(reference_run).scores.max()
    assert read_pseudo_labels(tmp_path).scores.max() > reference_score + 0.05
    assert "has seen real labels" in (tmp_path / "report.html").read_text()

    unknown_class = {"DATASETS.CLASS_MAP": "{car: auto}"}
    with pytest.raises(UserError, match="has no class 'auto'"):
        train(toy_config(toy_data, tmp_path, settings | unknown_class), overwrite=True)
    assert (tmp_path / "model").exists()


def test_run_finishes_when_teacher_has_no_detections(toy_data, tmp_path):
    settings = {
        "ADAPT.SELF_TRAINING.LABELLER": "null",
        "ADAPT.SELF_TRAINING.SCALES": "[1]",
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1,
        "DATASETS.UNLABELED": toy_data / "fog/val/video.mp4",
    }
    assert train(toy_config(toy_data, tmp_path, settings))["steps"] == 4

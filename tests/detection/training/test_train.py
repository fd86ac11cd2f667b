"""Whole training runs, including the failures that users of similar tools report."""

import json
import logging
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.support import (
    ALL_METHODS,
    METHODS,
    edited_labels,
    same_weights,
    saved_weights,
    tiny_detector,
    toy_config,
    weights_after,
)
from vda.data.images import read_image
from vda.detection.detectors import load_detector
from vda.detection.train import build_trainer, evaluate_only, train
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine.checkpoint import load_checkpoint
from vda.engine.trainer import Trainer
from vda.errors import UserError
from vda.evaluation.label_free import detect_collapse
from vda.outputs import OutputDirectory


def get_test_metrics(metrics):
    """Return the metrics of a run's only test set."""
    [test_metrics] = metrics["test"].values()
    return test_metrics


def make_trainer(config, frame_directory):
    sources, targets = open_sources(config.datasets), open_targets(config, frame_directory)
    return build_trainer(config, sources, targets)


def test_detector_learns_and_run_writes_outputs(trained_run):
    metrics = json.loads((trained_run / "metrics.json").read_text())
    assert get_test_metrics(metrics)["AP50"] > 70
    assert metrics["classes"] == ["car", "person"]
    assert "AP50" in (trained_run / "report.html").read_text()
    losses = EventAccumulator(str(trained_run / "tensorboard")).Reload().Scalars("loss/total")
    assert losses[-1].step == 300
    assert losses[-1].value < losses[0].value


def test_saved_model_is_ema_and_self_contained(trained_run, tmp_path, toy_data):
    state = load_checkpoint(trained_run / "checkpoint.pt")["objective"]
    weights = saved_weights(trained_run)
    assert same_weights(weights, {key: state[f"average.model.{key}"] for key in weights})
    assert not same_weights(weights, {key: state[f"student.{key}"] for key in weights})
    detector = load_detector(shutil.copytree(trained_run / "model", tmp_path / "moved"))
    [prediction] = detector.predict([read_image(toy_data / "clear/val/images/000001.jpg")])
    assert detector.classes == ("car", "person")
    assert prediction.scores[0] > 0.5


@pytest.mark.parametrize("target", ["fog/train/images", "fog/train/video.mp4"])
def test_run_accepts_unlabelled_target_and_test_set(toy_data, tmp_path, caplog, target):
    test_directory = toy_data / "fog/val/images"
    settings = {"DATASETS.UNLABELED": toy_data / target, "DATASETS.TEST": test_directory}
    with caplog.at_level(logging.INFO, "vda"):
        metrics = train(toy_config(toy_data, tmp_path, METHODS["hard_teacher"] | settings))
    assert f"{target}: 12 images" in caplog.text
    assert "AP is unavailable" in caplog.text
    assert metrics["test"] == {str(test_directory): None}
    assert "AP is unavailable" in (tmp_path / "report.html").read_text()
    assert len(json.loads((tmp_path / "detections.json").read_text())["images"]) == 12


def test_weights_do_not_depend_on_target_or_test_labels(toy_data, tmp_path):
    def randomize_labels(content):
        rng = random.Random(0)
        rng.shuffle(content["images"])
        for box in content["annotations"]:
            box.update(image_id=rng.randint(1, 3), bbox=[rng.randint(1, 60) for _ in range(4)])

    def train_weights(run_name, dataset):
        settings = ALL_METHODS | {"DATASETS.UNLABELED": dataset, "DATASETS.TEST": dataset}
        return weights_after(toy_data, tmp_path / run_name, settings)

    labels_file = toy_data / "fog/train/labels.json"
    randomized_file = edited_labels(labels_file, tmp_path / "randomized.json", randomize_labels)
    expected = train_weights("labelled", labels_file)
    assert same_weights(train_weights("randomized", randomized_file), expected)
    assert same_weights(train_weights("unlabelled", toy_data / "fog/train/images"), expected)


@pytest.mark.parametrize("method", METHODS)
def test_weights_depend_on_target_images(toy_data, tmp_path, method):
    def train_parameters(variant):
        settings = METHODS[method] | {"DATASETS.UNLABELED": toy_data / variant / "train/images"}
        config = toy_config(toy_data, tmp_path, settings)
        trainer = make_trainer(config, tmp_path)
        # Gradient clipping and running statistics would depend on the target even with no loss.
        trainer.solver = config.solver.model_copy(update={"clip_norm": None})
        list(trainer.iterate_steps())
        return dict(trainer.objective.student.named_parameters())

    assert not same_weights(train_parameters("fog"), train_parameters("night"))


def test_weights_depend_on_seed_but_not_worker_count(toy_data, tmp_path):
    expected = weights_after(toy_data, tmp_path / "a", ALL_METHODS)
    with_workers = weights_after(
        toy_data, tmp_path / "b", ALL_METHODS | {"DATALOADER.NUM_WORKERS": 2}
    )
    with_other_seed = weights_after(toy_data, tmp_path / "c", ALL_METHODS | {"SEED": 1})
    assert same_weights(with_workers, expected)
    assert not same_weights(with_other_seed, expected)


def test_divergence_stops_run_and_keeps_last_checkpoint(toy_data, tmp_path):
    settings = {"SOLVER.OPTIMIZER": "sgd", "SOLVER.CLIP_NORM": "null"}
    weights = weights_after(toy_data, tmp_path, settings)
    checkpoint_bytes = (tmp_path / "checkpoint.pt").read_bytes()
    diverging_settings = settings | {"SOLVER.MAX_ITER": 30, "SOLVER.BASE_LR": 1e12}
    with pytest.raises(UserError, match=r"diverged by step 10: loss/\w+ became NaN.*last good"):
        train(toy_config(toy_data, tmp_path, diverging_settings), resume=True)
    assert (tmp_path / "checkpoint.pt").read_bytes() == checkpoint_bytes
    assert same_weights(saved_weights(tmp_path), weights)


def test_run_with_one_class_one_image_and_no_pseudo_labels(toy_data, tmp_path):
    def keep_first_image(content):
        content["images"] = content["images"][:1]
        content["annotations"] = [box for box in content["annotations"] if box["image_id"] == 1]

    labels_file = toy_data / "clear/train/labels.json"
    settings = ALL_METHODS | {
        "DATASETS.TRAIN": edited_labels(labels_file, tmp_path / "one.json", keep_first_image),
        "DATASETS.UNLABELED": toy_data / "fog/train/images/000001.jpg",
        "DATASETS.CLASSES": "Car",
        "ADAPT.MEAN_TEACHER.THRESHOLD": 0.9999,
    }
    assert train(toy_config(toy_data, tmp_path / "run", settings))["classes"] == ["Car"]
    history = load_checkpoint(tmp_path / "run/checkpoint.pt")["history"]
    assert history[-1]["mean_teacher/pseudo_labels_per_image"] == 0


def test_adapting_to_fog_and_back_recovers_source_ap(trained_run, large_toy_data, tmp_path):
    def adapt_and_evaluate(initial_model, variant):
        settings = {
            "ADAPT.MEAN_TEACHER": "{}",
            "ADAPT.BURN_IN": 0,
            "MODEL.WEIGHTS": initial_model,
            "DATASETS.UNLABELED": large_toy_data / variant / "train/images",
            "DATASETS.TEST": large_toy_data / variant / "val/labels.json",
            "SOLVER.MAX_ITER": 120,
            "SOLVER.BASE_LR": 0.001,
            "SOLVER.IMS_PER_BATCH": 8,
        }
        return get_test_metrics(train(toy_config(large_toy_data, tmp_path / variant, settings)))

    settings = {
        "MODEL.WEIGHTS": trained_run,
        "DATASETS.TEST": large_toy_data / "fog/val/labels.json",
    }
    unadapted_metrics = evaluate_only(toy_config(large_toy_data, tmp_path / "unadapted", settings))
    unadapted_ap50 = get_test_metrics(unadapted_metrics)["AP50"]
    assert adapt_and_evaluate(trained_run, "fog")["AP50"] > unadapted_ap50 + 3

    initial = get_test_metrics(json.loads((trained_run / "metrics.json").read_text()))
    final = adapt_and_evaluate(tmp_path / "fog", "clear")
    # The margins are the variation between seeds. Stopping after the fog costs 3 to 7 AP.
    assert final["AP"] > initial["AP"] - 2
    assert final["AP50"] > initial["AP50"] - 1


def test_collapsed_adaptation_saves_initial_model(trained_run, toy_data, tmp_path, monkeypatch):
    fit = Trainer.fit

    def fit_then_suppress_detections(trainer, run_directory):
        fit(trainer, run_directory)
        trainer.objective.average.model.model.roi_heads.box_predictor.cls_score.bias[0] += 100

    monkeypatch.setattr(Trainer, "fit", fit_then_suppress_detections)
    settings = METHODS["hard_teacher"] | {
        "MODEL.WEIGHTS": trained_run,
        "ADAPT.BURN_IN": 0,
        "DATASETS.UNLABELED": toy_data / "clear/val/images",
    }
    assert train(toy_config(toy_data, tmp_path, settings))["adaptation_collapsed"]
    assert same_weights(saved_weights(tmp_path), saved_weights(trained_run))
    assert "collapsed" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("count_before", "count_after", "expected"),
    [(100, 5, True), (100, 3000, True), (100, 40, False), (10, 300, False), (3, 0, False)],
)
def test_collapse_requires_tenfold_change_in_detection_count(count_before, count_after, expected):
    failure = detect_collapse(np.full(count_before, 0.9), np.full(count_after, 0.9), images=32)
    assert bool(failure) == expected
    # An untrained model's scores are near 0.5, so losing those detections is not a collapse.
    assert not detect_collapse(np.full(count_before, 0.55), np.full(count_after, 0.1), images=32)


def test_existing_run_is_replaced_only_by_valid_run_with_overwrite(toy_data, tmp_path):
    original_weights = weights_after(toy_data, tmp_path)
    (tmp_path / "notes.txt").write_text("user")
    with pytest.raises(UserError, match="already holds a run"):
        train(toy_config(toy_data, tmp_path, {"SEED": 1}))
    with pytest.raises(UserError, match="SEED was 0 and is now 1"):
        train(toy_config(toy_data, tmp_path, {"SEED": 1}), resume=True)
    with pytest.raises(UserError, match="no such dataset"):
        train(toy_config(toy_data, tmp_path, {"DATASETS.TRAIN": "typo"}), overwrite=True)
    with pytest.raises(UserError, match=r"replace its own starting model"):
        train(toy_config(toy_data, tmp_path, {"MODEL.WEIGHTS": tmp_path / "model"}), overwrite=True)
    with OutputDirectory(tmp_path).lock(), pytest.raises(UserError, match="in use by another run"):
        train(toy_config(toy_data, tmp_path), overwrite=True)
    assert same_weights(saved_weights(tmp_path), original_weights)

    new_weights = weights_after(toy_data, tmp_path, {"SEED": 1}, overwrite=True)
    assert not same_weights(new_weights, original_weights)
    assert (tmp_path / "notes.txt").read_text() == "user"


@pytest.mark.parametrize(
    "name", ["run.yaml", "model/code.py", "tensorboard/events", "checkpoint.pt"]
)
def test_overwrite_preserves_user_files_with_run_file_names(toy_data, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user")
    with pytest.raises(UserError, match="not from a vda run"):
        train(toy_config(toy_data, tmp_path), overwrite=True)
    assert (tmp_path / name).read_text() == "user"


def test_eval_only_reproduces_metrics_and_preserves_run_results(
    trained_run, large_toy_data, tmp_path
):
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    metrics_text = (run_directory / "metrics.json").read_text()
    settings = {"DATASETS.TEST": large_toy_data / "clear/val/labels.json"}
    metrics = evaluate_only(toy_config(large_toy_data, run_directory, settings))
    assert metrics["test"] == json.loads(metrics_text)["test"]
    assert (run_directory / "metrics.json").read_text() == metrics_text
    assert (run_directory / "evaluation/report.html").exists()


def test_target_images_are_required_for_training_but_not_evaluation(
    trained_run, toy_data, tmp_path
):
    settings = {
        "ADAPT.MEAN_TEACHER": "{}",
        "DATASETS.UNLABELED": "[]",
        "DATASETS.TEST": toy_data / "clear/val/labels.json",
        "MODEL.WEIGHTS": trained_run,
    }
    config = toy_config(toy_data, tmp_path, settings)
    with pytest.raises(UserError, match=r"MEAN_TEACHER needs target images in DATASETS\.UNLABELED"):
        train(config)
    assert get_test_metrics(evaluate_only(config))["AP50"] > 50


def test_eval_only_uses_run_classes_when_model_has_more(toy_data, tmp_path):
    tiny_detector(classes=("bus", "car", "person")).save(tmp_path / "start")
    settings = {
        "MODEL.WEIGHTS": tmp_path / "start",
        "MODEL.KEEP_CLASSES": True,
        "SOLVER.MAX_ITER": 1,
        "DATASETS.TEST": toy_data / "fog/val/images",
    }
    config = toy_config(toy_data, tmp_path / "run", settings)
    assert train(config)["classes"] == evaluate_only(config, resume=True)["classes"]


def test_run_too_short_for_burn_in_can_be_extended(toy_data, tmp_path):
    settings = {"ADAPT.STRONG_WEAK": "{}", "SOLVER.IMS_PER_BATCH": 2}
    for step_count in 1, 3:
        config = toy_config(toy_data, tmp_path, settings | {"SOLVER.MAX_ITER": step_count})
        assert train(config, resume=True)["steps"] == step_count


def test_report_escapes_markup_in_class_names(toy_data, tmp_path):
    settings = {
        "DATASETS.TEST": toy_data / "clear/val/labels.json",
        "DATASETS.CLASS_MAP.car": "<script>é",
    }
    train(toy_config(toy_data, tmp_path, settings))
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;é" in report
    assert "<script>" not in report


def test_processes_and_gradient_accumulation_partition_same_batch(toy_data, tmp_path):
    config = toy_config(toy_data, tmp_path, METHODS["da_faster"] | {"INPUT.ZOOM": "[1, 1]"})
    batches = make_trainer(config, tmp_path).batches
    process_batches = [
        replace(batches, images_per_pass=2, rank=rank, processes=2) for rank in range(2)
    ]
    accumulated = replace(batches, images_per_pass=2, burn_in_passes=2 * batches.burn_in_passes)
    for step in range(4):
        expected = batches(step)
        parts_by_process = [get_batch(step) for get_batch in process_batches]
        parts_by_pass = [accumulated(2 * step), accumulated(2 * step + 1)]
        for parts in parts_by_process, parts_by_pass:
            source_pixels = torch.cat([part.source.pixels for part in parts])
            assert torch.equal(source_pixels, expected.source.pixels)
            if step >= config.burn_in_steps:
                target_pixels = torch.cat([part.target.pixels for part in parts])
                assert torch.equal(target_pixels, expected.target.pixels)

"""Whole transfer studies that start from a trained model."""

import json
import shutil

import pytest

from tests.helpers.support import (
    TEACHER,
    TOY_CONFIG,
    same_weights,
    saved_weights,
    toy_settings,
    weights_after,
)
from vda.cli import main
from vda.data.formats import read_labelled
from vda.detection.transfer.config import StudyConfig
from vda.detection.transfer.study import transfer
from vda.engine.trainer import Trainer
from vda.errors import UserError

MARKUP_ROW_NAME = "<b>a|$x^$</b>"  # special in HTML, Markdown tables and matplotlib


def make_study_config(toy_data, output_directory, initial_model, overrides=None):
    rows = {
        MARKUP_ROW_NAME: {"ADAPT": {"DA_FASTER": {}}},
        "few": {"LABELLED_IMAGES": 2},
        "subspace": {
            "CONFIG": "configs/carla_to_kitti/subspace.yaml",
            "ADAPT": {"SUBSPACE": {"MIN_BOXES": 5}},
        },
    }
    settings = {
        "MODEL.WEIGHTS": initial_model,
        "ADAPT.MEAN_TEACHER": TEACHER,
        "DATASETS.TEST": toy_data / "fog/val/labels.json",
        "STUDY.ORACLE": toy_data / "fog/train/labels.json",
        "STUDY.SEEDS": 1,
        "STUDY.METHODS": json.dumps(rows),
        **(overrides or {}),
    }
    return StudyConfig.load(TOY_CONFIG, toy_settings(toy_data, output_directory, settings))


@pytest.fixture(scope="module")
def finished_study(toy_data, trained_run, tmp_path_factory):
    """The directory and the metrics of a study."""
    directory = tmp_path_factory.mktemp("study")
    return directory, transfer(make_study_config(toy_data, directory, trained_run))


def test_study_results_match_metrics_of_its_runs(finished_study):
    directory, metrics = finished_study
    unsupervised_names = ["source only", "mean teacher", MARKUP_ROW_NAME, "subspace"]
    assert list(metrics["rows"]) == [*unsupervised_names, "few", "oracle"]
    assert set(metrics["label_free_ranking"]) == set(unsupervised_names)
    for row in metrics["rows"].values():
        run_metrics = json.loads((directory / row["runs"][0] / "metrics.json").read_text())
        [test_metrics] = run_metrics["test"].values()
        expected = test_metrics["AP50"], test_metrics["AP"]
        assert (row["AP50"]["mean"], row["AP"]["mean"]) == pytest.approx(expected, abs=0.011)
    assert len(read_labelled(directory / "runs/labelled-2-seed1.json")) == 2


def test_table_groups_rows_and_reports_escape_markup(finished_study):
    directory, _ = finished_study
    table, report = (directory / "table.md").read_text(), (directory / "report.html").read_text()
    assert table.index("subspace") < table.index("With real labels") < table.index("few")
    separator_counts = {line.replace(r"\|", "").count("|") for line in table.splitlines()[:9]}
    assert len(separator_counts) == 1
    assert "<b>" not in table + report
    assert 'src="http' not in report


def test_shared_burn_in_gives_same_weights_as_standalone_run(
    finished_study, toy_data, trained_run, tmp_path
):
    directory, metrics = finished_study
    settings = {"MODEL.WEIGHTS": trained_run, "ADAPT.DA_FASTER": "{}", "SEED": 1}
    expected = weights_after(toy_data, tmp_path, settings)
    actual = saved_weights(directory / metrics["rows"][MARKUP_ROW_NAME]["runs"][0])
    assert same_weights(actual, expected)


def test_study_reuses_finished_runs_and_rejects_changed_settings(
    finished_study, toy_data, trained_run
):
    directory, original_metrics = finished_study
    baseline_weights_file = directory / "runs/source_only/seed1/model/model.safetensors"
    modification_time = baseline_weights_file.stat().st_mtime_ns
    shutil.rmtree(directory / "runs/oracle")
    with pytest.raises(UserError, match="MAX_ITER was 4 and is now 5"):
        transfer(make_study_config(toy_data, directory, trained_run, {"SOLVER.MAX_ITER": 5}))
    metrics = transfer(make_study_config(toy_data, directory, trained_run))
    assert metrics["rows"]["oracle"]["AP50"] == original_metrics["rows"]["oracle"]["AP50"]
    assert baseline_weights_file.stat().st_mtime_ns == modification_time


def test_study_does_not_overwrite_training_run(toy_data, trained_run):
    with pytest.raises(UserError, match="not from a study"):
        transfer(make_study_config(toy_data, trained_run, "other"), overwrite=True)


def test_label_free_ranking_puts_corrupted_model_last(toy_data, trained_run, tmp_path, monkeypatch):
    fit = Trainer.fit

    def fit_then_shift_boxes(trainer, *arguments):
        fit(trainer, *arguments)
        if trainer.objective.methods:
            box_predictor = trainer.objective.average.model.model.roi_heads.box_predictor
            box_predictor.bbox_pred.bias[::4] += 4

    monkeypatch.setattr(Trainer, "fit", fit_then_shift_boxes)
    settings = {
        "MODEL.WEIGHTS": trained_run,
        "DATASETS.UNLABELED": toy_data / "clear/val/video.mp4",
        "SOLVER.MAX_ITER": 6,
        "STUDY.SEEDS": 0,
        "STUDY.METHODS": "{corrupted: {ADAPT: {BURN_IN: 0, MEAN_TEACHER: {}}}}",
    }
    with pytest.raises(SystemExit, match="0"):
        main(["transfer", "--config-file", TOY_CONFIG, *toy_settings(toy_data, tmp_path, settings)])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["label_free_ranking"] == ["source only", "corrupted"]
    assert not metrics["test"]
    assert "AP is unavailable" in (tmp_path / "report.html").read_text()

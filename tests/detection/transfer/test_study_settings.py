"""How a study interprets and validates its settings. The models train for one step only."""

import re

import pytest

from tests.helpers.support import TOY_CONFIG, edited_labels, tiny_detector, toy_config, toy_settings
from vda.data.formats import read_labelled
from vda.detection.config import TrainConfig
from vda.detection.training.datasets import open_sources
from vda.detection.transfer import study
from vda.detection.transfer.config import StudyConfig
from vda.engine.run_directory import RunDirectory
from vda.engine.trainer import Trainer
from vda.errors import UserError

STUDY_CONFIG = "configs/own_data/study.yaml"
CONFLICTING_ROW = "{CONFIG: configs/carla_to_kitti/subspace.yaml, ADAPT: {BOX_SVM: {LABELLED: a}}}"


def load_rows(*overrides):
    """Return the ADAPT section of every row of STUDY_CONFIG, by row name."""
    config = StudyConfig.load(STUDY_CONFIG, ["DATASETS.UNLABELED", "any", *overrides])
    return {row.name: row.adapt for row in config.list_rows()}


def make_tiny_study_config(toy_data, output_directory, overrides):
    settings = {
        "SOLVER.MAX_ITER": 1,
        "SOLVER.IMS_PER_BATCH": 1,
        "STUDY.SEEDS": 0,
        "DATASETS.UNLABELED": min((toy_data / "fog/train/images").iterdir()),
        **overrides,
    }
    return StudyConfig.load(TOY_CONFIG, toy_settings(toy_data, output_directory, settings))


def test_false_disables_row_or_method():
    assert "best" not in load_rows("STUDY.METHODS.best", "false")
    adapt = load_rows("STUDY.METHODS.best.ADAPT", "{SELF_TRAINING: false, DA_FASTER: {}}")["best"]
    assert (list(adapt.enabled_methods), adapt.burn_in) == (["da_faster"], 0.25)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("STUDY.METHODS.best.ADAPT.BURNIN", 0, "Did you mean STUDY.METHODS.best.ADAPT.BURN_IN?"),
        ("STUDY.METHODS.best.ADAPT.BURN_IN", 1, "command line: STUDY.METHODS.best.ADAPT.BURN_IN:"),
        ("STUDY.METHODS.best.ADAPT.DA_FASTER", "null", "DA_FASTER has no value"),
        ("STUDY.METHODS.both", CONFLICTING_ROW, "'both': SUBSPACE and BOX_SVM"),
        ("STUDY.SEEDS", 2**63, "STUDY.SEEDS: Input should be less than"),
        ("ADAPT.BURN_IN", 0, "applies to no row"),
        ("ADAPT.MEAN_TEACHER.THRESHOLD", 0.5, "STUDY.METHODS has already"),
    ],
)
def test_invalid_row_setting_is_named_in_error(key, value, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_rows(key, value)


def test_train_config_rejects_study_section():
    with pytest.raises(UserError, match="run it with vda transfer"):
        TrainConfig.load(STUDY_CONFIG)


def test_invalid_later_row_fails_before_first_run(toy_data, tmp_path):
    def keep_only_cars(content):
        content["annotations"] = [box for box in content["annotations"] if box["category_id"] == 1]

    labels_file = toy_data / "fog/train/labels.json"
    cars_file = edited_labels(labels_file, tmp_path / "cars.json", keep_only_cars)
    settings_by_message = {
        "no boxes of 'person'": {"STUDY.ORACLE": cars_file},
        "is 13": {"STUDY.ORACLE": labels_file, "STUDY.METHODS.few.LABELLED_IMAGES": 13},
        "no such dataset": {"ADAPT.BOX_SVM.LABELLED": tmp_path / "missing.json"},
    }
    for message, settings in settings_by_message.items():
        with pytest.raises(UserError, match=message):
            study.transfer(make_tiny_study_config(toy_data, tmp_path / "study", settings))
    assert not (tmp_path / "study").exists()


def test_rows_differ_only_in_method_and_labels(toy_data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        study, "write_study", lambda directory, *_: directory.metrics.write_text("{}")
    )
    tiny_detector(classes=("car", "vehicle")).save(tmp_path / "start")
    labels_file, list_file = toy_data / "clear/train/labels.json", tmp_path / "one.txt"
    list_file.write_text(read_labelled(labels_file).files[0])
    settings = {
        "MODEL.WEIGHTS": tmp_path / "start",
        "DATASETS.TRAIN": f"['{labels_file}?list={list_file}', '{labels_file}']",
        "DATASETS.CLASS_MAP": "{car: vehicle, person: car}",
        "STUDY.ORACLE": labels_file,
        "STUDY.METHODS": "{few: {LABELLED_IMAGES: 12}, subspace: {ADAPT: {SUBSPACE: {}}}}",
    }
    study.transfer(make_tiny_study_config(toy_data, tmp_path / "study", settings))
    runs = {path.parent.name: RunDirectory(path) for path in tmp_path.glob("study/runs/*/seed0")}
    for run in runs.values():
        metrics = run.read_metrics()
        assert (metrics["classes"], metrics["steps"]) == (["car", "vehicle"], 1)
    dataset_options = TrainConfig.load(runs["few"].config).datasets
    assert dataset_options.train_weights == pytest.approx((1 / 13, 12 / 13, 1 / 3))
    _, source, selection = open_sources(dataset_options)
    assert selection.count_boxes_by_class() == source.count_boxes_by_class()


def test_adding_test_set_evaluates_finished_study_without_training(toy_data, tmp_path, monkeypatch):
    assert not study.transfer(make_tiny_study_config(toy_data, tmp_path, {}))["test"]
    monkeypatch.delattr(Trainer, "fit")
    settings = {"DATASETS.TEST": toy_data / "fog/val/labels.json"}
    metrics = study.transfer(make_tiny_study_config(toy_data, tmp_path, settings))
    assert "AP50" in metrics["rows"]["source only"]


def test_selected_images_may_contain_no_objects(toy_data, tmp_path):
    labels_file = toy_data / "clear/train/labels.json"
    empty_file = edited_labels(
        labels_file, tmp_path / "empty.json", lambda content: content.update(annotations=[])
    )
    config = toy_config(
        toy_data, tmp_path, {"DATASETS.TRAIN": f"['{labels_file}', '{empty_file}']"}
    )
    assert [source.classes for source in open_sources(config.datasets)] == [("car", "person")] * 2

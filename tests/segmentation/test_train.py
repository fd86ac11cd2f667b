"""Training runs and studies."""

import csv
import json
import shutil

import numpy as np
import pytest

from tests.helpers import mask_datasets
from tests.helpers.support import same_weights, saved_weights, vda
from tests.segmentation.conftest import CONFIG_FILE
from vda.data.segmentation.label_sets import VIRTUAL_KITTI_2_COLOURS
from vda.engine.checkpoint import load_checkpoint
from vda.engine.trainer import Trainer
from vda.errors import UserError
from vda.segmentation.config import TrainConfig
from vda.segmentation.train import evaluate_only, train
from vda.segmentation.training.build import build_trainer
from vda.segmentation.training.datasets import open_run_datasets
from vda.segmentation.transfer.config import StudyConfig
from vda.segmentation.transfer.study import transfer


@pytest.fixture
def all_methods(shapes, tiny_dino):
    return {
        "ADAPT": "{ADVERSARIAL: {}, SELF_TRAINING: {}, MASKED_CONSISTENCY: {BLOCK_SIZE: 8}}",
        "ADAPT.LABELLER": json.dumps({"BACKBONE": str(tiny_dino), "STEPS": 2, "IMAGES": 3}),
        "ADAPT.REAL_LABELS.DATASET": shapes / "target",
    }


def test_all_methods_resume_to_the_same_weights(make_config, all_methods, tmp_path, monkeypatch):
    settings = all_methods | {"SOLVER.CHECKPOINT_PERIOD": 1}
    train(make_config(tmp_path / "whole", settings))
    history = load_checkpoint(tmp_path / "whole/checkpoint.pt")["history"]
    assert sum(value > 0 for key, value in history[-1].items() if key.count("/") == 2) == 4
    assert len(list(tmp_path.glob("whole/pseudo_labels/masks/*.png"))) == 3

    def fit_then_interrupt(trainer, directory, until=None, fit=Trainer.fit):
        fit(trainer, directory, until or 2)
        if until is None:
            raise KeyboardInterrupt

    config = make_config(tmp_path / "resumed", settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "fit", fit_then_interrupt)
        train(config)
    next(tmp_path.glob("resumed/pseudo_labels/masks/*.png")).unlink()
    train(config, resume=True)
    assert same_weights(saved_weights(tmp_path / "whole"), saved_weights(tmp_path / "resumed"))


def test_two_processes_train_all_methods(list_settings, all_methods, tmp_path):
    settings = list_settings(tmp_path, all_methods)
    result = vda("train", "--config-file", CONFIG_FILE, "--num-gpus", 2, *settings)
    assert result.returncode == 0, result.stderr
    assert len(json.loads((tmp_path / "metrics.json").read_text())["methods"]) == 5


@pytest.mark.cuda
@pytest.mark.parametrize("lr_multiplier", [0, 0.1])
def test_all_methods_train_on_gpu(make_config, all_methods, shapes, tmp_path, lr_multiplier):
    settings = {"MODEL.DEVICE": "cuda", "SOLVER.PRECISION": "auto", "DATALOADER.NUM_WORKERS": 2}
    settings |= {"MODEL.BACKBONE.LR_MULTIPLIER": lr_multiplier, "DATASETS.TEST": shapes / "test"}
    settings |= {"SOLVER.MAX_ITER": 80, "ADAPT.LABELLER.STEPS": 80}
    [metrics] = train(make_config(tmp_path, all_methods | settings))["test"].values()
    assert metrics["mIoU"] > 50


def test_real_labels_are_a_fraction_of_every_batch(make_config, shapes, tmp_path):
    config = make_config(tmp_path, {"ADAPT.REAL_LABELS.DATASET": shapes / "target"})
    source = build_trainer(config, open_run_datasets(config, tmp_path)).batches.source
    is_real = [source.choose_sampler(index) is source.samplers[1] for index in range(160)]
    assert set(np.reshape(is_real, (-1, 8)).sum(1)) <= {1, 2, 3} and abs(sum(is_real) - 40) <= 1


def test_eval_only_reproduces_the_run(segmentation_run, make_config, shapes, tmp_path):
    settings = {"MODEL.WEIGHTS": segmentation_run, "DATASETS.TEST": shapes / "test"}
    expected = json.loads((segmentation_run / "metrics.json").read_text())["test"]
    assert evaluate_only(make_config(tmp_path, settings))["test"] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DATASETS.CLASSES": "[sky, bus]"}, "has no class 'bus'"),
        ({"INPUT.FILL_HOLES": "{tree: [sky]}"}, "FILL_HOLES, the model has no class 'tree'"),
        ({"ADAPT.LABELLER": "{}"}, "LABELLER needs ADAPT.SELF_TRAINING"),
        ({"ADAPT.ADVERSARIAL": "{}", "DATASETS.UNLABELED": "null"}, "needs target images"),
        ({"MODEL.BACKBONE.NAME": "resnet19"}, "timm has no model 'resnet19'"),
    ],
)
def test_invalid_settings_are_refused_before_writing(make_config, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(make_config(tmp_path / "run", settings))
    assert not (tmp_path / "run").exists()


def test_study_shares_burn_in_and_reuses_runs(list_settings, make_config, shapes, tmp_path):
    shutil.copytree(shapes / "source", tmp_path / "source")
    settings = {
        "DATASETS.TRAIN": tmp_path / "source",
        "STUDY": json.dumps({"SEEDS": 0, "ORACLE": str(shapes / "target")}),
        "STUDY.METHODS": "{gan: {ADAPT: {ADVERSARIAL: {}}}, few: {LABELLED_IMAGES: 2}}",
    }

    def run_study(**overrides):
        pairs = list_settings(tmp_path / "study", settings | overrides)
        return transfer(StudyConfig.load(CONFIG_FILE, pairs))

    assert set(run_study()["label_free_ranking"]) == {"source only", "gan"}
    train(make_config(tmp_path / "alone", {"ADAPT.ADVERSARIAL": "{}"}))
    run = tmp_path / "study/runs/gan/seed0"
    assert same_weights(saved_weights(run), saved_weights(tmp_path / "alone"))

    modified_time = (run / "checkpoint.pt").stat().st_mtime_ns
    rows = run_study(**{"DATASETS.TEST": shapes / "test"})["rows"]
    assert (run / "checkpoint.pt").stat().st_mtime_ns == modified_time
    [expected] = json.loads((run / "metrics.json").read_text())["test"].values()
    assert rows["gan"]["mIoU"]["mean"] == expected["mIoU"]
    with (tmp_path / "study/table.csv").open() as file:
        kinds = [record["kind"] for record in csv.DictReader(file)]
    assert kinds == ["baseline", "method", "real labels", "oracle"]
    assert "IoU by class" in (tmp_path / "study/report.html").read_text()

    shutil.copy(tmp_path / "source/masks/0.png", tmp_path / "source/masks/1.png")
    with pytest.raises(UserError, match=r"content of DATASETS\.TRAIN changed"):
        run_study()


@pytest.mark.parametrize("name", ["source only", "best", "oracle"])
def test_benchmark_configs_equal_the_rows_of_their_study(name):
    study = StudyConfig.load("configs/carla_to_camvid/study.yaml")
    config = TrainConfig.load(f"configs/carla_to_camvid/{name.replace(' ', '_')}.yaml")
    [row] = [row for row in study.list_rows() if row.name == name]
    assert study.build_run_config(row, 0, config.output_dir).model_dump() == config.model_dump()


@pytest.mark.parametrize(("source", "class_count"), [("synthia", 16), ("gta5", 19), ("vkitti2", 9)])
def test_full_size_config_trains(source, class_count, tiny_dino, tmp_path, monkeypatch):
    def create_mask(value_count):
        return np.resize(np.arange(value_count, dtype=np.uint8), (28, 42))

    mask_datasets.write_synthia(tmp_path / "synthia_rand", create_mask(23))
    mask_datasets.write_gta5(tmp_path / "gta5", create_mask(35))
    colours = np.uint8([*VIRTUAL_KITTI_2_COLOURS])[create_mask(15)]
    mask_datasets.write_vkitti2(tmp_path / "vkitti2", colours)
    for split in "train", "val":
        mask_datasets.write_cityscapes(tmp_path / "cityscapes", split, [create_mask(34)])
    monkeypatch.setenv("VDA_DATASETS", str(tmp_path))
    settings = ["MODEL.BACKBONE.NAME", tiny_dino, "INPUT", "{MIN_SIZE: 28, CROP: 28}"]
    settings += ["SOLVER.MAX_ITER", 1, "OUTPUT_DIR", tmp_path / "run"]
    file = f"configs/segmentation/{source}_to_cityscapes/mean_teacher.yaml"
    [metrics] = train(TrainConfig.load(file, settings))["test"].values()
    assert len(metrics["classes"]) == class_count

"""A method from another package can use the same hooks as the built-in methods."""

import json
import os
import shutil
from pathlib import Path

import torch

from tests.helpers.support import (
    TOY_CONFIG,
    edited_labels,
    same_weights,
    saved_weights,
    toy_settings,
    vda,
)
from vda.engine.checkpoint import load_checkpoint

CLASSIFIER_BIAS_KEY = "model.roi_heads.box_predictor.cls_score.bias"


def install_example_plugin(site_directory):
    """Write example_plugin.py and its entry point, and return an environment that finds them."""
    metadata_directory = site_directory / "example_plugin-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: example_plugin\nVersion: 1\n")
    entry_points = "[vda.methods]\nfine_tuning = example_plugin:FineTuningOptions\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    shutil.copy(Path(__file__).with_name("example_plugin.py"), site_directory)
    python_path = os.pathsep.join([str(site_directory), os.environ.get("PYTHONPATH", "")])
    return os.environ | {"PYTHONPATH": python_path}


def test_plugin_runs_round_and_after_training_hooks(toy_data, tmp_path, run_cli):
    environment = install_example_plugin(tmp_path / "site")
    run_directory, labels_file = tmp_path / "run", tmp_path / "night.json"
    night_labels = toy_data / "night/train/labels.json"
    edited_labels(night_labels, labels_file, lambda content: None)
    settings = {
        "ADAPT.BURN_IN": 0.25,
        "ADAPT.FINE_TUNING.LABELLED": labels_file,
        "ADAPT.FINE_TUNING.BACKGROUND_OFFSET": 2,
        "DATASETS.UNLABELED": "[]",
    }
    arguments = ["--config-file", TOY_CONFIG, *toy_settings(toy_data, run_directory, settings)]
    result = vda("train", *arguments, env=environment)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["methods"] == ["fine_tuning"]
    assert metrics["fine_tuning"] == {"rounds": [1, 2], "images": 12}

    # `after_training` changes the saved model, but not the checkpoint.
    state = load_checkpoint(run_directory / "checkpoint.pt")["objective"]
    weights = saved_weights(run_directory)
    bias_change = weights[CLASSIFIER_BIAS_KEY] - state[f"average.model.{CLASSIFIER_BIAS_KEY}"]
    torch.testing.assert_close(bias_change, torch.tensor([2.0, 0, 0]))

    # The second round's sampler is the only difference from source-only training.
    baseline_directory = tmp_path / "baseline"
    run_cli("train", "--config-file", TOY_CONFIG, *toy_settings(toy_data, baseline_directory))
    ema_weights = {key: state[f"average.model.{key}"] for key in weights}
    assert not same_weights(ema_weights, saved_weights(baseline_directory))

    # The run fingerprints the plug-in's dataset.
    edited_labels(night_labels, labels_file, lambda content: content["annotations"].pop())
    result = vda("train", "--resume", *arguments, env=environment)
    assert "the content of ADAPT.FINE_TUNING.LABELLED has changed" in result.stderr

"""Training a deep classifier from a config."""

import pytest
from safetensors.numpy import load_file

from vda.classification.deep.config import TrainConfig
from vda.classification.deep.methods import METHODS as DEEP_METHODS
from vda.classification.deep.train import train
from vda.engine import trainer


def make_config(data_directory, output_directory, method, target_name="noisy", step_count=3):
    overrides = [
        *("DATASETS.TRAIN", data_directory / "clean.npz"),
        *("DATASETS.UNLABELED", data_directory / f"{target_name}.npz"),
        *("ADAPT.METHOD", method),
        *("SOLVER.MAX_ITER", step_count),
        *("SOLVER.IMS_PER_BATCH", 8),
        *("OUTPUT_DIR", output_directory),
    ]
    return TrainConfig.load("configs/classification/digits.yaml", overrides)


def load_bottleneck_weights(run_directory):
    return load_file(run_directory / "model/classifier.safetensors")["encoder.1.weight"]


@pytest.mark.parametrize("method", [name for name in DEEP_METHODS if name != "source_only"])
def test_weights_depend_on_target_images_but_not_target_labels(
    data_directory, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(
        "vda.classification.deep.train.write_results",
        lambda run_directory, *_: run_directory.metrics.write_text("{}"),
    )
    weights = {}
    for target_name in "noisy", "mislabelled", "clean":
        train(make_config(data_directory, tmp_path / target_name, method, target_name))
        weights[target_name] = load_bottleneck_weights(tmp_path / target_name)
    assert (weights["noisy"] == weights["mislabelled"]).all()
    assert (weights["noisy"] != weights["clean"]).any()


def test_resumed_run_matches_uninterrupted_run(data_directory, tmp_path, monkeypatch):
    train(make_config(data_directory, tmp_path / "uninterrupted", "m_adda", step_count=24))
    config = make_config(data_directory, tmp_path / "resumed", "m_adda", step_count=24)
    save_checkpoint = trainer.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "save_checkpoint", save_and_interrupt)
        train(config)
    train(config, resume=True)
    expected = load_bottleneck_weights(tmp_path / "uninterrupted")
    assert (load_bottleneck_weights(tmp_path / "resumed") == expected).all()

"""Models and checkpoints that vda 0.1.0 saved still open, and give the results that they gave then.

The files are of tiny networks, trained for eight steps on toy data. Never write them again.
"""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.helpers.support import ROOT, saved_weights
from vda.classification.saved import load_classifier
from vda.data.samples import read_samples
from vda.detection.config import TrainConfig
from vda.detection.detectors import load_detector
from vda.detection.train import train
from vda.engine.checkpoint import load_checkpoint
from vda.engine.run_directory import RunDirectory

FIXTURES = ROOT / "tests/fixtures/format_version_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def test_detector_gives_saved_predictions():
    thumbnail = np.load(FIXTURES / "images.npz")["images"][1]
    image = np.kron(thumbnail, np.ones((8, 16), np.uint8))[..., None].repeat(3, 2)
    detector = load_detector(FIXTURES / "detector", "cpu", "float32")
    [prediction] = detector.predict([image])
    assert detector.classes == ("car", "person")
    assert prediction.scores[:10] == pytest.approx(EXPECTED["detector_scores"], abs=1e-4)
    assert prediction.boxes[0] == pytest.approx(EXPECTED["detector_best_box"], abs=0.01)


@pytest.mark.parametrize(
    ("name", "samples_file"),
    [("shallow_classifier", "features.npz"), ("deep_classifier", "images.npz")],
)
def test_classifier_gives_saved_probabilities(name, samples_file):
    classifier = load_classifier(FIXTURES / name, "cpu")
    features = classifier.extract_features(read_samples(FIXTURES / samples_file))
    # The tolerance allows for a CPU that computes in bfloat16.
    assert classifier.predict_proba(features)[:, 1] == pytest.approx(EXPECTED[name], abs=0.02)


def test_checkpoint_restores_its_model_and_continues(toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_data, "data")
    run_directory = shutil.copytree(FIXTURES / "detector", tmp_path / "detector")
    shutil.rmtree(run_directory / "model")
    assert train(TrainConfig.load("detector/run.yaml"), resume=True)["steps"] == 8
    torch.testing.assert_close(saved_weights(run_directory), saved_weights(FIXTURES / "detector"))
    longer_config = TrainConfig.load("detector/run.yaml", ["SOLVER.MAX_ITER", 9])
    assert train(longer_config, resume=True)["steps"] == 9


def test_interrupted_adaptation_resumes_with_its_discriminators(toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_data, "data")
    checkpoint = (
        shutil.copytree(FIXTURES / "interrupted", tmp_path / "interrupted") / "checkpoint.pt"
    )
    saved_state = load_checkpoint(checkpoint)
    metrics = train(TrainConfig.load("interrupted/run.yaml"), resume=True)
    assert metrics["methods"] == ["da_faster", "strong_weak", "self_training", "subspace"]
    state = load_checkpoint(checkpoint)
    assert (saved_state["steps_done"], state["steps_done"]) == (6, 8)
    assert state["objective"].keys() == saved_state["objective"].keys()
    discriminator_keys = [key for key in state["objective"] if "discriminator" in key]
    assert discriminator_keys
    for key in discriminator_keys:
        # Two steps of Adam at a small learning rate; a new initialization would differ by more.
        torch.testing.assert_close(
            state["objective"][key], saved_state["objective"][key], atol=0.01, rtol=0
        )


def test_saved_subspace_run_is_known_to_have_aligned_the_classifier():
    """A study compares these settings before it reuses a run."""
    directory = RunDirectory(FIXTURES / "interrupted")
    changes = directory.describe_config_changes(TrainConfig.load(directory.config), ())
    assert changes == "ADAPT.SUBSPACE.LAYER was classifier and is now auto"

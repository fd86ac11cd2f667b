"""Pose regression: its datasets, losses and training runs."""

import csv
import json

import cv2
import numpy as np
import pytest
import torch

from vda.classification.deep.network import Network
from vda.data.samples.poses import read_training_set
from vda.errors import UserError
from vda.pose.config import TrainConfig
from vda.pose.model import load_pose_regressor
from vda.pose.objective import PoseBatchLoader, PoseObjective
from vda.pose.train import train

CONFIG = "configs/pose/rotated_digits.yaml"
ROWS = np.arange(24) % 12 + 2
POSES = 1000 + 10.0 * ROWS  # Far from standardized.
IMAGES = (200 * (abs(np.arange(16) - ROWS[:, None]) < 2)[..., None] + np.zeros(16)).astype(np.uint8)
NOISY_IMAGES = IMAGES + np.random.default_rng(0).integers(50, size=IMAGES.shape, dtype=np.uint8)


@pytest.fixture
def settings(tmp_path):
    np.savez(tmp_path / "source.npz", images=IMAGES, poses=POSES)
    np.savez(tmp_path / "labeled.npz", images=NOISY_IMAGES[:6], poses=POSES[:6] + 1)
    np.savez(tmp_path / "target.npz", images=NOISY_IMAGES[6:], poses=POSES[6:])
    return [
        *("DATASETS.TRAIN", tmp_path / "source.npz", "DATASETS.LABELED", tmp_path / "labeled.npz"),
        *("DATASETS.UNLABELED", tmp_path / "target.npz", "DATASETS.TEST", tmp_path / "target.npz"),
        *("MODEL.IMAGE_SIZE", 16, "MODEL.WIDTH", 16, "SOLVER.IMS_PER_BATCH", 12),
        *("SOLVER.MAX_ITER", 3, "OUTPUT_DIR", tmp_path / "run"),
    ]


def write_directory(directory, table):
    (directory / "left").mkdir(parents=True)
    for name, image in zip(("left/a.png", "b.png"), IMAGES, strict=False):
        cv2.imwrite(str(directory / name), image)
    if table:
        (directory / "poses.csv").write_text(table, "utf-8")
    return str(directory)


def test_trained_model_predicts_poses_in_original_units(run_cli, settings, tmp_path):
    arguments = "train", "--config-file", CONFIG, *settings, "SOLVER.MAX_ITER", 60
    assert run_cli(*arguments)[0] == 0
    predictions = load_pose_regressor(tmp_path / "run").predict(tmp_path / "target.npz")
    [scores] = json.loads((tmp_path / "run/metrics.json").read_text())["test"].values()
    error = abs(predictions[:, 0] - POSES[6:]).mean()
    assert scores["mean_absolute_error"] == {"pose_0": pytest.approx(error, rel=1e-3)}
    assert scores["constant_prediction_error"] == {"pose_0": pytest.approx(30)}
    assert error < 10

    directory = write_directory(tmp_path / "new", table=None)
    assert (
        run_cli(*arguments, "DATASETS.TRAIN", "", "DATASETS.TEST", directory, "--eval-only")[0] == 0
    )
    with (tmp_path / "run/evaluation/predictions.csv").open() as file:
        actual = {row["sample"]: float(row["pose_0"]) for row in csv.DictReader(file)}
    assert actual == pytest.approx({"left/a.png": POSES[0], "b.png": POSES[1]}, abs=15)


def test_predictions_depend_on_unlabeled_images_but_not_their_poses(settings, tmp_path):
    predictions = []
    for images, poses in (NOISY_IMAGES, POSES), (NOISY_IMAGES, -POSES), (IMAGES, POSES):
        np.savez(tmp_path / "target.npz", images=images, poses=poses)
        train(TrainConfig.load(CONFIG, settings), overwrite=True)
        predictions.append(load_pose_regressor(tmp_path / "run").predict(tmp_path / "source.npz"))
    assert (predictions[0] == predictions[1]).all()
    assert (predictions[0] != predictions[2]).any()


def test_pairwise_gradients_match_reference_losses(settings, tmp_path):
    config = TrainConfig.load(CONFIG, settings)
    source, labelled, target = (
        read_training_set(str(tmp_path / f"{name}.npz")) for name in ("source", "labeled", "target")
    )
    batch = PoseBatchLoader(source, labelled, target.samples, config, 12, rank=0)(pass_index=2)
    assert (batch.poses[:3] + 1 == batch.poses[6:]).all()  # The partners have the nearest poses.
    batch = batch._replace(poses=(batch.poses - 1050) / 30)
    torch.manual_seed(0)
    network = Network(config.model, 1)
    objective = PoseObjective(network, config)
    actual = sum(objective(batch, step=2).values())

    features = network.encoder(batch.images.permute(0, 3, 1, 2) / 255)
    errors = (network.classifier(features[:9]) - batch.poses) ** 2
    probabilities = objective.discriminator(features).sigmoid()
    confusion = -(probabilities.log() + (1 - probabilities).log()).mean() / 2
    attractions, repulsions = [], []
    for source_index, target_index in np.ndindex(3, 3):
        distance = (features[source_index] - features[6 + target_index]).norm() / 16**0.5
        if batch.poses[source_index] == batch.poses[target_index]:
            attractions.append(distance**2 / 2)
        else:
            repulsions.append((0.5 - distance).relu() ** 2 / 2)
    assert sum(repulsions) > 0
    contrastive = sum(attractions) / len(attractions) + sum(repulsions) / len(repulsions)
    network_loss = errors[:6].mean() + errors[6:].mean() + 0.1 * confusion + 0.3 * contrastive
    domain_loss = -((1 - probabilities[:6]).log().mean() + probabilities[6:].log().mean()) / 2
    for module, expected in (network, network_loss), (objective.discriminator, domain_loss):
        gradients = (
            torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
            for loss in (actual, expected)
        )
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_table_is_matched_by_file_and_column_name(tmp_path):
    table = "\ufeffFile;y;X\r\n./b.png;1,5;2\r\nabsent.png;0;0\r\nleft\\a.png;3;4\r\n"
    dataset = read_training_set(write_directory(tmp_path, table), names=["x", "y"])
    actual = dict(zip(dataset.samples.names, dataset.poses.tolist(), strict=True))
    assert actual == {"b.png": [2, 1.5], "left/a.png": [4, 3]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "sample b.png has no pose"),
        ("file,x\nb.png,1\n", "sample left/a.png has no pose"),
        ("file,x\nb.png,1\n./b.png,2\n", "poses.csv:3: sample ./b.png has more than one pose"),
        ("file,y,z\nb.png,1,2\nleft/a.png,3,4\n", "has a column of class labels"),
        ("file,x\nb.png,1\nleft/a.png,one\n", "poses.csv:3"),
    ],
)
def test_invalid_table_raises_user_error(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        read_training_set(write_directory(tmp_path, table))


@pytest.mark.parametrize(
    ("poses", "message"),
    [
        (POSES[1:], r"numbers of shape \(24,\) or \(24, P\), not \(23,\)"),
        (POSES * np.nan, "pose 0 has a value that is NaN"),
        (np.c_[POSES, POSES], "has 2 values a pose; expected 1"),
    ],
)
def test_invalid_array_raises_user_error(tmp_path, poses, message):
    np.savez(tmp_path / "images.npz", images=IMAGES, poses=poses)
    with pytest.raises(UserError, match=message):
        read_training_set(str(tmp_path / "images.npz"), names=["angle"])


def test_pairwise_requires_labeled_dataset():
    with pytest.raises(UserError, match="pairwise needs target images with poses"):
        TrainConfig.load(CONFIG, ["DATASETS.LABELED", ""])

"""Subspace alignment of a backbone stage and of box features."""

import copy
import json

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from tests.helpers.support import saved_weights, toy_config
from vda.classification import CORAL, SubspaceAlignment
from vda.data.batches import batch_images
from vda.data.classes import select_classes
from vda.data.formats import read_labelled, read_unlabelled
from vda.detection.detectors import load_detector
from vda.detection.methods.box_features import extract_box_features
from vda.detection.methods.stage_features import find_stage_readers, fold_affine_map
from vda.detection.methods.subspace import (
    SubspaceOptions,
    align_box_classifier,
    fit_target_to_source_map,
)
from vda.detection.pseudo_labels.target_views import TargetPredictions
from vda.detection.train import train
from vda.errors import UserError

COMPONENT_COUNT = 5


def compute_pca_basis(vectors):
    return np.linalg.svd(vectors - vectors.mean(0))[2][:COMPONENT_COUNT].T


def test_folded_classifier_matches_reference_implementation(trained_run, large_toy_data):
    source = read_labelled(large_toy_data / "clear/train/labels.json")
    source = select_classes(source, ["car", "person"]).subsample(24)
    target = read_unlabelled(large_toy_data / "clear/val/images").subsample(24)
    detector = load_detector(trained_run, precision="float32")
    source_boxes = extract_box_features(detector, source)
    target_boxes = extract_box_features(detector, target)

    # Align the source's car subspace to the target's.
    source_cars = source_boxes.vectors[(source_boxes.labels == 0) & (source_boxes.ious >= 0.7)]
    target_cars = target_boxes.vectors[target_boxes.scores[:, 0] >= 0.4]
    source_basis, target_basis = compute_pca_basis(source_cars), compute_pca_basis(target_cars)
    centred_source = source_boxes.vectors - source_cars.mean(0)
    aligned_source = centred_source @ source_basis @ source_basis.T @ target_basis

    # Fit an L2-regularized logistic regression on normalized features.
    mean = aligned_source.mean(0)
    rms_norm = np.sqrt(((aligned_source - mean) ** 2).sum(1).mean())
    signs = np.where(source_boxes.labels == 0, 1, -1)

    def compute_logits(weights, vectors):
        return (vectors - mean) / rms_norm @ weights[:-1] + weights[-1]

    def compute_loss(weights):
        margins = signs * compute_logits(weights, aligned_source)
        return np.logaddexp(0, -margins).sum() + weights[:-1] @ weights[:-1] / 20

    def project_target(vectors):
        return (vectors - target_cars.mean(0)) @ target_basis

    weights = minimize(compute_loss, np.zeros(COMPONENT_COUNT + 1)).x

    # Shift the bias so that the same number of target boxes passes the threshold.
    old_logits = np.log(target_boxes.scores[:, 0] / (1 - target_boxes.scores.sum(1)).clip(1e-9))
    new_logits = compute_logits(weights, project_target(target_boxes.vectors))
    weights[-1] += np.sort(old_logits)[-len(target_cars)] - np.sort(new_logits)[-len(target_cars)]

    options, aligner = SubspaceOptions(min_boxes=10), SubspaceAlignment(COMPONENT_COUNT)
    outcomes = align_box_classifier(detector, source, target, options, aligner)
    counts = {"source": len(source_cars), "target": len(target_cars)}
    assert outcomes["car"] == {"adapted": True, **counts}
    adapted_boxes = extract_box_features(detector, target)
    is_unsaturated = (adapted_boxes.scores.sum(1) < 0.99) & (adapted_boxes.scores[:, 0] > 1e-4)
    scores = adapted_boxes.scores[is_unsaturated]
    actual = np.log(scores[:, 0] / (1 - scores.sum(1)))
    expected = compute_logits(weights, project_target(adapted_boxes.vectors[is_unsaturated]))
    assert is_unsaturated.sum() > 50
    assert actual == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("aligner", ["sa", "coral", "tca"])
def test_trained_model_changes_only_in_box_classifier(trained_run, toy_data, tmp_path, aligner):
    settings = {
        "MODEL.WEIGHTS": trained_run,
        "ADAPT.SUBSPACE": f"{{ALIGNER: {aligner}, MIN_BOXES: 10, COMPONENTS: 8}}",
        "DATASETS.UNLABELED": toy_data / "clear/val/images",
        "DATASETS.TEST": toy_data / "clear/val/labels.json",
    }
    metrics = train(toy_config(toy_data, tmp_path, settings))
    before, after = saved_weights(trained_run), saved_weights(tmp_path)
    changed_layers = {key.split(".")[-2] for key in before if not before[key].equal(after[key])}
    assert changed_layers == {"cls_score"}
    assert metrics["steps"] == 0
    assert next(iter(metrics["test"].values()))["AP50"] > 50


def test_class_below_min_boxes_is_unchanged_and_reported(trained_run, toy_data, tmp_path):
    train(
        toy_config(
            toy_data, tmp_path, {"MODEL.WEIGHTS": trained_run, "ADAPT.SUBSPACE.MIN_BOXES": 9999}
        )
    )
    before, after = saved_weights(trained_run), saved_weights(tmp_path)
    assert all(before[key].equal(after[key]) for key in before)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert not metrics["box_classifier"]["car"]["adapted"]
    assert "car kept its classifier" in (tmp_path / "report.html").read_text()


def make_correlated_features(rng, scales=(3, 2, 1, 0.5)):
    return rng.normal(size=(4000, 4)) * scales @ np.linalg.qr(rng.normal(size=(4, 4)))[0]


def test_map_inverts_a_gain_and_offset_per_channel(monkeypatch):
    monkeypatch.setattr("vda.detection.methods.subspace.DEVIATION_OFFSET", 1e-9)
    source = make_correlated_features(np.random.default_rng(0))
    target = source * [0.2, 0.5, 1, 3] + [1, -2, 0, 5]
    matrix, offset = fit_target_to_source_map(SubspaceAlignment(2), source, target)
    assert target @ matrix + offset == pytest.approx(source, abs=1e-5)


def test_map_with_coral_gives_the_target_the_source_covariance(monkeypatch):
    monkeypatch.setattr("vda.detection.methods.subspace.RIDGE", 1e-9)
    rng = np.random.default_rng(0)
    source, target = make_correlated_features(rng), make_correlated_features(rng)
    matrix, _ = fit_target_to_source_map(CORAL(regularization=0), source, target)
    assert np.cov((target @ matrix).T) == pytest.approx(np.cov(source.T), abs=1e-4)


@pytest.mark.parametrize("name", ["detr", "rt_detr", "detectron2-fpn"])  # rt_detr has a ResNet-D
def test_folded_map_equals_mapping_the_stage_output(zoo, name):
    detector = zoo(name).load().eval()
    reference = copy.deepcopy(detector)
    readers = find_stage_readers(detector)
    channel_count, rng = readers[0].in_channels, np.random.default_rng(0)
    matrix = np.eye(channel_count) + rng.normal(0, 0.03, (channel_count, channel_count))
    offset = rng.normal(0, 0.3, channel_count)
    for reader in readers:
        fold_affine_map(reader, matrix, offset)

    weight, bias = torch.tensor(matrix.T[..., None, None]).float(), torch.tensor(offset).float()
    [stage] = [
        module for key, module in reference.named_modules() if key.endswith(("res3", "stages.1"))
    ]
    images = batch_images([torch.rand(3, 96, 96)])
    with torch.no_grad():
        original = torch.cat([level.flatten() for level in reference.encode(images).maps])
        stage.register_forward_hook(lambda _, __, output: torch.conv2d(output, weight, bias))
        actual, expected = (
            torch.cat([level.flatten() for level in model.encode(images).maps])
            for model in (detector, reference)
        )
    assert (actual - expected).norm() < 1e-3 * (original - expected).norm()


def test_backbone_layer_is_refused_without_a_resnet(zoo):
    with pytest.raises(UserError, match="needs a ResNet"):
        SubspaceOptions(layer="backbone").build(zoo("yolos").load())


@pytest.mark.parametrize("min_boxes", [10, 9999])
def test_backbone_layer_changes_the_readers_of_one_stage(zoo, toy_data, tmp_path, min_boxes):
    settings = {
        **zoo("detr").settings,
        "MODEL.KEEP_CLASSES": True,
        "ADAPT.SUBSPACE": f"{{MIN_BOXES: {min_boxes}, THRESHOLD: 0, COMPONENTS: 8}}",
        "ADAPT.SUBSPACE.LAYER": "backbone",
    }
    metrics = train(toy_config(toy_data, tmp_path, settings))
    before, after = zoo("detr").load().state_dict(), load_detector(tmp_path).state_dict()
    changed_keys = [key for key in before if not before[key].equal(after[key].cpu())]
    assert metrics["box_classifier"]["car"]["adapted"] == bool(changed_keys) == (min_boxes == 10)
    assert all(".stages.2.layers.0." in key for key in changed_keys)


@pytest.mark.parametrize(("stabilities", "layer"), [([5, 6], "backbone"), ([5, 4], "classifier")])
def test_backbone_alignment_is_kept_only_if_stability_rises(
    zoo, toy_data, tmp_path, monkeypatch, stabilities, layer
):
    monkeypatch.setattr(TargetPredictions, "compute_stability", lambda _: stabilities.pop(0) / 10)
    monkeypatch.setattr("vda.detection.methods.subspace.VIEW_IMAGE_COUNT", 1)
    settings = {
        **zoo("detr").settings,
        "MODEL.KEEP_CLASSES": True,
        "ADAPT.SUBSPACE": "{MIN_BOXES: 10, THRESHOLD: 0, COMPONENTS: 8}",
    }
    assert train(toy_config(toy_data, tmp_path, settings))["subspace_layer"] == layer
    before, after = zoo("detr").load().state_dict(), load_detector(tmp_path).state_dict()
    changed_keys = [key for key in before if not before[key].equal(after[key].cpu())]
    assert any(".stages." in key for key in changed_keys) == (layer == "backbone")

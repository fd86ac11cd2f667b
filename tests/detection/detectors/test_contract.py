"""The `Detector` contract, tested on every model in tests/helpers/zoo.py."""

import copy

import numpy as np
import pytest
import torch

from tests.helpers.support import (
    METHODS,
    assert_close_in_norm,
    random_batch,
    sample_first_candidates,
    toy_config,
)
from tests.helpers.zoo import (
    CLASSES,
    MODEL_FACTORIES,
    assert_same_boxes,
    get_output_ids,
    make_noise_image,
)
from vda.data.batches import IGNORE_LABEL, PADDING_LABEL, Targets
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import TwoStageDetector
from vda.detection.methods.box_features import get_log_odds, require_box_features, set_log_odds
from vda.detection.train import build_trainer
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine.acceleration import cuda_graphs
from vda.errors import UserError


@pytest.fixture(scope="module", params=MODEL_FACTORIES)
def zoo_model(request, zoo):
    return zoo(request.param)


@pytest.fixture(scope="module")
def cached_detector(zoo_model):
    """A detector that is cached between tests, which must not modify it."""
    return zoo_model.load()


@pytest.fixture
def detector(cached_detector):
    return copy.deepcopy(cached_detector)


def predict_output_ids(detector, image):
    [(boxes, labels, scores)] = detector.predict([image])
    return boxes, get_output_ids(detector, labels), scores


def compute_losses(detector, features, targets):
    torch.manual_seed(1)
    return torch.stack(list(detector.losses(features, targets).values()))


def test_detections_match_framework(zoo_model, cached_detector):
    assert cached_detector.classes == tuple(CLASSES)
    for image in make_noise_image(), make_noise_image(211, 83):
        assert_same_boxes(predict_output_ids(cached_detector, image), zoo_model.predict(image))


def test_prediction_is_independent_of_batch(cached_detector):
    image, other_images = (
        make_noise_image(),
        [make_noise_image(150, 198), make_noise_image()[::-1], make_noise_image(1, 1)],
    )
    [unbatched] = cached_detector.predict([image])
    _, _, batched, _ = cached_detector.predict([*other_images[:2], image, other_images[2]])
    assert (np.diff(unbatched.scores) <= 0).all()
    assert_same_boxes(batched, unbatched)


def test_saved_model_with_new_classes_predicts_identically(detector, tmp_path):
    detector.set_classes(["CAR", "tram", "person"])
    detector.save(tmp_path / "model")
    restored = load_detector(tmp_path / "model", "cpu", "float32")
    assert restored.classes == ("CAR", "tram", "person")
    actual, expected = (
        predict_output_ids(restored, make_noise_image()),
        predict_output_ids(detector, make_noise_image()),
    )
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, atol=1e-3)
    detector.save(tmp_path / "model")  # new weights for the same model
    restored.save(tmp_path / "model")


def test_keep_others_preserves_ids_and_weights(detector, cached_detector):
    detector.set_classes(["car", "person"], keep_others=True)
    assert detector.classes == ("car", "person")
    assert {*next(detector.predict([make_noise_image()])).labels} <= {0, 1}
    detector.set_active_classes()
    assert_same_boxes(
        predict_output_ids(detector, make_noise_image()),
        predict_output_ids(cached_detector, make_noise_image()),
        min_match_fraction=1,
    )
    detector.set_classes(["tram"], keep_others=True)
    detector.set_active_classes()
    assert detector.classes == (*CLASSES, "tram")
    assert (
        get_output_ids(detector, [0, 1, 2]).tolist()
        == get_output_ids(cached_detector, [0, 1, 2]).tolist()
    )


def test_inactive_class_is_not_trained_as_background(detector):
    detector.set_classes(["car", "person"], keep_others=True)
    images, targets = random_batch()
    empty_targets = targets._replace(labels=torch.full_like(targets.labels, PADDING_LABEL))
    compute_losses(detector, detector.train().encode(images), empty_targets).sum().backward()
    layer = next(
        layer for layer in detector.get_class_layers() if layer.module.weight.grad is not None
    )
    bias_gradients = layer.module.bias.grad.view(layer.anchors_per_cell, -1).sum(0)
    person, bus, car = bias_gradients[[detector.outputs.names.index(name) for name in CLASSES]]
    assert person > 0 and car > 0 and bus <= 0


def test_losses_are_linear_in_box_weights(detector):
    images, targets = random_batch()
    features = detector.train().encode(images)
    zero_weight, half_weight, full_weight = (
        compute_losses(detector, features, targets._replace(weights=targets.weights * weight))
        for weight in (0, 0.5, 1)
    )
    torch.testing.assert_close(half_weight, (zero_weight + full_weight) / 2)
    assert (full_weight > zero_weight).all()
    # Regression losses vanish, but background terms remain.
    assert zero_weight.eq(0).any() and zero_weight.gt(0).any()


def test_ignore_region_has_zero_loss(detector):
    features = detector.train().encode(random_batch()[0])
    covering_box = torch.tensor([-2e3, -2e3, 2e3, 2e3]).expand(2, 1, 4)
    as_background, as_ignored = (
        compute_losses(
            detector, features, Targets(covering_box, torch.full((2, 1), label), torch.ones(2, 1))
        )
        for label in (PADDING_LABEL, IGNORE_LABEL)
    )
    assert as_background.isfinite().all() and as_background.sum() > 0 and as_ignored.eq(0).all()


def test_feature_shapes_match_declared_sizes(detector):
    features = detector.encode(random_batch()[0])
    assert [level.shape[1] for level in features.maps] == detector.feature_channels
    assert [level.shape[3] for level in features.maps] == [
        128 // stride for stride in features.strides
    ]
    for count in 3, 500:
        objects = detector.object_features(features, count)
        assert objects.shape == (2, count, detector.box_feature_size) and objects.requires_grad


def test_freeze_stages_stops_after_requested_stride(zoo_model, detector):
    counts = []
    for stages in 0, 2, 3:
        detector.freeze_stages(stages)
        counts.append(sum(not weight.requires_grad for weight in detector.parameters()))
    if detector.model.__class__.__name__.startswith(("Yolos", "LwDetr", "RfDetr")):  # stride 16
        assert counts == [0, 0, 0]
    else:
        assert 0 == counts[0] < counts[1] < counts[2] < len(list(detector.parameters())) / 2


def test_training_step_works_with_all_methods(zoo_model, cached_detector, toy_data, tmp_path):
    teacher = {"ADAPT.MEAN_TEACHER": "{THRESHOLD: 0.02, IGNORE_THRESHOLD: 0.01}"}
    if isinstance(cached_detector, TwoStageDetector):
        teacher["ADAPT.MEAN_TEACHER.LABELS"] = "soft"
    settings = METHODS["da_faster"] | METHODS["strong_weak"] | METHODS["mmd"] | teacher
    settings |= {"ADAPT.BURN_IN": 0, "SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 2}
    config = toy_config(
        toy_data, tmp_path, settings | zoo_model.settings | {"INPUT.CROP": "[96, 128]"}
    )
    trainer = build_trainer(config, open_sources(config.datasets), open_targets(config, tmp_path))
    [values] = trainer.iterate_steps()
    assert all(value.isfinite() for value in values.values())
    assert values["mean_teacher/pseudo_labels_per_image"] > 0
    for method in "da_faster", "strong_weak", "discrepancy", "mean_teacher":
        assert sum(value for name, value in values.items() if f"loss/{method}" in name) > 0
    assert all(weight.isfinite().all() for weight in trainer.objective.parameters())


def test_soft_labels_are_rejected_for_one_stage_detector(zoo, toy_data, tmp_path):
    config = toy_config(toy_data, tmp_path, METHODS["soft_teacher"] | zoo("detr").settings)
    with pytest.raises(UserError, match="needs a two-stage detector"):
        build_trainer(config, open_sources(config.datasets), open_targets(config, tmp_path))


def test_bfloat16_autocast_returns_float32_outputs(detector):
    images, targets = random_batch(sizes=((64, 128), (64, 96)))
    with torch.autocast("cpu", torch.bfloat16):
        features = detector.train().encode(images)
        losses = compute_losses(detector, features, targets)
        detections = detector.detect(features)
    assert losses.isfinite().all()
    assert losses.dtype == detections.boxes.dtype == detections.scores.dtype == torch.float32


@pytest.mark.cuda
def test_cuda_detections_match_cpu(zoo_model, cached_detector, monkeypatch):
    # Both resize by the same formula. test_resize.py compares it with the host's libraries.
    monkeypatch.setattr("vda.data.resize.RESIZING_DEVICE_TYPES", {"cpu", "cuda"})
    monkeypatch.setenv(cuda_graphs.ENABLE_ENVIRONMENT_VARIABLE, "1")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    detector, expected = (
        zoo_model.load("cuda"),
        predict_output_ids(cached_detector, make_noise_image()),
    )
    for _ in range(2):  # eagerly, and then from graphs that were captured on another image
        actual = predict_output_ids(detector, make_noise_image())
        assert_same_boxes(
            actual, expected, box_tolerance=0.1, score_tolerance=1e-3, min_match_fraction=0.9
        )
        for _ in range(cuda_graphs.CAPTURE_WARMUP_CALLS):
            predict_output_ids(detector, make_noise_image()[::-1])


@pytest.mark.cuda
def test_cuda_graph_losses_and_gradients_match_eager_mode(zoo_model, monkeypatch):
    monkeypatch.setenv(cuda_graphs.ENABLE_ENVIRONMENT_VARIABLE, "1")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    sample_first_candidates(monkeypatch)
    detector = zoo_model.load("cuda").train()
    for module in detector.modules():  # dropout masks would differ between calls
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    batches = [[part.to(detector.device) for part in random_batch()] for _ in range(2)]

    def run_step(images, targets):
        detector.zero_grad()
        losses = compute_losses(detector, detector.encode(images), targets)
        losses.sum().backward()
        gradients = [
            parameter.grad.flatten()
            for parameter in detector.parameters()
            if parameter.grad is not None
        ]
        return losses.detach(), torch.cat(gradients)

    eager_results = run_step(*batches[0])
    for _ in range(cuda_graphs.CAPTURE_WARMUP_CALLS):
        run_step(*batches[1])
    assert bool(cuda_graphs.list_captured_graphs(detector.model)) == (
        zoo_model.framework != "transformers"
    )
    for replayed, expected in zip(run_step(*batches[0]), eager_results, strict=True):
        assert_close_in_norm(replayed, expected, 1e-3)


def test_set_log_odds_shifts_scores_linearly_in_box_features(detector):
    if not detector.has_box_features:
        with pytest.raises(UserError, match="needs features for each box"):
            require_box_features(detector, "this")
        return

    def compute_log_odds():
        with detector.prepare_inference_batch(make_noise_image()) as images:
            candidates = detector.predict_candidates(images)
        scores = candidates.scores[0].double()
        background = 1 - (scores[:, 1] if detector.background is None else scores.sum(1))
        return candidates, (scores[:, 1] / background).log().numpy()

    candidates, before = compute_log_odds()
    weight_change = np.random.default_rng(0).normal(0, 0.01, candidates.vectors.shape[2] + 1)
    set_log_odds(
        detector,
        candidates.classifier,
        1,
        get_log_odds(detector, candidates.classifier, 1) + weight_change,
    )
    new_candidates, after = compute_log_odds()
    # A two-stage transformer may tie the classifier to the layer that selects its queries.
    is_unchanged = (
        torch.isclose(new_candidates.vectors, candidates.vectors, atol=1e-5).all(2)[0].numpy()
    )
    expected = candidates.vectors[0].numpy() @ weight_change[:-1] + weight_change[-1]
    assert is_unchanged.any() and np.allclose(
        (after - before)[is_unchanged], expected[is_unchanged], atol=2e-3
    )

"""In float32, vda's boxes, losses and gradients equal those of Ultralytics."""

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from tests.detection.detectors.helpers import set_training_mode, unpad_images, unpad_targets
from tests.helpers import reference_models
from tests.helpers.support import assert_close_in_norm, random_batch
from tests.helpers.zoo import (
    YOLO_NAMES,
    assert_same_boxes,
    build_yolo,
    make_noise_image,
    require_ultralytics,
    save_yolo,
)
from vda.data.batches import IGNORE_LABEL, batch_images, batch_targets
from vda.data.resize import Resize
from vda.detection.detectors import load_detector


def make_ultralytics_batch(images, targets):
    """Return the `batch` of Ultralytics' loss, for images that pad to the same size."""
    canvas = torch.full_like(images.pixels, 114 / 255)
    canvas_size = torch.tensor(canvas.shape[:1:-1])
    rows = []
    for index, (image, (boxes, labels)) in enumerate(
        zip(unpad_images(images), unpad_targets(targets), strict=True)
    ):
        left, top = offset = (canvas_size - images.sizes[index].long()) // 2
        canvas[index, :, top : top + image.shape[1], left : left + image.shape[2]] = image
        boxes = box_convert((boxes + offset.repeat(2)) / canvas_size.repeat(2), "xyxy", "cxcywh")
        rows.append((torch.full_like(labels, index).float(), labels.float(), boxes))
    columns = map(torch.cat, zip(*rows, strict=True))
    return dict(zip(("batch_idx", "cls", "bboxes"), columns, strict=True), img=canvas.contiguous())


@pytest.mark.parametrize("name", YOLO_NAMES)
@pytest.mark.parametrize("sizes", [((96, 128), (96, 128)), ((75, 101), (91, 123))])
def test_losses_and_gradients_match(zoo, name, sizes):
    detector, reference = zoo(name).load().train(), set_training_mode(zoo(name).build_reference())
    images, _ = random_batch(sizes)
    # A large, a thin and a tiny box, and two that compete for anchors.
    boxes = [
        [[2, 3, 97, 70], [40, 30, 44, 62], [70, 9, 75, 13]],
        [[20, 12, 90, 70], [25, 9, 99, 75]],
    ]
    labels = [[0, 2, 1], [1, 2]]
    targets = batch_targets([*map(torch.Tensor, boxes)], [*map(torch.tensor, labels)])

    losses = torch.stack([*detector.losses(detector.encode(images), targets).values()])
    expected = reference.loss(make_ultralytics_batch(images, targets))[0] / len(sizes)
    assert (expected > 0).all()
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-6)
    losses.sum().backward()
    expected.sum().backward()
    gradients = [
        (parameter.grad.flatten(), reference.get_parameter(key).grad.flatten())
        for key, parameter in detector.model.named_parameters()
    ]
    assert_close_in_norm(*map(torch.cat, zip(*gradients, strict=True)), 1e-3)


@pytest.mark.parametrize("name", YOLO_NAMES)
def test_detections_match_at_odd_sizes(zoo, name):
    detector = zoo(name).load()
    for image in make_noise_image(97, 333), make_noise_image(59, 47):
        [prediction] = detector.predict([image])
        assert_same_boxes(prediction, zoo(name).predict(image), min_match_fraction=0.98)


def test_letterbox_matches_on_every_code_path():
    require_ultralytics()
    from ultralytics.data.augment import LetterBox

    from vda.detection.detectors.ultralytics import letterbox

    generator = np.random.default_rng(0)
    for height, width in [(1, 1), (5, 320), (160, 96), *generator.integers(2, 400, (40, 2))]:
        image = generator.integers(256, size=(height, width, 3), dtype=np.uint8)
        expected = LetterBox((96, 160), auto=True)(image=image)
        resize = Resize(min_size=90, max_size=160, rule="ultralytics")
        images = batch_images([resize(image, torch.device("cpu"))])
        offsets = letterbox.compute_offsets(images.sizes, 32)
        resized = resize.stage_image(image, torch.device("cpu")).pixels.permute(2, 0, 1)
        for pixels in (
            letterbox.build_planar_letterbox([resized], offsets, 32),
            letterbox.apply_letterbox(images, offsets),
            letterbox._shift_without_synchronizing(*images, offsets),
        ):
            np.testing.assert_array_equal((255 * pixels[0]).round().permute(1, 2, 0), expected)


@pytest.mark.parametrize(
    "name", ["yolo11-seg", "yolo26-seg", "yolov8-pose", "yolo26-pose", "yolov8-p6"]
)
def test_boxes_of_other_models_match(name, tmp_path):
    model = build_yolo(name)
    if name.endswith("seg"):  # Ultralytics drops a box whose mask is empty
        for tower in model.model[-1].cv4:
            tower[-1].bias.data.fill_(10)
    path = save_yolo(model, tmp_path / "best.pt")
    [prediction] = load_detector(path, "cpu", "float32").predict([make_noise_image()])
    assert_same_boxes(prediction, reference_models.ultralytics(path, make_noise_image()))


@pytest.mark.parametrize("name", YOLO_NAMES)
def test_sparse_box_towers_match_dense_ones(zoo, name):
    network = zoo(name).load().model
    with torch.no_grad():
        feature_maps = network(torch.rand(2, 3, 96, 128))
        [dense_outputs] = network.run_box_towers(*feature_maps)
        for count in 0, 12, dense_outputs.shape[1]:
            indices = torch.randperm(dense_outputs.shape[1])[:count]
            indices[:3] = torch.tensor([0, 191, 251])[:count]  # corners, which read zero padding
            actual = network.run_box_towers_at([level[1] for level in feature_maps], indices)
            torch.testing.assert_close(actual, dense_outputs[1, indices], rtol=1e-4, atol=1e-4)


def test_cpu_predictions_match_the_dense_path_and_ignore_the_batch(zoo, monkeypatch):
    monkeypatch.setenv("VDA_ONNX_RUNTIME", "0")
    detector = zoo("yolo11").load()
    images = [make_noise_image(), make_noise_image(150, 190)[::-1], make_noise_image(150, 230)]

    batched = list(detector.predict(images))

    for image, prediction in zip(images, batched, strict=True):
        np.testing.assert_equal(tuple(prediction), tuple(*detector.predict([image])))
        with detector.prepare_inference_batch(image) as batch:
            [dense] = detector.predict_from_features(detector.encode(batch), [image.shape[1::-1]])
        assert_same_boxes(prediction, dense, min_match_fraction=1)


def test_image_without_candidates_has_an_empty_prediction(zoo):
    detector = zoo("yolov8").load()
    for layer in detector.get_class_layers():
        layer.module.bias.data.fill_(-1e4)
    [prediction] = detector.predict([make_noise_image()])
    assert [field.shape for field in prediction] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize("name", ["yolov8", "yolo26"])
def test_empty_box_gives_finite_gradients(zoo, name):
    detector = zoo(name).load().train()
    images, targets = random_batch()
    targets.boxes[0, 0] = 4  # a point in the first cell
    sum(detector.losses(detector.encode(images), targets).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())


def test_ignore_region_removes_only_background_terms(zoo):
    detector = zoo("yolo11").load().train()
    images, targets = random_batch(ignore=True)
    features = detector.encode(images)
    ignored = detector.losses(features, targets)
    labels = targets.labels.where(targets.labels != IGNORE_LABEL, -1)
    omitted = detector.losses(features, targets._replace(labels=labels))
    assert 0.8 * omitted["class"] < ignored["class"] < omitted["class"]
    assert ignored["box"] == omitted["box"] > 0

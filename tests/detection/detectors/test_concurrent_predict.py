"""`Detector.predict` as a server calls it: in batches, and from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers.support import tiny_detector
from tests.helpers.zoo import assert_same_boxes, make_noise_image
from vda.data import resize
from vda.engine.acceleration import cuda_graphs

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize("name", ["yolo11", "rt_detr", "detectron2-fpn"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_concurrent_batches_match_sequential_ones(zoo, name, device, monkeypatch):
    monkeypatch.setattr(resize, "RESIZING_DEVICE_TYPES", {device})
    monkeypatch.setenv("VDA_ONNX_RUNTIME", "0")
    detector, image = zoo(name).load(device).train(), make_noise_image()
    batches = [[image, image[::-1]], [image[:, ::-1], make_noise_image(211, 83)]]

    def predict_batch(images):
        return list(detector.predict(images))

    expected_batches = list(map(predict_batch, batches))
    with ThreadPoolExecutor(2) as executor:
        actual_batches = list(executor.map(predict_batch, batches))

    assert detector.training
    for actual, expected in zip(actual_batches, expected_batches, strict=True):
        for pair in zip(actual, expected, strict=True):
            assert_same_boxes(*pair)


def test_training_mode_returns_only_after_the_last_thread():
    detector = tiny_detector().train()
    view, image = detector.share_weights(), make_noise_image()
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_inference_mode():
        with view.prepare_inference_batch(image):
            has_entered.set()
            assert may_exit.wait(TIMEOUT_SECONDS)
            return view.model.training

    with ThreadPoolExecutor(1) as executor:
        with detector.prepare_inference_batch(image):
            was_training = executor.submit(hold_inference_mode)
            assert has_entered.wait(TIMEOUT_SECONDS)
        may_exit.set()

    assert was_training.result() is False
    assert all(module.training for module in [view, *detector.modules()])


@pytest.mark.parametrize("device_types", [set(), {"cpu"}])
def test_caller_may_reuse_its_image_buffer(device_types, monkeypatch):
    monkeypatch.setattr(resize, "RESIZING_DEVICE_TYPES", device_types)
    detector, images = tiny_detector(), [make_noise_image(), make_noise_image()[::-1]]
    buffer = np.empty_like(images[0])

    def fill_buffer(image):
        buffer[:] = image
        return buffer

    first, second = map(tuple, detector.predict(map(fill_buffer, images)))

    np.testing.assert_equal([first, second], list(map(tuple, detector.predict(images))))
    assert not np.array_equal(first[2], second[2])


def test_graphs_are_captured_only_while_the_main_thread_is_alone(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_registered_threads", set())
    assert cuda_graphs._can_capture()
    with ThreadPoolExecutor(1) as executor:
        assert not executor.submit(cuda_graphs._can_capture).result()
        executor.submit(list, tiny_detector().predict([])).result()
        assert not cuda_graphs._can_capture()
    assert cuda_graphs._can_capture()


def test_feature_maps_exclude_those_of_another_thread(zoo):
    detector, image = zoo("rt_detr").load(), make_noise_image()

    def predict_in_another_thread(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as executor:
            executor.submit(list, detector.predict([image])).result()

    hook = detector.model.register_forward_pre_hook(predict_in_another_thread)
    with detector.prepare_inference_batch(image) as batch:
        assert len(detector.encode(batch).maps) == len(detector.strides)

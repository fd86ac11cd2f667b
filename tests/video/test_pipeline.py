"""`CameraPipeline` with ignored regions and with a GPU's batch sizes."""

import numpy as np
import pytest

from tests.helpers.cameras import (
    FRAMES,
    STATIC_BOX,
    THRESHOLDS,
    make_prediction,
    predict_moving_box,
    render_dark_box,
)
from vda.data.batches import IGNORE_LABEL
from vda.data.frames import Frame
from vda.data.regions import IgnoredRegions
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.engine.device import Runtime
from vda.video import pipeline as pipeline_module
from vda.video.compute_budget import run_to_completion
from vda.video.config import CameraOptions
from vda.video.input_adaptation import IDENTITY
from vda.video.pipeline import CameraPipeline

DARK_BOX_FRAMES = [Frame(number, number / 10, render_dark_box(number)) for number in range(1, 13)]
IMAGES = [frame.picture for frame in DARK_BOX_FRAMES]


def create_pipeline(model, regions=None):
    return CameraPipeline(
        load_detector(model, "cpu"), CameraOptions(), Runtime.choose("cpu"), 0.01, regions=regions
    )


def create_regions(x1, y1, x2, y2, frame_size):
    return IgnoredRegions([((x1, y1), (x2, y1), (x2, y2), (x1, y2))], frame_size)


def test_batches_change_no_prediction_score_or_step(stub_model, monkeypatch):
    predict, batch_sizes = Detector.predict, []

    def record_batch_size(detector, images):
        batch_sizes.append(len(images))
        return predict(detector, images)

    def run_stages():
        batch_sizes.clear()
        pipeline, steps = create_pipeline(stub_model), []
        scores = run_to_completion(pipeline.search_input(IMAGES, 100), lambda: steps.append(0))
        views = [pipeline.create_view(adaptation, IMAGES) for adaptation in [*scores][:2]]
        task = pipeline.run_teachers([(views[0], True), (views[1], False)], DARK_BOX_FRAMES)
        predictions = run_to_completion(task, lambda: steps.append(1))
        return scores, [prediction.to_lists() for prediction in predictions], steps

    monkeypatch.setattr(Detector, "predict", record_batch_size)
    expected = run_stages()
    assert set(batch_sizes) == {1} and len(expected[0]) > 2
    monkeypatch.setattr(pipeline_module, "get_inference_batch_size", lambda _: 5)
    assert run_stages() == expected and batch_sizes[-6:] == [5, 5, 5, 5, 2, 2]


def test_regions_remove_detections_from_search_teacher_and_validation(stub_model):
    # In pixels of a frame twice as large. It covers over half of the box up to frame 5.
    pipeline = create_pipeline(stub_model, create_regions(0, 0, 30, 96, (256, 96)))
    passes = [(pipeline.create_view(IDENTITY, IMAGES), True)]
    for task in (
        pipeline.run_teachers(passes, DARK_BOX_FRAMES),
        pipeline.predict(pipeline.original, DARK_BOX_FRAMES, flipped=True),
    ):
        assert [len(row.boxes) for row in run_to_completion(task)] == [0] * 5 + [1] * 7
    assert run_to_completion(pipeline.search_input(IMAGES[:5], 0)) == {IDENTITY: 0}
    assert run_to_completion(pipeline.search_input(IMAGES[5:], 0))[IDENTITY] > 0


@pytest.mark.parametrize("has_detections", [True, False])
def test_regions_are_ignored_in_training(untrained_model, has_detections):
    region = [260, 60, 300, 120]
    pipeline = create_pipeline(untrained_model, create_regions(*region, (300, 120)))
    predictions = predict_moving_box(extra=(STATIC_BOX, 0.95))
    if not has_detections:
        predictions = dict.fromkeys(predictions, make_prediction())
    frames = pipeline.generate_pseudo_labels(FRAMES, predictions, 10, THRESHOLDS)
    assert len(frames) == len(FRAMES)
    for frame in frames:
        assert frame.labels.tolist() == [0] * has_detections + [IGNORE_LABEL]
        np.testing.assert_allclose(frame.boxes[-1], region, atol=1e-3)

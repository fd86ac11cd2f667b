"""The statistics that a study reports: AP by size, bootstrap intervals and error types."""

import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from vda.data.dataset import DatasetBuilder
from vda.data.formats.coco import serialize_dataset
from vda.evaluation.coco_ap import AREA_RANGES, count_error_types, match_detections
from vda.evaluation.comparison import compare_runs


def make_scenes(seed, image_count=30, recall=0.8):
    """Return ground truth with crowd regions, equal for every `seed`, and noisy detections."""
    scene_rng, detection_rng = np.random.default_rng(99), np.random.default_rng(seed)
    ground_truth, detections = DatasetBuilder("set", ["a"]), DatasetBuilder("set", ["a"])
    for image_index in range(image_count):
        for builder in ground_truth, detections:
            builder.add_image(f"{image_index:03}", (400, 400))
        for _ in range(scene_rng.integers(6)):
            corner = scene_rng.uniform(0, 200, 2)
            size = scene_rng.uniform(10, 160) * scene_rng.uniform(0.8, 1.2, 2)
            box = np.concatenate([corner, corner + size])
            ground_truth.add_box(image_index, "a", box, ignored=scene_rng.random() < 0.15)
            detection_count = 2 if detection_rng.random() < recall else 0
            for _ in range(detection_count):
                noisy_box = box + detection_rng.normal(0, 0.1, 4) * size.min()
                detections.add_box(image_index, "a", noisy_box, score=detection_rng.random())
    return ground_truth.build(), detections.build()


def compute_pycocotools_precisions(ground_truth, detections):
    """Return the precisions with shape (IoU thresholds, recall thresholds, area ranges)."""

    def convert_to_coco(dataset):
        coco = COCO()
        coco.dataset = json.loads(serialize_dataset(dataset))
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(convert_to_coco(ground_truth), convert_to_coco(detections), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator.eval["precision"][:, :, 0, :, -1]


@pytest.mark.parametrize("seed", range(3))
def test_precisions_match_pycocotools_for_every_area_range(seed):
    ground_truth, detections = make_scenes(seed)
    expected = compute_pycocotools_precisions(ground_truth, detections)
    for index, area_range in enumerate([(0, np.inf), *AREA_RANGES.values()]):
        matches = match_detections(ground_truth, detections, "a", area_range=area_range)
        assert matches.compute_precisions() == pytest.approx(expected[..., index])


def test_bootstrap_sample_matches_dataset_of_repeated_images():
    repeat_counts = np.random.default_rng(0).integers(3, size=30)

    def repeat_images(dataset):
        builder = DatasetBuilder("copies", ["a"])
        for new_index, old_index in enumerate(np.repeat(range(30), repeat_counts)):
            record = dataset[old_index]
            image_index = builder.add_image(f"{new_index:03}", (400, 400))
            builder.add_boxes(
                image_index, record.labels, record.boxes, record.ignored, record.scores
            )
        return builder.build()

    expected = compute_pycocotools_precisions(*map(repeat_images, make_scenes(0)))[..., 0]
    actual = match_detections(*make_scenes(0), "a").compute_precisions(repeat_counts)
    assert actual == pytest.approx(expected)


def test_error_types_are_counted():
    ground_truth, detections = DatasetBuilder("set", ["a", "b"]), DatasetBuilder("set", ["a", "b"])
    for builder in ground_truth, detections:
        builder.add_image("one", (999, 99))
    for left, name in (0, "a"), (100, "b"), (200, "a"):
        ground_truth.add_box(0, name, (left, 0, left + 50, 50))
    for left, score in (0, 0.9), (2, 0.8), (100, 0.9), (230, 0.9), (500, 0.9), (600, 0.4):
        detections.add_box(0, "a", (left, 0, left + 50, 50), score=score)
    expected = dict.fromkeys(["right", "twice", "wrong class", "badly placed", "nothing"], 1)
    actual = count_error_types(ground_truth.build(), detections.build(), ["a", "b"])
    assert actual == expected | {"missed": 2}


def test_comparison_reports_gains_intervals_and_verdicts():
    ground_truth, _ = make_scenes(0, 60)
    recalls = {"baseline": 0.5, "same": 0.5, "worse": 0.15, "better": 0.8, "oracle": 1}
    detections = {
        name: [make_scenes(seed, 60, recall)[1] for seed in (0, 1)]
        for name, recall in recalls.items()
    }
    rows = compare_runs(ground_truth, detections, ["a"], "baseline", "oracle")
    verdicts = [rows[name]["verdict"] for name in ("same", "worse", "better")]
    assert verdicts == ["no change", "hurts", "helps"]

    baseline, better, oracle = (rows[name]["AP50"] for name in ("baseline", "better", "oracle"))
    precisions = [
        compute_pycocotools_precisions(ground_truth, run)[0, :, 0] for run in detections["baseline"]
    ]
    assert baseline["mean"] == pytest.approx(100 * np.mean(precisions), abs=0.01)
    assert baseline["low"] < baseline["mean"] < baseline["high"]
    gap_fraction = (better["mean"] - baseline["mean"]) / (oracle["mean"] - baseline["mean"])
    assert rows["better"]["gap_closed"]["mean"] == pytest.approx(100 * gap_fraction, abs=0.1)

    rows_without_gap = compare_runs(ground_truth, detections, ["a"], "baseline", "same")
    assert rows_without_gap["better"]["gap_closed"] is None

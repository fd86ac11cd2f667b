"""`evaluate` as a whole, against pycocotools and an independent scorer."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.evaluation.scenes import LabelledObject, generate_crowded_scenes, write_scenes
from tests.helpers.layouts import write_lines
from tests.helpers.support import SHARED
from vda.data.convert import convert
from vda.data.formats import read_labelled
from vda.errors import UserError
from vda.evaluation.average_precision import METRICS, evaluate, format_metrics_table


def run_pycocotools(labels, results):
    """Return AP, AP50 and AP75 in percent, for a `labels` file and a COCO `results` list."""
    ground_truth = COCO(str(labels))
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return 100 * evaluator.stats[:3]


def test_ap_of_trained_model_matches_pycocotools(trained_run, large_toy_data):
    labels, detections = large_toy_data / "clear/val/labels.json", trained_run / "detections.json"
    expected = run_pycocotools(labels, json.loads(detections.read_text())["annotations"])
    metrics = evaluate(labels, detections)
    actual = [metrics["AP"], metrics["AP50"], metrics["AP75"]]
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_conversion_to_coco_preserves_metrics_and_matches_pycocotools(tmp_path):
    kitti_labels, kitti_detections = write_scenes(generate_crowded_scenes(3), tmp_path)
    coco_labels = convert(kitti_labels, tmp_path / "labels.json")
    expected = evaluate(kitti_labels, kitti_detections, metrics=list(METRICS))
    assert evaluate(coco_labels, kitti_detections, metrics=list(METRICS)) == expected

    class_names, detections = read_labelled(coco_labels).classes, read_labelled(kitti_detections)
    columns = detections.image_indices, detections.labels, detections.boxes, detections.scores
    results = [
        {
            "image_id": int(image_index) + 1,
            "category_id": class_names.index(detections.classes[label]) + 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for image_index, label, (x1, y1, x2, y2), score in zip(*columns, strict=True)
    ]
    results_path = write_lines(tmp_path / "results.json", json.dumps(results))
    expected = run_pycocotools(coco_labels, str(results_path))[:2]
    metrics = evaluate(coco_labels, results_path)
    assert [metrics["AP"], metrics["AP50"]] == pytest.approx(expected, abs=0.006)
    with pytest.raises(UserError, match="ids mean nothing"):
        evaluate(kitti_labels, results_path)


def test_empty_detections_give_zero_ap_and_empty_kitti_level_is_undefined(tmp_path):
    kitti_labels, _ = write_scenes([([LabelledObject("Car", (0, 0, 30, 30))], [])], tmp_path)
    labels = convert(kitti_labels, tmp_path / "labels.json")
    metrics = evaluate(labels, write_lines(tmp_path / "empty.json", "[]"), metrics=list(METRICS))
    assert format_metrics_table(metrics).split()[-8:] == [*["0.0"] * 5, "-", "0.0", "0.0"]
    with pytest.raises(UserError, match="among 'coco', 'voc'"):
        evaluate(labels, labels, metrics=["pascal"])


@pytest.mark.parametrize(("camera", "size"), [("mot16-09", "960x540"), ("kitti-0000", "1242x374")])
def test_ap_on_real_video_matches_independent_scorer(shared_data, tmp_path, camera, size):
    labels, detections = shared_data / "cameras" / camera / "gt.txt", tmp_path / "detections.txt"
    # Turn the labels into detections: jitter the boxes, remove the ids and assign random scores.
    rng, rows = np.random.default_rng(0), np.loadtxt(labels, delimiter=",")
    rows[:, 2:4] += rng.normal(0, 0.12, (len(rows), 2)) * rows[:, 4:6]
    rows[:, 1], rows[:, 6], rows[:, 7:] = -1, rng.random(len(rows)), (1, -1)
    np.savetxt(detections, rows, "%g", ",")
    command = SHARED / "tools/score.py", labels, detections, "--size", size, "--frames", "20:150:3"
    expected = json.loads(subprocess.check_output([sys.executable, *command]))
    metrics = evaluate(labels, detections, frames=range(20, 151, 3))
    assert [metrics["AP50"], metrics["AP"]] == pytest.approx([*expected.values()], abs=0.06)

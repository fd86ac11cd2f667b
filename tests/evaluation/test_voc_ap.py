"""Pascal VOC's AP, against detectron2 and a worked example."""

import pytest

from tests.evaluation.scenes import Detection, LabelledObject, generate_crowded_scenes, write_scenes
from tests.helpers.layouts import write_lines
from vda.evaluation.average_precision import evaluate, format_metrics_table


def test_voc_ap_matches_detectron2(tmp_path):
    reference = pytest.importorskip("detectron2.evaluation.pascal_voc_evaluation")
    scenes = generate_crowded_scenes(2)
    car_rows = []
    for index, (objects, detections) in enumerate(scenes):
        xml = [
            f"<object><name>{name}</name><pose/><truncated>0</truncated>"
            f"<difficult>{int(occlusion > 1)}</difficult><bndbox><xmin>{x1 + 1}</xmin>"
            f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for name, (x1, y1, x2, y2), _, occlusion in objects
            if name != "DontCare"  # the reference has no ignore regions
        ]
        write_lines(
            tmp_path / f"voc/Annotations/{index:06}.xml", "<annotation>", *xml, "</annotation>"
        )
        car_rows += [
            f"{index:06} {score} {x1 + 1} {y1 + 1} {x2} {y2}"
            for name, (x1, y1, x2, y2), score in detections
            if name == "Car"
        ]
    reference_paths = (
        write_lines(tmp_path / "cars.txt", *car_rows),
        tmp_path / "voc/Annotations/{}.xml",
        write_lines(tmp_path / "all.txt", *(f"{index:06}" for index in range(len(scenes)))),
    )
    _, detections_path = write_scenes(scenes, tmp_path)
    metrics = evaluate(tmp_path / "voc", detections_path, metrics=["voc", "voc07"])
    for key, use_07_metric in ("VOC_AP50", False), ("VOC07_AP50", True):
        _, _, ap = reference.voc_eval(*map(str, reference_paths), "Car", 0.5, use_07_metric)
        assert metrics["classes"]["Car"][key] == pytest.approx(100 * ap, abs=0.006) and ap > 0.1


def test_voc_ap_matches_worked_example(tmp_path):
    cars = (0, 0, 50, 50), (60, 0, 99, 50), (0, 60, 50, 99)
    objects = [LabelledObject("Car", box) for box in cars]
    objects.append(LabelledObject("DontCare", (60, 60, 160, 160)))
    # True positive, ignored, duplicate, true positive: precision is 1 up to recall 1/3, and 2/3 up
    # to recall 2/3.
    boxes = cars[0], (70, 70, 80, 80), cars[0], cars[1]
    detections = [Detection("Car", box, 0.9 - rank / 10) for rank, box in enumerate(boxes)]
    metrics = evaluate(*write_scenes([(objects, detections)], tmp_path), metrics=["voc", "voc07"])
    table = [line.split() for line in format_metrics_table(metrics).splitlines()]
    assert table == [["class", "VOC_AP50", "VOC07_AP50"], ["Car", "55.6", "54.5"]]

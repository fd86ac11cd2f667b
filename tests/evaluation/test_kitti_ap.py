"""KITTI's AP40, against a direct implementation of the benchmark's rules."""

import numpy as np
import pytest

from tests.evaluation.scenes import generate_crowded_scenes, write_scenes
from vda.evaluation.average_precision import evaluate

# For each level: the minimum height and the maximum truncation.
LEVELS = {"easy": (40, 0.15), "moderate": (25, 0.3), "hard": (25, 0.5)}


def compute_overlap(first, second, use_ioa=False):
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    first_area, second_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    intersection = width * height
    return intersection / (first_area if use_ioa else first_area + second_area - intersection)


def compute_reference_ap(scenes, class_name, level):
    """Compute AP40 in percent, one image and one score threshold at a time."""
    min_iou, neutral_class = (0.7, "Van") if class_name == "Car" else (0.5, "Person_sitting")
    min_height, max_truncation = LEVELS[level]
    max_occlusion = list(LEVELS).index(level)

    def is_valid(label):
        return (
            label.name == class_name
            and label.box[3] - label.box[1] > min_height
            and label.truncation <= max_truncation
            and label.occlusion <= max_occlusion
        )

    def is_large(detection):
        return detection.box[3] - detection.box[1] >= min_height

    def match_image(objects, detections, min_score=None):
        """Return the true and the false positives. Without `min_score`, match by score."""
        unmatched = [
            detection
            for detection in detections
            if (detection.name == class_name or not is_large(detection))
            and detection.score >= (min_score or 0)
        ]
        true_positives = []
        for label in objects:
            candidates = [d for d in unmatched if compute_overlap(d.box, label.box) > min_iou]
            if label.name not in (class_name, neutral_class) or not candidates:
                continue
            priorities = [
                (is_large(d), compute_overlap(d.box, label.box)) if min_score else d.score
                for d in candidates
            ]
            best = candidates[priorities.index(max(priorities))]
            unmatched.remove(best)
            if is_valid(label) and is_large(best):
                true_positives.append(best)
        regions = [label.box for label in objects if label.name == "DontCare"]
        false_positives = [
            detection
            for detection in filter(is_large, unmatched)
            if all(compute_overlap(detection.box, box, use_ioa=True) <= min_iou for box in regions)
        ]
        return true_positives, false_positives

    object_count = sum(is_valid(label) for objects, _ in scenes for label in objects)
    scores = [detection.score for scene in scenes for detection in match_image(*scene)[0]]
    precisions, target_recall = [], 0
    for count, score in enumerate(sorted(scores, reverse=True), 1):
        recall, next_recall = count / object_count, (count + 1) / object_count
        if count == len(scores) or next_recall - target_recall >= target_recall - recall:
            counts = [[*map(len, match_image(*scene, score))] for scene in scenes]
            true_count, false_count = np.sum(counts, 0)
            precisions.append(true_count / (true_count + false_count))
            target_recall += 1 / 40
    return 100 * sum(max(precisions[index:]) for index in range(1, len(precisions))) / 40


@pytest.mark.parametrize("seed", [0, 1])
def test_kitti_ap_matches_reference_implementation(seed, tmp_path):
    scenes = generate_crowded_scenes(seed)
    metrics = evaluate(*write_scenes(scenes, tmp_path), metrics=["kitti"])["classes"]
    for class_name in "Car", "Pedestrian":
        expected = [compute_reference_ap(scenes, class_name, level) for level in LEVELS]
        actual = [metrics[class_name][f"KITTI_AP40_{level}"] for level in LEVELS]
        assert actual == pytest.approx(expected, abs=0.006) and expected[2] > 2

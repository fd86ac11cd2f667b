"""Synthetic KITTI-format labels and detections for the tests of AP."""

from typing import NamedTuple

import numpy as np

from tests.helpers.layouts import format_kitti_row, write_lines

OBJECT_CLASSES = "Car", "Car", "Car", "Van", "Pedestrian", "Person_sitting", "Truck", "DontCare"
DETECTED_CLASSES = "Car", "Pedestrian"


class LabelledObject(NamedTuple):
    name: str
    box: list
    truncation: float = 0
    occlusion: int = 0


class Detection(NamedTuple):
    name: str
    box: list
    score: float


def generate_crowded_scenes(seed, image_count=60):
    """Return (objects, detections) for each image, with two jittered detections per object."""
    rng = np.random.default_rng(seed)
    scenes = []
    for _ in range(image_count):
        corners = rng.integers(10, 26, (rng.integers(9), 2))
        boxes = np.hstack([corners, corners + rng.integers(22, 60, corners.shape)])
        objects = [
            LabelledObject(
                name=str(rng.choice(OBJECT_CLASSES)),
                box=box,
                truncation=rng.choice([0, 0, 0.15, 0.3, 0.6]),
                occlusion=rng.choice([0, 0, 1, 2, 3]),
            )
            for box in boxes.tolist()
        ]
        jittered_boxes = np.repeat(boxes, 2, 0) + rng.integers(-4, 5, (2 * len(boxes), 4))
        detections = [
            Detection(str(rng.choice(DETECTED_CLASSES)), box, rng.random())
            for box in jittered_boxes.tolist()
        ]
        scenes.append((objects, detections))
    return scenes


def write_scenes(scenes, root):
    """Write `scenes` in KITTI format, and return the directories of labels and detections."""
    for index, (objects, detections) in enumerate(scenes):
        rows = [format_kitti_row(box, name, *visibility) for name, box, *visibility in objects]
        write_lines(root / f"ground_truth/label_2/{index:06}.txt", *rows)
        rows = [f"{format_kitti_row(box, name)} {score}" for name, box, score in detections]
        write_lines(root / f"detections/label_2/{index:06}.txt", *rows)
    return root / "ground_truth", root / "detections"

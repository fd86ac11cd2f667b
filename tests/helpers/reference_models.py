"""Runs a model in its original framework, as a user without vda would.

Each function is named after a value of `Detector.framework`, takes an exported directory and an
(H, W, 3) uint8 RGB image, and returns (boxes, labels, scores).

As a script, it blocks the import of vda and prints those results as JSON:

    reference_models.py IMAGE.npy FRAMEWORK DIRECTORY [FRAMEWORK DIRECTORY]...
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

TRANSFORMERS_SCORE_THRESHOLD = 0.01  # the same as vda's
ULTRALYTICS_SCORE_THRESHOLD = 0.01  # likewise


def detectron2(directory, image):
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    config = get_cfg()
    config.merge_from_file(str(directory / "config.yaml"))
    config.MODEL.DEVICE = "cpu"
    bgr_image = image[..., ::-1].copy()
    instances = DefaultPredictor(config)(bgr_image)["instances"]
    return instances.pred_boxes.tensor, instances.pred_classes, instances.scores


def torchvision(directory, image):
    model = torch.hub.load(str(directory), "detector", source="local")
    return run_torchvision_model(model, image)


@torch.no_grad()
def transformers(directory, image):
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    processor = AutoImageProcessor.from_pretrained(directory)
    model, loading_info = AutoModelForObjectDetection.from_pretrained(
        directory, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    outputs = model.eval()(**processor(images=image, return_tensors="pt"))
    [detections] = processor.post_process_object_detection(
        outputs, TRANSFORMERS_SCORE_THRESHOLD, [image.shape[:2]]
    )
    return detections["boxes"], detections["labels"], detections["scores"]


def ultralytics(path, image):
    """Unlike the other functions, this one takes a file."""
    from ultralytics import YOLO

    bgr_image = image[..., ::-1].copy()
    options = {"conf": ULTRALYTICS_SCORE_THRESHOLD, "device": "cpu", "verbose": False}
    thread_count, environment = torch.get_num_threads(), os.environ.copy()
    [result] = YOLO(path).predict(bgr_image, **options)
    torch.set_num_threads(thread_count)  # selecting a device changes both
    os.environ.clear()
    os.environ.update(environment)
    return result.boxes.xyxy, result.boxes.cls.long(), result.boxes.conf


@torch.no_grad()
def run_torchvision_model(model, image):
    """Like `torchvision`, for a `model` that is already loaded."""
    [detections] = model([torch.from_numpy(image).permute(2, 0, 1) / 255])
    return detections["boxes"], detections["labels"], detections["scores"]


if __name__ == "__main__":
    sys.modules["vda"] = None
    image = np.load(sys.argv[1])
    results = [
        [field.tolist() for field in globals()[framework](Path(directory), image)]
        for framework, directory in zip(sys.argv[2::2], sys.argv[3::2], strict=True)
    ]
    print(json.dumps(results))

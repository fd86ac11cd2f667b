"""Export small random YOLOs with Ultralytics, and record its own predictions from those files.

It is a script because importing Ultralytics changes global state:

    python -m tests.helpers.yolo_exports DIRECTORY

For each NAME in `EXPORTS`, it writes NAME.onnx, and NAME.json with one result per test image.
"""

import json
import os
import sys
from pathlib import Path

import torch

from tests.helpers.zoo import build_yolo, make_noise_image, save_yolo

# By name, the architecture and the options of Ultralytics' `export`.
EXPORTS = {
    "static": ("yolov8", {"imgsz": [128, 192]}),
    "dynamic": ("yolo11", {"dynamic": True}),
    "batch": ("yolov8", {"batch": 2}),
    "half": ("yolov8", {"quantize": 16}),
    "nms": ("yolov8", {"nms": True, "dynamic": True, "batch": 2}),
    "end-to-end": ("yolo26", {"nms": False}),
    "end-to-end-dynamic": ("yolo26", {"nms": False, "dynamic": True, "max_det": 100}),
    "segment": ("yolov8-seg", {}),
    "pose-nms": ("yolov8-pose", {"nms": True}),
}


def make_test_images():
    """Return images that are downscaled and upscaled, with odd amounts of padding."""
    return [make_noise_image(151, 233), make_noise_image(151, 233)[::-1], make_noise_image(97, 61)]


def export_models(directory):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(directory))
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionPredictor

    models = {name: build_yolo(name) for name in sorted({name for name, _ in EXPORTS.values()})}
    for name, (architecture, options) in EXPORTS.items():
        checkpoint = save_yolo(models[architecture], directory / f"{name}.pt")
        source = YOLO(checkpoint)
        # Without `imgsz`, 8.4.190 runs a dynamic graph at 640 instead of the size in its metadata.
        settings = {"imgsz": options.get("imgsz", source.overrides["imgsz"]), "device": "cpu"}
        if source.task == "segment":  # its own predictor drops the boxes whose mask is empty
            settings["predictor"] = DetectionPredictor
        model, results = YOLO(source.export(format="onnx", simplify=False, **options)), []
        for image in make_test_images():
            bgr_images = [image[..., ::-1].copy()] * options.get("batch", 1)
            boxes = model.predict(bgr_images, conf=0.01, verbose=False, **settings)[0].boxes
            results.append([boxes.xyxy.tolist(), boxes.cls.long().tolist(), boxes.conf.tolist()])
        (directory / f"{name}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    # With a few seeds, rounding decides whether NMS or clipping removes one of the boxes.
    torch.manual_seed(0)
    export_models(Path(sys.argv[1]))

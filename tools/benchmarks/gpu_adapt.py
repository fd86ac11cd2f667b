"""Time `vda adapt` with a GPU's batches, and with a CPU's single images and small steps.

    python tools/benchmarks/gpu_adapt.py

It needs no network. A toy detector is trained first, and adapts to a hazy toy video: its AP50 shows
whether the larger steps cost accuracy. A Faster R-CNN R50-FPN with random weights, which the toy
detector teaches, shows the time of a full-size model. `--device cpu` only checks the script.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch
import torchvision

from vda.data.frames import read_frames, write_video
from vda.data.resize import Resize
from vda.data.toy import FRAME_RATE, generate
from vda.detection.config import TrainConfig
from vda.detection.detectors import load_detector
from vda.detection.train import train
from vda.engine.device import Runtime
from vda.video import pipeline, student_trainer
from vda.video.adapt import adapt
from vda.video.recipe import Recipe

NETWORK = "fasterrcnn_resnet50_fpn"
CLASSES = "car", "person"
HAZE_GAIN, HAZE_OFFSET = 0.17, 190
FULL_SIZE_ZOOM = 4  # of the toy video, to 1024 x 512
BACKGROUND_LOGIT = 10.0  # so that random weights detect nothing, instead of clutter everywhere


def save_random_detector(work_directory: Path, min_size: int) -> Path:
    """Save a NETWORK with random weights and `min_size`, and return its directory."""
    torch.manual_seed(0)
    class_count = 1 + len(CLASSES)
    model = torchvision.models.get_model(NETWORK, weights_backbone=None, num_classes=class_count)
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # with frozen norms, random residuals would explode
            weight.data.fill_(0.1)
    model.roi_heads.box_predictor.cls_score.bias.data[0] = BACKGROUND_LOGIT
    torch.save(model.state_dict(), work_directory / "weights.pth")
    detector = load_detector(
        f"torchvision:{NETWORK}", "cpu", "auto", work_directory / "weights.pth", CLASSES
    )
    resize = Resize(min_size=min_size)
    detector.preprocessing = detector.preprocessing.model_copy(update={"resize": resize})
    detector.save(work_directory / "random")
    return work_directory / "random"


def resize_video(source: Path, destination: Path, zoom: int, is_hazy: bool) -> Path:
    """Write `source` to `destination`, enlarged by `zoom` and optionally with haze."""
    gain, offset = (HAZE_GAIN, HAZE_OFFSET) if is_hazy else (1, 0)
    images = [
        np.asarray(cv2.resize(image, None, fx=zoom, fy=zoom) * gain + offset, np.uint8)
        for _, image in read_frames(source)
    ]
    write_video(destination, images, images[0].shape[1::-1], FRAME_RATE)
    return destination


def time_adapt(device: str) -> None:
    """Print a table of `adapt`'s seconds on `device`, from loading the model to the report."""
    is_cuda = Runtime.choose(device).device.type == "cuda"
    frame_count, step_count, effort = (400, 400, 1.0) if is_cuda else (48, 300, 0.01)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        data, toy_model = work_directory / "toy/clear", work_directory / "toy_model"
        generate(work_directory / "toy", frame_count)
        settings: list[object] = ["DATASETS.TRAIN", data / "train/labels.json"]
        settings += ["SOLVER.MAX_ITER", step_count, "MODEL.DEVICE", device, "OUTPUT_DIR", toy_model]
        train(TrainConfig.load("configs/demo/source_only.yaml", settings))
        video = data / "val/video.mp4"
        cases: dict[str, dict[str, Any]] = {
            "toy detector": {
                "model": toy_model,
                "input": resize_video(video, work_directory / "hazy.mp4", 1, is_hazy=True),
                "labels": data / "val/labels.json",
            },
            "R50-FPN, random weights": {
                "model": save_random_detector(work_directory, 800 if is_cuda else 64),
                "input": resize_video(video, work_directory / "large.mp4", FULL_SIZE_ZOOM, False),
                "teachers": [toy_model],
            },
        }
        common: dict[str, Any] = {"classes": CLASSES, "device": device, "overwrite": True}
        print("\n| adapt | Batches | Seconds | Student | Held-out AP50 |\n|---|---|---|---|---|")
        for name, arguments in cases.items():
            for is_batched in True, False:  # the batched run also pays for CUDA's warm-up
                with ExitStack() as stack:
                    if not is_batched:
                        _disable_gpu_batches(stack)
                    recipe = Recipe(effort=effort)
                    metrics = adapt(
                        output=work_directory / "out", recipe=recipe, **arguments, **common
                    )
                cells = name, "GPU's" if is_batched else "CPU's", *_format_outcome(metrics)
                print(f"| {' | '.join(cells)} |", flush=True)


def _disable_gpu_batches(stack: ExitStack) -> None:
    stack.enter_context(mock.patch.object(pipeline, "get_inference_batch_size", lambda _: 1))
    for name in "get_max_batch_pixels", "_get_worker_count":
        stack.enter_context(mock.patch.object(student_trainer, name, lambda _: 0))


def _format_outcome(metrics: dict[str, Any]) -> tuple[str, str, str]:
    """Return the seconds, the student's verdict, and the AP50 before and after, in `metrics`."""
    students = [row for row in metrics["candidates"] if row["kind"] == "adapted"]
    verdict = "NOT TRAINED"
    if students:
        verdict = "accepted" if students[0]["accepted"] else "rejected"
    scores = metrics["labelled"] or {}
    ap50 = [f"{scores[key]['AP50']:.1f}" for key in ("original", "adapted") if scores.get(key)]
    return f"{metrics['seconds']:.0f}", verdict, " to ".join(ap50)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    time_adapt(parser.parse_args().device)

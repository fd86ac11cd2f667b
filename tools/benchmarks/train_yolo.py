"""Train a YOLO for the benchmarks with Ultralytics' own trainer, in minutes on one CPU core.

    python tools/benchmarks/train_yolo.py {carla,pets09} DATA_DIRECTORY OUTPUT_DIRECTORY

`carla` is YOLOv8n's neck and head on an ImageNet ResNet-18, for CARLA's cars. `pets09` is YOLO11n
from scratch, for the people in the first half of that video. Both train on crops around objects,
and run at Ultralytics' default size. The result is OUTPUT_DIRECTORY/best.pt.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import timm
import torch
from ruamel.yaml import YAML
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from vda.data.formats import read_labelled

CROP_SIZE = 160
CROP_COUNT = 1200
INFERENCE_SIZE = 640
LabelledImage = tuple[np.ndarray, np.ndarray]  # BGR pixels and (N, 4) boxes

RESNET_ARCHITECTURE = {
    "nc": 1,
    "backbone": [
        [-1, 1, "TorchVision", [256, "resnet18", None, True, 3, True]],  # up to stride 16
        [0, 1, "Index", [128, 6]],
        [0, 1, "Index", [256, 7]],
        [-1, 1, "SPPF", [128, 5]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 1], 1, "Concat", [1]],
        [-1, 1, "C2f", [64]],
        [-1, 1, "Conv", [64, 3, 2]],
        [[-1, 3], 1, "Concat", [1]],
        [-1, 1, "C2f", [128]],
        [[6, 9], 1, "Detect", ["nc"]],
    ],
}


def read_carla(data_directory: Path) -> Iterator[LabelledImage]:
    dataset = read_labelled(data_directory / "carla")
    for record in map(dataset.__getitem__, range(len(dataset))):
        boxes = record.boxes[record.labels == dataset.classes.index("vehicle")]
        yield np.asarray(cv2.imread(str(record.path))), boxes


def read_pets09(data_directory: Path) -> Iterator[LabelledImage]:
    camera = data_directory / "cameras/pets09"
    rows = np.loadtxt(camera / "gt.txt", delimiter=",")
    video = cv2.VideoCapture(str(camera / "video.mp4"))
    for frame_number in range(1, int(video.get(cv2.CAP_PROP_FRAME_COUNT)) // 2 + 1):
        corners, sizes = np.hsplit(rows[rows[:, 0] == frame_number, 2:6], 2)
        yield video.read()[1], np.hstack([corners, corners + sizes])


def write_crops(images: list[LabelledImage], directory: Path) -> None:
    """Write `CROP_COUNT` crops of `images` in YOLO's format. Most contain an object."""
    generator = np.random.default_rng(0)
    objects = [(image, boxes, box) for image, boxes in images for box in boxes]
    for name in "images", "labels":
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(CROP_COUNT):
        image, boxes, box = objects[generator.integers(len(objects))]
        image_size = np.array(image.shape[1::-1])
        side = int(CROP_SIZE * generator.uniform(1, 1.6))
        centre = (box[:2] + box[2:]) / 2 + generator.uniform(-0.4, 0.4, 2) * side
        if index % 5 == 0:
            centre = generator.uniform(0, image_size)
        left, top = origin = np.clip(centre - side / 2, 0, image_size - side).astype(int)
        crop = image[top : top + side, left : left + side]
        cv2.imwrite(str(directory / f"images/{index}.jpg"), crop)
        corners = (boxes.reshape(-1, 2, 2) - origin) / side
        clipped = corners.clip(0, 1)
        sizes, full_sizes = np.diff(clipped, axis=1)[:, 0], np.diff(corners, axis=1)[:, 0]
        rows = np.hstack([np.zeros((len(boxes), 1)), clipped.mean(1), sizes])
        is_visible = sizes.prod(1) > 0.25 * full_sizes.prod(1)
        np.savetxt(directory / f"labels/{index}.txt", rows[is_visible], "%g")


@torch.no_grad()
def load_imagenet_weights(backbone: Any) -> None:
    """Copy timm's ResNet-18 into `backbone`, which reads unnormalized pixels."""
    resnet: Any = timm.create_model("resnet18.a1_in1k", pretrained=True)
    resnet.conv1.weight /= torch.tensor(IMAGENET_DEFAULT_STD)[:, None, None]
    resnet.bn1.running_mean += resnet.conv1.weight.sum((2, 3)) @ torch.tensor(IMAGENET_DEFAULT_MEAN)
    for norm in resnet.modules():
        if isinstance(norm, torch.nn.BatchNorm2d) and norm.running_var is not None:
            norm.weight.data *= ((norm.running_var + 1e-3) / (norm.running_var + norm.eps)).sqrt()
    for layer, source in zip(backbone, resnet.children(), strict=False):
        layer.load_state_dict(source.state_dict())


def train_model(name: str, data_directory: Path, directory: Path) -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(directory))
    from ultralytics import YOLO

    is_carla = name == "carla"
    write_crops(list((read_carla if is_carla else read_pets09)(data_directory)), directory)
    (directory / "val.txt").write_text("".join(f"./images/{index}.jpg\n" for index in range(16)))
    data = {"train": "images", "val": "val.txt", "names": ["car" if is_carla else "person"]}
    YAML().dump(data, directory / "data.yaml")
    options: dict[str, Any] = {"epochs": 5, "lr0": 0.003}
    if is_carla:
        YAML().dump(RESNET_ARCHITECTURE, directory / "resnet18.yaml")
        model: Any = YOLO(directory / "resnet18.yaml", task="detect")
        load_imagenet_weights(model.model.model[0].m)
        model.save(directory / "initial.pt")
        model = YOLO(directory / "initial.pt")
        options = {"epochs": 6, "lr0": 0.001, "freeze": ["0.m.0", "0.m.1", "0.m.4"]}
    else:
        model = YOLO("yolo11n.yaml")
    model.train(
        data=directory / "data.yaml", project=directory, exist_ok=True, imgsz=CROP_SIZE, batch=8,
        nbs=8, optimizer="AdamW", warmup_epochs=0.5, warmup_bias_lr=0, close_mosaic=0, scale=0.3,
        workers=0, val=False, plots=False, amp=False, **options,
    )  # fmt: skip
    checkpoint = torch.load(directory / "train/weights/last.pt", weights_only=False)
    checkpoint["train_args"]["imgsz"] = checkpoint["model"].args["imgsz"] = INFERENCE_SIZE
    torch.save(checkpoint, directory / "best.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["carla", "pets09"])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    train_model(arguments.name, arguments.data_directory, arguments.output_directory.resolve())

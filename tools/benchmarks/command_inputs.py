"""The generated inputs on which commands.py times every command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from index import write_data

from vda.data import toy
from vda.data.frames import write_video
from vda.data.images import ImageArray, write_image
from vda.data.segmentation.class_tables import write_class_file
from vda.data.segmentation.encoding import write_label_map
from vda.detection.config import TrainConfig
from vda.detection.training.build import build_detector
from vda.segmentation.config import TrainConfig as SegmentationConfig
from vda.segmentation.training.build import build_segmenter


class InputScale(NamedTuple):
    images: int  # with 10 boxes each
    classes: int
    frame: tuple[int, int]
    objects: int  # in each of 300 frames
    rows: int  # of 256 features, in each domain
    kernel_rows: int  # for the estimators that limit their number of rows


SCALES = {
    "small": InputScale(1000, 3, (640, 360), 30, 1000, 500),
    "large": InputScale(100_000, 80, (3840, 2160), 300, 100_000, 2000),
}
VIDEO_FRAME_COUNT = 100
FRAME_RATE = 25
MASK_COUNT = 50
CLIP_COUNT, CLIP_FRAME_COUNT = 12, 13
LABELLED_ROWS_PER_CLASS = 3


def write_inputs(root: Path, scale: InputScale) -> None:
    """Write everything that the commands read to `root`."""
    rng, classes = np.random.default_rng(0), [f"class{n}" for n in range(scale.classes)]
    write_data(root, scale.images, classes)
    build_detector(TrainConfig.load("demo/source_only.yaml"), classes).save(root / "model")
    _write_videos(root, scale)
    _write_segmentation_inputs(root, scale, classes, rng)
    _write_tracks(root, scale, rng)
    _write_arrays(root, scale, rng)
    for directory in root / "yolo/images", root / "masked/images":
        rows = [f"{file.name},{rng.normal():.4f}\n" for file in sorted(directory.iterdir())]
        (directory / "poses.csv").write_text("file,angle\n" + "".join(rows))


def _generate_frames(scale: InputScale, count: int, seed: int) -> Iterator[ImageArray]:
    for image, _ in toy.generate_frames("clear", count, (seed,)):
        yield np.asarray(cv2.resize(image, scale.frame), np.uint8)


def _write_videos(root: Path, scale: InputScale) -> None:
    frames = _generate_frames(scale, VIDEO_FRAME_COUNT, 0)
    write_video(root / "video.mp4", frames, scale.frame, FRAME_RATE)
    for index in range(CLIP_COUNT):
        (class_directory := root / f"clips/action{index % 2}").mkdir(parents=True, exist_ok=True)
        frames = _generate_frames(scale, CLIP_FRAME_COUNT, index)
        write_video(class_directory / f"{index}.mp4", frames, scale.frame, FRAME_RATE)


def _write_segmentation_inputs(
    root: Path, scale: InputScale, classes: Sequence[str], rng: np.random.Generator
) -> None:
    backbone = ["MODEL.BACKBONE", "{NAME: test_resnet, PRETRAINED: false, LR_MULTIPLIER: 1}"]
    config = SegmentationConfig.load("segmentation/own_data/source_only.yaml", backbone)
    build_segmenter(config, classes).save(root / "segmenter")
    for index, image in enumerate(_generate_frames(scale, MASK_COUNT, 0)):
        write_image(root / f"masked/images/{index}.jpg", image)
        for name in "masked", "predicted":
            blocks = rng.integers(len(classes), size=(9, 16), dtype=np.uint8)
            mask = cv2.resize(blocks, scale.frame, interpolation=cv2.INTER_NEAREST)
            write_label_map(root / f"{name}/masks/{index}.png", np.asarray(mask, np.uint8))
    for name in "masked", "predicted":
        write_class_file(root / name / "classes.txt", classes)


def _write_tracks(root: Path, scale: InputScale, rng: np.random.Generator) -> None:
    frames, ids = np.mgrid[1:301, 1 : scale.objects + 1].reshape(2, -1, 1)
    starts = rng.uniform(600, 3000, (scale.objects, 2))
    speeds = rng.normal(0, 1, (scale.objects, 2))
    corners, ones = starts[ids[:, 0] - 1] + frames * speeds[ids[:, 0] - 1], np.ones_like(ids)
    noisy_corners = corners + rng.normal(0, 2, corners.shape)
    for name, track, box_corners, score in (
        ("gt", ids, corners, 1),
        ("tracks", ids, noisy_corners, 0.9),
        ("det", -ones, noisy_corners, 0.9),
    ):
        table = np.hstack([frames, track, box_corners, ones * (40, 100, score, 1, 1)])
        np.savetxt(root / f"{name}.txt", table, "%.6g", ",")


def _write_arrays(root: Path, scale: InputScale, rng: np.random.Generator) -> None:
    labels = np.arange(scale.rows) % scale.classes
    centres = rng.normal(0, 0.3, (scale.classes, 256))[labels]
    row_counts = dict.fromkeys(["source", "target"], scale.rows)
    row_counts |= dict.fromkeys(["kernel_source", "kernel_target"], scale.kernel_rows)
    for name, count in (row_counts | {"few": LABELLED_ROWS_PER_CLASS * scale.classes}).items():
        features = rng.normal(centres[:count]).astype(np.float32)
        np.savez(root / name, X=features, y=labels[:count])
    images = rng.integers(256, size=(scale.rows, 28, 28), dtype=np.uint8)
    np.savez(root / "images", images=images, labels=labels)

"""Benchmark indexing and scoring of large datasets against other tools, and loader worker memory.

python tools/benchmarks/index.py [IMAGE_COUNT ...]

Each image has 10 boxes and 10 detections. Every measurement runs in a new process. Linux only.
"""

import contextlib
import io
import json
import logging
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vda.data.formats import read_labelled
from vda.evaluation.average_precision import evaluate

CLASSES = "Car", "Pedestrian", "Cyclist"
IMAGE_WIDTH, IMAGE_HEIGHT = IMAGE_SIZE = 640, 480
BOXES_PER_IMAGE = 10
# The range of x, y, width and height that keeps a box and its detection inside the image.
MIN_XYWH, MAX_XYWH = (10, 10, 20, 20), (500, 340, 120, 120)
DETECTION_JITTER = 9  # pixels
LINKS_PER_IMAGE = 1000  # images are hard links, to save disk space
KITTI_3D_FIELDS = "1.57 1.73 4.15 1.00 1.75 13.22 1.62"  # arbitrary, since they are not read

Workload = Callable[[Path], object]


def write_data(root: Path, count: int, classes: Sequence[str] = CLASSES) -> None:
    """Write `count` images below `root`, with the same boxes as COCO, YOLO and KITTI.

    The labels are coco.json, yolo/ and Kitti/raw/, and the detections are results.json.
    """
    rng = np.random.default_rng(0)
    yolo_root, kitti_root = root / "yolo", root / "Kitti/raw/training"
    for directory in yolo_root / "images", yolo_root / "labels", kitti_root / "label_2":
        directory.mkdir(parents=True)
    (kitti_root / "image_2").symlink_to(yolo_root / "images")
    (yolo_root / "data.yaml").write_text(f"train: images\nnames: {list(classes)}\n")
    images, results = [], []
    annotations: list[object] = []
    for image_id in range(count):
        file = yolo_root / f"images/{image_id:06}.jpg"
        if link_index := image_id % LINKS_PER_IMAGE:
            file.hardlink_to(file.with_stem(f"{image_id - link_index:06}"))
        else:
            Image.new("RGB", IMAGE_SIZE).save(file)
        images.append(
            {"id": image_id, "file_name": str(file), "width": IMAGE_WIDTH, "height": IMAGE_HEIGHT}
        )
        boxes = rng.uniform(MIN_XYWH, MAX_XYWH, (BOXES_PER_IMAGE, 4)).round(2)
        jitter = rng.uniform(-DETECTION_JITTER, DETECTION_JITTER, boxes.shape)
        detections = (boxes + jitter).round(2)
        yolo_text = kitti_text = ""
        for box, detection in zip(boxes.tolist(), detections.tolist(), strict=True):
            label = len(annotations) % len(classes)
            ids = {"image_id": image_id, "category_id": label + 1}
            results.append({**ids, "bbox": detection, "score": round(rng.random(), 6)})
            annotation_id, area = len(annotations) + 1, box[2] * box[3]
            annotations.append(
                {**ids, "id": annotation_id, "bbox": box, "area": area, "iscrowd": 0}
            )
            yolo_text += _format_yolo_row(label, *box)
            kitti_text += _format_kitti_row(classes[label], *box)
        (yolo_root / f"labels/{image_id:06}.txt").write_text(yolo_text)
        (kitti_root / f"label_2/{image_id:06}.txt").write_text(kitti_text)
    categories = [{"id": id, "name": name} for id, name in enumerate(classes, 1)]
    content = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    (root / "coco.json").write_text(json.dumps(content))
    (root / "results.json").write_text(json.dumps(results))


def _format_yolo_row(label: int, x: float, y: float, width: float, height: float) -> str:
    centre = (x + width / 2) / IMAGE_WIDTH, (y + height / 2) / IMAGE_HEIGHT
    size = width / IMAGE_WIDTH, height / IMAGE_HEIGHT
    return f"{label} {' '.join(f'{value:.6f}' for value in (*centre, *size))}\n"


def _format_kitti_row(name: str, x: float, y: float, width: float, height: float) -> str:
    return f"{name} 0.00 0 1.55 {x} {y} {x + width:.2f} {y + height:.2f} {KITTI_3D_FIELDS}\n"


def index_with_vda(name: str, root: Path) -> object:
    return read_labelled(root / name)


def score_with_vda(metric: str, root: Path) -> object:
    return evaluate(root / "coco.json", root / "results.json", metrics=[metric])


def index_with_pycocotools(root: Path) -> Any:
    from pycocotools.coco import COCO

    return COCO(str(root / "coco.json"))


def score_with_pycocotools(root: Path) -> None:
    from pycocotools.cocoeval import COCOeval

    ground_truth = index_with_pycocotools(root)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(root / "results.json")), "bbox")
    # Only the area range and the detection limit that vda computes.
    evaluator.params.areaRng, evaluator.params.maxDets = [[0, 1e10]], [100]
    evaluator.evaluate()
    evaluator.accumulate()


def index_yolo_with_loop(root: Path) -> object:
    """Index as a minimal loader does: Pillow for each size, and one array per label file."""
    records = []
    for file in sorted((root / "yolo/images").iterdir()):
        lines = (root / f"yolo/labels/{file.stem}.txt").read_text().splitlines()
        with Image.open(file) as image:
            records.append((file, image.size, np.array([line.split() for line in lines], float)))
    return records


def index_kitti_with_torchvision(root: Path) -> object:
    from torchvision.datasets import Kitti

    return [(image.size, labels) for image, labels in Kitti(root)]


def measure_workload(workload: Workload, root: Path) -> tuple[float, float]:
    """Return the seconds that `workload(root)` takes, and its increase of peak memory in MiB."""
    logging.disable()
    if workload is index_kitti_with_torchvision:
        __import__("torchvision")  # excluded from the measurement
    initial_memory = _read_memory_mib("self/status", "VmRSS")
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = workload(root)
    seconds = time.perf_counter() - start_time
    del result  # freed only now, so that deallocation is not timed
    return seconds, _read_memory_mib("self/status", "VmHWM") - initial_memory


class WorkerMemoryProbe:
    """A torch dataset whose item is the private memory, in MiB, of the worker that loads it.

    The worker first accesses every record, as it would over a long training run.
    """

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __getitem__(self, _: int) -> float:
        self.sampler.batch(0, 2)
        for index in range(self.sampler.starts[-1]):
            _, boxes, _ = self.sampler.datasets[0][index]
            boxes.sum()
        return _read_memory_mib("self/smaps_rollup", "Private_Dirty")


def measure_worker_memory(start_method: str, root: Path) -> float:
    """Return the larger private memory, in MiB, of two workers started by `start_method`."""
    from torch.utils.data import DataLoader

    from vda.data.augmentation.geometric import GeometricAugmentation
    from vda.data.sampling import ImageSampler, Resize

    dataset = read_labelled(root / "coco.json")
    probe: Any = WorkerMemoryProbe(ImageSampler([dataset], Resize(), GeometricAugmentation(), (0,)))
    loader = DataLoader(
        probe, None, sampler=range(2), num_workers=2, multiprocessing_context=start_method
    )
    return max(loader)


def _read_memory_mib(proc_file: str, key: str) -> float:
    lines = Path("/proc", proc_file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Return `function(*arguments)`, computed in a spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_benchmark(name: str, workload: Workload, root: Path) -> tuple[float, float]:
    """Return `measure_workload`'s result for the fastest run of the workload `name`."""
    # Indexing runs twice, so that no tool is charged for filling the page cache.
    run_count = 2 if name.startswith("index") else 1
    return min(run_in_new_process(measure_workload, workload, root) for _ in range(run_count))


WORKLOADS: dict[str, Workload] = {
    "index COCO: vda": partial(index_with_vda, "coco.json"),
    "index COCO: pycocotools": index_with_pycocotools,
    "index YOLO: vda": partial(index_with_vda, "yolo"),
    "index YOLO: a plain loop": index_yolo_with_loop,
    "index KITTI: vda": partial(index_with_vda, "Kitti/raw"),
    "index KITTI: torchvision": index_kitti_with_torchvision,
    "score COCO: vda": partial(score_with_vda, "coco"),
    "score COCO: pycocotools": score_with_pycocotools,
    "score VOC: vda": partial(score_with_vda, "voc"),
    "score KITTI: vda": partial(score_with_vda, "kitti"),
}


def main() -> None:
    for image_count in map(int, sys.argv[1:] or (10_000, 100_000)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory)
            run_in_new_process(write_data, root, image_count)
            print(f"{image_count:,} images")
            for name, workload in WORKLOADS.items():
                seconds, memory = run_benchmark(name, workload, root)
                print(f"  {name:<28}{seconds:7.2f} s{memory:7.0f} MiB", flush=True)
            for start_method in "fork", "spawn":
                memory = run_in_new_process(measure_worker_memory, start_method, root)
                label = f"a worker, by {start_method}"
                print(f"  {label:<37}{memory:7.0f} MiB private", flush=True)


if __name__ == "__main__":
    main()

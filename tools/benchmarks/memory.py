"""Print the peak resident memory during a long run on the toy dataset. Linux only.

python tools/benchmarks/memory.py train
python tools/benchmarks/memory.py stream MODEL    # such as the demo's `before` directory
"""

import itertools
import json
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

from vda.data import toy
from vda.data.frames import write_video
from vda.detection.config import TrainConfig
from vda.detection.train import build_trainer
from vda.detection.training.datasets import open_sources, open_targets
from vda.video.recipe import Recipe
from vda.video.stream import stream

STEP_COUNT, FRAME_COUNT = 3000, 20_000
PRINT_PERIOD_STEPS, PRINT_PERIOD_SECONDS = 500, 30


def print_peak_memory(label: str) -> None:
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{label}: {peak_kib / 1024:.0f} MiB", flush=True)


def measure_training(directory: Path) -> None:
    toy.generate(directory)
    settings = {
        "DATASETS.TRAIN": directory / "clear/train/labels.json",
        "DATASETS.UNLABELED": directory / "fog/train/images",
        "SOLVER.MAX_ITER": STEP_COUNT,
        "SOLVER.IMS_PER_BATCH": 2,
        "INPUT.ZOOM": "[0.5, 1.5]",  # many shapes, the worst case for an allocator
        "INPUT.CROP": "null",
    }
    config = TrainConfig.load("demo/mean_teacher.yaml", [*itertools.chain(*settings.items())])
    trainer = build_trainer(config, open_sources(config.datasets), open_targets(config, directory))
    for _ in trainer.iterate_steps():
        if trainer.global_step % PRINT_PERIOD_STEPS == 0:
            print_peak_memory(f"step {trainer.global_step}")


def measure_stream(directory: Path, model: str) -> None:
    images = itertools.cycle(image for image, _ in toy.generate_frames("fog", 480, (0,)))
    write_video(
        directory / "video.mp4", itertools.islice(images, FRAME_COUNT), (toy.WIDTH, toy.HEIGHT), 8
    )

    def poll_progress(progress: Path) -> None:
        while True:
            time.sleep(PRINT_PERIOD_SECONDS)
            print_peak_memory(f"frame {json.loads(progress.read_bytes())['totals']['last']}")

    threading.Thread(
        target=poll_progress, args=[directory / "out/progress.json"], daemon=True
    ).start()
    metrics = stream(model, directory / "video.mp4", directory / "out", recipe=Recipe(effort=0.1))
    print_peak_memory(f"frame {metrics['frames']}, with the report")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        match sys.argv[1:]:
            case ["train"]:
                measure_training(Path(temporary_directory))
            case ["stream", model]:
                measure_stream(Path(temporary_directory), model)
            case _:
                sys.exit(__doc__)

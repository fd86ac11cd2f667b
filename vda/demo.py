"""`vda demo`: adaptation from start to finish, on a generated toy dataset."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vda.data.drawing import draw_text
from vda.data.formats import read_labelled
from vda.data.images import encode_jpeg
from vda.data.toy import generate
from vda.detection.config import TrainConfig
from vda.detection.train import train
from vda.errors import UserError
from vda.files import write_atomically, write_json
from vda.outputs import OutputDirectory
from vda.reporting.drawing import draw_sample_images
from vda.video.stream import stream

log = logging.getLogger(__name__)

FRAME_COUNT = 480  # in each toy video
RESULT_NAMES = "before.jpg", "after.jpg", "metrics.json"
ADAPT_EXAMPLE = "  vda adapt facebook/detr-resnet-50 my.mp4 --classes person --output mine"
TRAIN_EXAMPLE = """\
  vda train --config-file configs/own_data/best.yaml \\
      DATASETS.TRAIN labelled.json DATASETS.UNLABELED new_images/ OUTPUT_DIR output/mine"""


@dataclass(frozen=True)
class DemoResult:
    """The output directory, and each run's AP50 on the foggy validation images."""

    directory: Path
    before: float
    control: float
    after: float
    streamed: float

    def summary(self) -> str:
        """Return the text that `vda demo` prints."""
        directory = self.directory
        return f"""
AP50 on foggy streets that no run trained on:
  before   {self.before:5.1f}  trained on clear streets
  control  {self.control:5.1f}  then trained further, still on clear streets only
  after    {self.after:5.1f}  or adapted for as many steps to unlabelled fog
  stream   {self.streamed:5.1f}  or adapted online while that video plays

Images:  {directory / "before.jpg"} and {directory / "after.jpg"}
Reports: {directory / "after" / "report.html"} and {directory / "stream" / "report.html"}

This is a toy dataset, and its scores say nothing about real images. For your own video:
{ADAPT_EXAMPLE}
or your own data:
{TRAIN_EXAMPLE}"""


def run_demo(
    output: str | Path | None = None, overwrite: bool = False, overrides: Sequence[object] = ()
) -> DemoResult:
    """Train on clear streets, adapt to fog, and score both models.

    Args:
        output: The output directory; by default the first unused `output/demo[-N]`.
        overwrite: Replace an earlier demo in that directory.
        overrides: KEY, VALUE, ... for the config of every training run.
    """
    output_directory = OutputDirectory(output or _choose_default_directory(overwrite))
    root = output_directory.path
    if not overwrite and root.exists() and any(root.iterdir()):
        raise UserError(f"{root} is not empty. Choose another --output, or pass --overwrite.")
    result_files = [root / name for name in RESULT_NAMES]
    with output_directory.lock():
        output_directory.check_writable(*result_files)
        output_directory.remove(*result_files)

    dataset_root = root.absolute() / "world"
    log.info("Generating a toy dataset in %s", dataset_root)
    generate(dataset_root, FRAME_COUNT, overwrite=overwrite)
    test_labels = dataset_root / "fog/val/labels.json"
    train_labels = dataset_root / "clear/train/labels.json"

    def train_and_score(name: str, config_file: str, *settings: object) -> float:
        datasets = "DATASETS.TRAIN", train_labels, "DATASETS.TEST", test_labels
        settings = (*datasets, *settings, *overrides, "OUTPUT_DIR", root / name)
        metrics = train(TrainConfig.load(config_file, settings), overwrite=overwrite)
        return metrics["test"][str(test_labels)]["AP50"]

    initial_weights = "MODEL.WEIGHTS", root / "before"
    target_images = "DATASETS.UNLABELED", dataset_root / "fog/train/images"
    log.info("\n1/4: training on clear streets")
    before = train_and_score("before", "demo/source_only.yaml")
    log.info("\n2/4: adapting to fog, without its labels")
    after = train_and_score("after", "demo/mean_teacher.yaml", *initial_weights, *target_images)
    log.info("\n3/4: the control, trained for as long without seeing fog")
    control = train_and_score("control", "demo/source_only.yaml", *initial_weights)
    log.info("\n4/4: streaming the foggy video through the first model")
    video = test_labels.with_name("video.mp4")
    metrics = stream(
        root / "before", video, root / "stream", labels=test_labels, overwrite=overwrite
    )
    streamed = metrics["labelled"]["adapted"]["AP50"]

    scores = {"before": before, "control": control, "after": after, "streamed": streamed}
    with output_directory.lock():
        for name in "before", "after":
            title = f"{name} adaptation: AP50 {scores[name]:.1f}"
            _write_contact_sheet(root / name, test_labels, title)
        write_json(root / "metrics.json", {"AP50": scores})
    return DemoResult(root, **scores)


def _choose_default_directory(overwrite: bool) -> Path:
    names = (f"demo-{number}" if number > 1 else "demo" for number in itertools.count(1))
    paths = (Path("output", name) for name in names)
    return next(path for path in paths if overwrite or not path.exists())


def _write_contact_sheet(run_directory: Path, labels_file: Path, title: str) -> None:
    """Write four test images with the run's detections, in a 2x2 grid beside `run_directory`."""
    detections = read_labelled(run_directory / "detections.json")
    images = list(draw_sample_images(detections, read_labelled(labels_file), count=4).values())
    sheet = np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])
    draw_text(sheet, title, (0, 0), (255, 255, 255), size=0.9)
    with write_atomically(run_directory.with_suffix(".jpg")) as temporary_path:
        temporary_path.write_bytes(encode_jpeg(sheet))

import json
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from vda.data.batches import IGNORE_LABEL, batch_images, batch_targets
from vda.detection.config import TrainConfig
from vda.detection.ops import matching
from vda.detection.train import train
from vda.detection.training.build import build_detector

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
TOY_CONFIG = "configs/demo/source_only.yaml"

# Thresholds that an untrained teacher passes.
TEACHER = "{THRESHOLD: 0.3, IGNORE_THRESHOLD: 0.2}"
METHODS = {
    "da_faster": {"ADAPT.DA_FASTER": "{}"},
    "strong_weak": {"ADAPT.STRONG_WEAK": "{}"},
    "mmd": {"ADAPT.DISCREPANCY.DISTANCE": "mmd"},
    "coral": {"ADAPT.DISCREPANCY.DISTANCE": "coral"},
    "hard_teacher": {"ADAPT.MEAN_TEACHER": TEACHER, "ADAPT.MEAN_TEACHER.LABELS": "hard"},
    "soft_teacher": {"ADAPT.MEAN_TEACHER": TEACHER, "ADAPT.MEAN_TEACHER.LABELS": "soft"},
}
ALL_METHODS = (
    METHODS["da_faster"] | METHODS["strong_weak"] | METHODS["mmd"] | METHODS["hard_teacher"]
)


def toy_settings(toy_data, output, more=None):
    """KEY VALUE pairs for a run of a few steps, which adapts to fog if `more` has a method."""
    settings = {
        "DATASETS.TRAIN": toy_data / "clear/train/labels.json",
        "SOLVER.MAX_ITER": 4,
        "SOLVER.IMS_PER_BATCH": 4,
        "MODEL.DEVICE": "cpu",
        "OUTPUT_DIR": output,
    }
    if any(key.startswith("ADAPT.") for key in more or {}):
        settings["DATASETS.UNLABELED"] = toy_data / "fog/train/images"
    return [str(item) for pair in (settings | (more or {})).items() for item in pair]


def toy_config(toy_data, output, more=None):
    return TrainConfig.load(TOY_CONFIG, toy_settings(toy_data, output, more))


def weights_after(toy_data, output, more=None, **arguments):
    train(toy_config(toy_data, output, more), **arguments)
    return saved_weights(output)


def saved_weights(output):
    return load_file(output / "model/model.safetensors")


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def tiny_detector(*settings, classes=("car", "person")):
    return build_detector(TrainConfig.load(TOY_CONFIG, settings), classes)


def random_batch(sizes=((96, 128), (80, 112)), ignore=False):
    images = batch_images([torch.rand(3, *size) for size in sizes])
    boxes = [
        torch.tensor([[8.0, 10, 60, 34], [70, 30, 84, 62]]),
        torch.tensor([[20.0, 12, 100, 70]]),
    ]
    labels = [torch.tensor([0, IGNORE_LABEL if ignore else 1]), torch.tensor([1])]
    return images, batch_targets(boxes, labels)


def as_in_a_terminal():
    """A job in the background would pass on its deafness to Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def vda(*arguments, **options):
    command = [sys.executable, "-m", "vda", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def edited_labels(source, destination, edit):
    """A copy of a COCO file, pointing at the same images, after `edit` has changed it."""
    content = json.loads(source.read_text())
    for image in content["images"]:
        image["file_name"] = str(source.parent / image["file_name"])
    edit(content)
    destination.write_text(json.dumps(content))
    return destination


def assert_close_in_norm(actual, expected, tolerance, name=""):
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-12)
    assert error <= tolerance, f"{name}: relative error {error:.2e}"


def sample_first_candidates(monkeypatch):
    """Make vda and the frameworks alike sample the first eligible anchors and proposals."""

    def descending(like):
        return torch.linspace(2, 1, like.shape[1], device=like.device).expand(like.shape)

    monkeypatch.setattr(matching, "draw_random_keys", descending)
    monkeypatch.setattr(torch, "randperm", lambda n, device=None: torch.arange(n, device=device))

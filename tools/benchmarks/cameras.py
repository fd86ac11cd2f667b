"""Adapt on the first half of a labelled video, and compute AP on the second half.

    python tools/benchmarks/cameras.py MODEL CAMERA CLASS [--corruption NAME] [--frames N]
        [--train-labels N] [--compact] [--stream] [--recipe R ...]

CAMERA is a directory with video.mp4 and gt.txt. A recipe is `default`, `plain` (thresholded
self-training), a field of `Recipe` to toggle, such as `paste`, or `rounds`, which runs two rounds.
With a corruption, the result includes the fraction of the lost AP50 that is recovered.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from corruptions import CORRUPTIONS, corrupt_camera

from vda.data.frames import open_source
from vda.detection.detect import detect
from vda.evaluation.average_precision import evaluate
from vda.video.adapt import adapt
from vda.video.recipe import PLAIN, Recipe
from vda.video.stream import stream

SCORED_FRAME_COUNT = 36  # at least; the stride is rounded down


def build_recipe(name: str, effort: float = 1) -> Recipe:
    """Return the recipe that `--recipe name` selects, with the budget multiplier `effort`."""
    presets = {"default": Recipe(), "plain": PLAIN, "rounds": Recipe(rounds=2)}
    recipe = presets.get(name) or Recipe.model_validate({name: not getattr(Recipe(), name)})
    return recipe.model_copy(update={"effort": effort})


def write_few_labels(labels: Path, frames: range, count: int, output_file: Path) -> Path:
    """Write the rows of `count` evenly spaced `frames` of `labels` to `output_file`."""
    rows = np.loadtxt(labels, delimiter=",")
    numbers = np.intersect1d(rows[:, 0], frames)
    numbers = numbers[((np.arange(count) + 0.5) * len(numbers) / count).astype(int)]
    np.savetxt(output_file, rows[np.isin(rows[:, 0], numbers)], "%g", ",")
    return output_file


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("camera", type=Path)
    parser.add_argument("class_name")
    parser.add_argument("--corruption", choices=CORRUPTIONS)
    parser.add_argument("--frames", type=int, help="adapt on a short clip of this many frames")
    parser.add_argument("--train-labels", type=int, help="the number of labelled frames")
    parser.add_argument("--compact", action="store_true")
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--step", type=int, help="the stride of the scored frames")
    parser.add_argument("--recipe", nargs="+", default=["default"])
    parser.add_argument("--effort", type=float, default=1)
    return parser.parse_args()


def run_benchmark(arguments: argparse.Namespace, directory: Path) -> None:
    """Print the scores of the original and of each recipe, with `directory` for the outputs."""
    model, classes, camera = arguments.model, [arguments.class_name], arguments.camera
    frame_count = open_source(camera / "video.mp4").count or 0
    half = frame_count // 2
    step = arguments.step or max(1, half // SCORED_FRAME_COUNT)
    test_frames = range(half + 1, frame_count + 1, step)
    train_frames = range(1, (arguments.frames or half) + 1)

    def score_model(model: str | Path, camera: Path) -> dict[str, float]:
        video, output = camera / "video.mp4", directory / "detections"
        detections = detect(model, video, output, classes, test_frames, overwrite=True)
        return evaluate(camera / "gt.txt", detections, frames=test_frames)

    def format_scores(scores: dict[str, float]) -> str:
        return f"AP50 {scores['AP50']:.1f}, AP {scores['AP']:.1f}"

    clear = original = score_model(model, camera)
    if arguments.corruption:
        print("clear:", format_scores(clear), flush=True)
        corrupt_camera(camera, arguments.corruption, camera := directory / "camera")
        original = score_model(model, camera)
    print("original:", format_scores(original), flush=True)

    video, labels = camera / "video.mp4", camera / "gt.txt"
    few_labels = arguments.train_labels and write_few_labels(
        labels, train_frames, arguments.train_labels, directory / "gt.txt"
    )
    for name in arguments.recipe:
        output = directory / name
        options = {"compact": arguments.compact, "recipe": build_recipe(name, arguments.effort)}
        if arguments.stream:
            metrics = stream(model, video, output, classes, **options)
            scores = evaluate(labels, output / "detections.txt", frames=test_frames)
        else:
            options["train_labels"] = few_labels
            metrics = adapt(model, video, output, classes, train_frames, **options)
            scores = score_model(output, camera)
        loss, gain = clear["AP50"] - original["AP50"], scores["AP50"] - original["AP50"]
        recovery = f" ({gain / loss:.0%} recovered)" if loss > 0 else ""
        outcome = f"{metrics['seconds']:.0f} s. {metrics['verdict']}"
        print(f"{name}: {format_scores(scores)}{recovery}, {outcome}", flush=True)
        for rejected in output.glob("rejected/*"):
            print(f"  rejected/{rejected.name}: {format_scores(score_model(rejected, camera))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(parse_arguments(), Path(temporary_directory))

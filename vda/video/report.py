"""Write metrics.json, report.html and clip.mp4, for both `adapt` and `stream`."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vda.data.frames import Frame, write_video
from vda.data.images import ImageArray
from vda.detection.predictor import Prediction, Predictor
from vda.detection.pseudo_labels.tta import match_predictions
from vda.engine.config import format_config
from vda.evaluation.label_free import CONFIDENT_SCORE
from vda.files import write_atomically
from vda.reporting.drawing import draw_detections
from vda.reporting.report import write_page
from vda.reporting.timeline import Timeline
from vda.video.agreement import Agreement
from vda.video.input_adaptation import InputAdaptation
from vda.video.session import CameraSession
from vda.video.validation import Comparison

log = logging.getLogger(__name__)

SAMPLE_COUNT = 3  # frames shown before and after adaptation
MAX_CLIP_FRAMES = 60
TIMING_SECONDS = 1.0
MIN_CLIP_RATE = 2.0  # frames per second; a time-lapse is played at this rate


class NextStep(NamedTuple):
    """A suggested action, and the shell command for it."""

    description: str
    command: str


ComparedFrame = tuple[Frame, Prediction, Prediction]  # the original's, then the adapted model's


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The outcome of a run.

    Attributes:
        adapted: Whether `model/` differs from the original.
        verdict: The outcome in a few sentences.
        classes: The adapted classes, which the labels of all predictions index.
        models: The result of `ValidatedModels.summarize`.
        original_agreement: The original's scores against held-out references.
        adapted_agreement: Those of the adapted model.
        score_threshold: The recommended one for `model/`.
        milliseconds: The inference time per frame.
        ground_truth_scores: The `labelled` of metrics.json, or None without `--labels`.
        view_scores: The score of each input adaptation, the selected one first.
        details: The keys of metrics.json that only this command has.
        next_steps: What the user can do now.
        clip: The frames of clip.mp4, with the adapted model's predictions.
        comparisons: Frames with both models' predictions. The most different ones are shown.
        timeline: Detections, confidence and drift over time.
        marked_frames: The frame numbers to mark on the timeline.
    """

    adapted: bool
    verdict: str
    classes: Sequence[str]
    models: list[dict[str, Any]]
    original_agreement: Agreement | None
    adapted_agreement: Agreement | None
    score_threshold: float | None
    milliseconds: Comparison
    ground_truth_scores: dict[str, Any] | None
    view_scores: dict[str, float]
    details: dict[str, Any]
    next_steps: Sequence[NextStep] = ()
    clip: Sequence[tuple[Frame, Prediction]]
    comparisons: Sequence[ComparedFrame]
    timeline: Timeline
    marked_frames: list[int]


def write_report(session: CameraSession, summary: RunSummary) -> dict[str, Any]:
    """Write `summary` to `session`'s run directory, and return the content of metrics.json."""
    directory, classes = session.run_directory, summary.classes
    metrics = _build_metrics(session, summary)
    original_score = _get_drawing_threshold(summary.original_agreement, CONFIDENT_SCORE)
    adapted_score = _get_drawing_threshold(summary.adapted_agreement, original_score)
    samples = {
        frame.number: (
            draw_detections(frame.picture, before, classes, original_score),
            draw_detections(frame.picture, after, classes, adapted_score),
        )
        for frame, before, after in select_most_different(
            summary.comparisons, original_score, adapted_score
        )
    }
    if summary.clip:
        frames = [frame for frame, _ in summary.clip]
        images = [
            draw_detections(frame.picture, prediction, classes, adapted_score)
            for frame, prediction in summary.clip
        ]
        _write_clip(directory.clip, frames, images, session.source.rate)
    write_page(
        directory.report,
        "camera.html.jinja",
        metrics=metrics,
        rows=_build_table_rows(metrics),
        samples=samples,
        drawing_thresholds=(original_score, adapted_score),
        clip=directory.clip.name,
        charts=summary.timeline.compute_charts(summary.marked_frames),
        settings=format_config(session.options),
    )
    directory.write_metrics(metrics)
    if is_running(metrics):
        return metrics
    paths = [str(path) for path in (directory.model, directory.report) if path.exists()]
    log.info("%s\nWrote %s", summary.verdict, " and ".join(paths))
    for step in summary.next_steps:
        log.info("%s\n  %s", *step)
    return metrics


def is_running(metrics: Mapping[str, Any]) -> bool:
    """Return whether the content of metrics.json, `metrics`, is from before its run ended."""
    return metrics.get("state") == "running"


def select_most_different(
    comparisons: Sequence[ComparedFrame], original_threshold: float, adapted_threshold: float
) -> list[ComparedFrame]:
    """Return the `SAMPLE_COUNT` frames with the most boxes that only one of the models has."""

    def count_unmatched(comparison: ComparedFrame) -> int:
        _, before, after = comparison
        before = before.select(before.scores >= original_threshold)
        after = after.select(after.scores >= adapted_threshold)
        return len(before.boxes) + len(after.boxes) - 2 * len(match_predictions(before, after)[0])

    return sorted(comparisons, key=count_unmatched, reverse=True)[:SAMPLE_COUNT]


def format_view_scores(scores: Mapping[InputAdaptation, float]) -> dict[str, float]:
    """Return the result of `InputSearch` as the `views` of metrics.json."""
    return {str(adaptation): round(score, 3) for adaptation, score in scores.items()}


def measure_milliseconds(detector: Predictor, frames: Sequence[Frame]) -> float:
    """Return `detector`'s milliseconds per frame, on as many of `frames` as take a second."""
    start_time, frame_count = time.perf_counter(), 0
    for frame in frames:
        frame_count += len([*detector.predict([frame.picture])])
        if time.perf_counter() - start_time > TIMING_SECONDS:
            break
    return round(1000 * (time.perf_counter() - start_time) / frame_count, 1)


def _get_drawing_threshold(agreement: Agreement | None, default: float) -> float:
    return agreement.score_threshold if agreement else default


def _build_metrics(session: CameraSession, summary: RunSummary) -> dict[str, Any]:
    model_directory = session.run_directory.model
    agreements = {"original": summary.original_agreement, "adapted": summary.adapted_agreement}
    return {
        "input": session.source.name.encode(errors="replace").decode(),  # it need not be Unicode
        "model": str(model_directory) if model_directory.exists() else None,
        "classes": list(summary.classes),
        "adapted": summary.adapted,
        "verdict": summary.verdict,
        "score_threshold": summary.score_threshold,
        "models": summary.models,
        "agreement": {model: value and value.ap50 for model, value in agreements.items()},
        "validation": {model: value and value.to_dict() for model, value in agreements.items()},
        "milliseconds": summary.milliseconds._asdict(),
        "labelled": summary.ground_truth_scores,
        **summary.details,
        "views": summary.view_scores,
        "next_steps": [step._asdict() for step in summary.next_steps],
        "seconds": round(time.perf_counter() - session.start_time, 1),
        "runtime": str(session.runtime),
    }


def _build_table_rows(metrics: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    name = "held-out labels" if metrics.get("validated_on") == "labels" else "agreement"
    titles = {
        "AP50": f"{name}: AP50, %",
        "AP": f"{name}: AP, %",
        "duplicates": "duplicate boxes per 100 objects",
        "flip_consistency": "flip consistency",
    }
    rows = {
        title: {model: scores and scores[key] for model, scores in metrics["validation"].items()}
        for key, title in titles.items()
    }
    rows["ms per frame"] = metrics["milliseconds"]
    if scores := metrics["labelled"]:
        for name in "AP50", "AP":
            rows[f"--labels: {name}, %"] = {
                model: scores[model] and scores[model][name] for model in Comparison._fields
            }
    return rows


def _write_clip(
    path: Path, frames: Sequence[Frame], images: Sequence[ImageArray], source_rate: float
) -> None:
    """Write `images` as a video at the median rate of `frames`, or else at `source_rate`."""
    intervals = np.diff([frame.seconds for frame in frames])
    interval = float(np.median(intervals)) if len(intervals) else 0
    rate = max(MIN_CLIP_RATE, 1 / interval if interval > 0 else source_rate)
    height, width = images[0].shape[:2]
    with write_atomically(path) as temporary_path:
        write_video(temporary_path, images, (width, height), rate)

"""The outcome of `adapt` for its report: the verdict, the evidence, and what to do next."""

import csv
import io
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vda.data.frames import ALL_FRAMES, Frame
from vda.detection.predictor import Prediction
from vda.detection.review_set import LABELS_FILE_NAME
from vda.reporting.timeline import Timeline
from vda.video.candidates import Candidate, CandidateJudge
from vda.video.compute_budget import run_to_completion
from vda.video.drift import DriftDetector
from vda.video.frame_sampling import SampledFrames
from vda.video.offline_teacher import TeacherOutput
from vda.video.report import (
    MAX_CLIP_FRAMES,
    NextStep,
    RunSummary,
    measure_milliseconds,
)
from vda.video.session import CameraSession
from vda.video.validated_models import ModelKind, ValidatedModels
from vda.video.validation import Comparison

# Empirical: below this flip consistency, too few detections are stable for self-training.
MIN_USEFUL_CONSISTENCY = 0.15

OUTCOMES: dict[ModelKind, str] = {
    "corrected": "Saved the model adapted without training",
    "adapted": "Saved the adapted model",
    "compact": "Saved a compact model",
    "distilled": "Saved the distilled model",
}


def summarize_run(
    session: CameraSession,
    sampled: SampledFrames,
    output: TeacherOutput,
    judge: CandidateJudge,
    candidates: Sequence[Candidate],
    best: Candidate | None,
    reason: str,
    models: ValidatedModels,
    details: dict[str, Any],
) -> RunSummary:
    """Return the outcome for `write_report`.

    Args:
        session: The run's session.
        sampled: The frames in memory.
        output: The result of the teacher stage.
        judge: The validation data.
        candidates: The validated candidates, the student first.
        best: The one in `model/`, if any.
        reason: Why there is no student, or "" if there is one.
        models: The models retained from an interrupted run.
        details: The keys of metrics.json that only `adapt` has.
    """
    pipeline, validator = judge.pipeline, judge.validator
    shown = best or next(iter(candidates), None)  # the report compares it with the original
    frames_by_number = {frame.number: frame for frame in sampled.frames}
    frames = [frames_by_number[frame.number] for frame in validator.references]

    def select_adapted(predictions: Iterable[Prediction]) -> list[Prediction]:
        return [row.relabel(pipeline.classes, pipeline.adapted_classes) for row in predictions]

    baseline = select_adapted(validator.original_predictions)
    predictions = select_adapted(shown.predictions) if shown else baseline

    clip_frames, clip_predictions = frames, predictions
    if shown and shown.kind == "compact":  # it is fast enough for all held-out frames
        clip_frames = [frame for frame in sampled.frames if frame.number >= frames[0].number]
        clip_frames = clip_frames[:MAX_CLIP_FRAMES]
        clip_predictions = select_adapted(
            run_to_completion(pipeline.predict(shown.detector, clip_frames))
        )

    is_blind = not session.train_labels and (
        not judge.can_decide or max(output.view_scores.values()) < MIN_USEFUL_CONSISTENCY
    )
    original = (shown and shown.original) or (judge.original if judge.can_decide else None)
    fallback = (
        "Kept the original model" if session.run_directory.model.exists() else "Saved no model"
    )
    verdict = _format_verdict(output, candidates, best, reason, fallback) + models.describe()
    if is_blind:
        verdict += " The detector finds too little here to adapt without labels."
    return RunSummary(
        adapted=best is not None,
        verdict=verdict,
        classes=pipeline.adapted_classes,
        models=models.summarize(best.entry if best else None),
        original_agreement=original,
        adapted_agreement=shown and shown.agreement,
        score_threshold=(best.detector if best else session.original).score_threshold,
        milliseconds=Comparison(
            measure_milliseconds(session.original, frames),
            shown and measure_milliseconds(shown.detector, frames),
        ),
        ground_truth_scores=_score_against_ground_truth(
            session,
            sampled,
            frames,
            {"original": baseline, "adapted": predictions if shown else None},
            pipeline.adapted_classes,
        ),
        view_scores=output.view_scores,
        details=details
        | {
            "validated_on": "labels" if judge.label_validator else "pseudo-labels",
            "candidates": [_describe_candidate(candidate, best) for candidate in candidates],
        },
        next_steps=_list_next_steps(session, best, is_blind),
        clip=list(zip(clip_frames, clip_predictions, strict=True)),
        comparisons=list(zip(frames, baseline, predictions, strict=True)),
        timeline=_build_timeline(
            [frames_by_number[number] for number in output.predictions],
            select_adapted(output.predictions.values()),
        ),
        marked_frames=[frames[0].number],
    )


def _format_verdict(
    output: TeacherOutput,
    candidates: Sequence[Candidate],
    best: Candidate | None,
    reason: str,
    fallback: str,
) -> str:
    if best is None:
        verdict = f"{fallback}: {reason}." if reason else f"{fallback}."
    else:
        settings = f" ({output.adaptation})" if best.kind == "corrected" else ""
        verdict = f"{OUTCOMES[best.kind]}{settings}: on held-out frames, {best.verdict.reason}."
        verdict += f" Nothing was trained: {reason}." if reason else ""
    for candidate in candidates:
        if not candidate.verdict.is_accepted:
            kind = candidate.kind
            verdict += f" The {kind} model is in rejected/{kind}: {candidate.verdict.reason}."
    return verdict


def _describe_candidate(candidate: Candidate, best: Candidate | None) -> dict[str, Any]:
    return {
        "kind": candidate.kind,
        "accepted": candidate.verdict.is_accepted,
        "saved": candidate is best,
        "reason": candidate.verdict.reason,
    }


def _list_next_steps(
    session: CameraSession, best: Candidate | None, is_blind: bool
) -> list[NextStep]:
    options, directory = session.options, session.run_directory
    arguments = ["--classes", _format_name_list(options.classes)] if options.classes else []
    detect_command = ["vda", "detect", str(directory.path), options.input, *arguments]
    steps = [
        NextStep(
            "Run the saved model.",
            shlex.join([*detect_command, "--output", f"{directory.path}-detections"]),
        )
    ]
    frames = options.frames
    optional_arguments = {
        "--weights": options.weights,
        "--class-names": _format_name_list(options.class_names),
        "--student": options.student,
        "--frames": "" if frames == ALL_FRAMES else f"{frames.start}:{frames[-1]}:{frames.step}",
    }
    arguments += [item for pair in optional_arguments.items() if pair[1] for item in pair]
    arguments += [item for teacher in options.teachers for item in ("--teacher", teacher)]
    arguments += ["--compact"] if options.compact else []
    labels_path = directory.review / LABELS_FILE_NAME
    adapt_command = ["vda", "adapt", options.model, options.input, *arguments]
    label_arguments = "--train-labels", str(labels_path), "--output", f"{directory.path}-labelled"
    purpose = "To gain more" if best and not is_blind else "To adapt with a few labels"
    merge_note = ", add your earlier labels to it" if session.train_labels else ""
    labelling_step = NextStep(
        f"{purpose}, correct {labels_path} in CVAT or Label Studio{merge_note}, and train on it.",
        shlex.join([*adapt_command, *label_arguments]),
    )
    if not best and options.is_distillation and not is_blind:
        effort = f"{2 * options.recipe.effort:g}"
        retry_command = [*adapt_command, "--effort", effort, "--output", f"{directory.path}-longer"]
        steps = [NextStep("Train for longer, or on a longer recording.", shlex.join(retry_command))]
    return [labelling_step] if is_blind else [*steps, labelling_step]


def _format_name_list(names: Sequence[str]) -> str:
    """Return `names` as the CSV row that the command line takes."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(names)
    return row.getvalue()


def _score_against_ground_truth(
    session: CameraSession,
    sampled: SampledFrames,
    frames: Sequence[Frame],
    predictions_by_model: dict[str, list[Prediction] | None],
    classes: Sequence[str],
) -> dict[str, Any] | None:
    """Return the `labelled` of metrics.json: each model's AP on `frames`, for `classes`."""
    if (scorer := session.scorer) is None:
        return None
    numbers = [frame.number for frame in frames]
    scales = [sampled.original_sizes[frame.number][0] / frame.picture.shape[1] for frame in frames]
    trained_frames = session.train_labels.frames if session.train_labels else []
    scored_numbers = set(numbers) - {frame.number for frame in trained_frames}

    def compute_scores(predictions: list[Prediction]) -> dict[str, Any] | None:
        counts = [len(prediction.boxes) for prediction in predictions]
        boxes, labels, scores = map(np.concatenate, zip(*predictions, strict=True))
        detections = Prediction(boxes * np.repeat(scales, counts)[:, None], labels, scores)
        return scorer.compute_ap(scored_numbers, np.repeat(numbers, counts), detections, classes)

    return {"frames": len(scored_numbers)} | {
        model: compute_scores(predictions) if predictions else None
        for model, predictions in predictions_by_model.items()
    }


def _build_timeline(key_frames: Sequence[Frame], predictions: Sequence[Prediction]) -> Timeline:
    timeline, drift = Timeline(), DriftDetector()
    for frame, prediction in zip(key_frames, predictions, strict=True):
        drift.update(frame)
        timeline.add(frame.number, prediction, drift.value)
    return timeline

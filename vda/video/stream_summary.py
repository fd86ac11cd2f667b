"""What a stream keeps for its report, and the `RunSummary` that it makes of that."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from vda.data.formats import mot
from vda.data.frames import Frame
from vda.detection.predictor import Prediction, Predictor
from vda.engine.acceleration.onnx_runtime import assume_serving
from vda.errors import UserError
from vda.reporting.timeline import Timeline
from vda.video.image_size import MAX_SIDE, get_limited_size
from vda.video.model_selector import ModelSelector
from vda.video.report import MAX_CLIP_FRAMES, SAMPLE_COUNT, RunSummary, format_view_scores
from vda.video.session import CameraSession
from vda.video.validation import Comparison

log = logging.getLogger(__name__)

MIN_CLIP_SIDE = 256


class StreamSummary:
    """Collects the recent frames and the timeline of `session`, whose model `selector` chooses.

    The `camera_count` cameras of a process divide the memory for clips among them.
    """

    def __init__(self, session: CameraSession, selector: ModelSelector, camera_count: int) -> None:
        self._session, self._selector = session, selector
        self.timeline = Timeline()
        self._clip_side = max(MIN_CLIP_SIDE, round(MAX_SIDE / math.sqrt(camera_count)))
        self._clip: deque[tuple[Frame, Prediction]] = deque(maxlen=MAX_CLIP_FRAMES)
        sample_count = 2 * SAMPLE_COUNT if camera_count == 1 else SAMPLE_COUNT
        self._samples: deque[Frame] = deque(maxlen=sample_count)  # to compare the models on
        self._frame_count = 0

    def add_frame(self, frame: Frame, prediction: Prediction) -> None:
        """Record `frame` with its served `prediction`."""
        self.timeline.add(frame.number, prediction, self._selector.drift.value)
        clip_frame = _downscale_frame(frame, self._clip_side)
        scale = clip_frame.picture.shape[1] / frame.picture.shape[1]
        self._clip.append((clip_frame, prediction._replace(boxes=prediction.boxes * scale)))
        if self._frame_count % (MAX_CLIP_FRAMES // (self._samples.maxlen or 1)) == 0:
            self._samples.append(_downscale_frame(frame, MAX_SIDE))
        self._frame_count += 1

    def summarize_running(self, totals: Mapping[str, int]) -> RunSummary:
        """Return the outcome so far, without the parts that need inference or video encoding."""
        selector = self._selector
        entry, events = selector.serving_entry, selector.list_events()
        return RunSummary(
            adapted=entry is not None,
            verdict=f"Running, with {self._describe_models()}",
            classes=selector.original.classes,
            models=selector.models.summarize(entry),
            original_agreement=selector.agreements[0],
            adapted_agreement=selector.agreements[1],
            score_threshold=selector.serving.score_threshold,
            milliseconds=Comparison(),
            ground_truth_scores=None,
            view_scores=format_view_scores(selector.view_scores),
            details={
                "state": "running",
                "frames": totals["frames"],
                "dropped": totals["dropped"],
                "events": events,
            },
            clip=(),
            comparisons=(),
            timeline=self.timeline,
            marked_frames=[event["frame"] for event in events],
        )

    def summarize_ended(
        self, totals: Mapping[str, int], frame_numbers: range, is_finished: bool
    ) -> RunSummary:
        """Return the outcome on `frame_numbers`. `is_finished` is false if the run was stopped."""
        summary, frames = self.summarize_running(totals), list(self._samples)
        before, original_milliseconds = _time_predictions(self._selector.original, frames)
        after, adapted_milliseconds = before, None
        if summary.adapted:
            after, adapted_milliseconds = _time_predictions(self._selector.serving, frames)
        resume_hint = "" if is_finished else " Pass --resume to continue."
        return replace(
            summary,
            verdict=f"Ended with {self._describe_models()}{resume_hint}",
            milliseconds=Comparison(original_milliseconds, adapted_milliseconds),
            ground_truth_scores=self._score_rows(frame_numbers) if totals["frames"] else None,
            details=summary.details | {"state": "finished" if is_finished else "stopped"},
            clip=list(self._clip),
            comparisons=list(zip(frames, before, after, strict=True)),
        )

    def _describe_models(self) -> str:
        outcome = "the original model, unchanged"
        if entry := self._selector.serving_entry:
            outcome = "a compact model" if entry.kind == "compact" else "the adapted model"
        return f"{outcome}.{self._selector.models.describe()}"

    def _score_rows(self, frame_numbers: range) -> dict[str, Any] | None:
        """Return the `labelled` of metrics.json: the AP of detections.txt."""
        if not (scorer := self._session.scorer):
            return None
        scores = None
        try:
            rows = mot.read_rows(self._session.run_directory.detections)
        except UserError as error:  # this must not prevent the report
            log.warning("AP is unavailable: %s", error)
        else:
            detections = Prediction.from_lists(rows.boxes, rows.classes - 1, rows.scores)
            classes = self._session.original.classes
            scores = scorer.compute_ap(frame_numbers, rows.frames, detections, classes)
        return {"frames": len(frame_numbers), "original": None, "adapted": scores}


def _downscale_frame(frame: Frame, max_side: int) -> Frame:
    """Return `frame` with at most `max_side` pixels a side. It is bilinear, for speed."""
    if (size := get_limited_size(frame.picture, max_side)) == frame.picture.shape[1::-1]:
        return frame
    return frame._replace(picture=np.asarray(cv2.resize(frame.picture, size), np.uint8))


def _time_predictions(
    model: Predictor, frames: Sequence[Frame]
) -> tuple[list[Prediction], float | None]:
    """Return the predictions of `model` on `frames`, and its median milliseconds per frame."""
    predictions: list[Prediction] = []
    durations = []
    for frame in frames:
        start_time = time.perf_counter()
        with assume_serving():
            predictions += model.predict([frame.picture])
        durations.append(time.perf_counter() - start_time)
    return predictions, round(1000 * float(np.median(durations)), 1) if frames else None

"""The serving side of adaptation: which model serves a camera, and the clips for its learner."""

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vda.data.frames import Frame
from vda.data.images import ImageArray
from vda.data.regions import IgnoredRegions
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction, Predictor
from vda.video.agreement import Agreement
from vda.video.camera_models import ModelCache
from vda.video.clips import ClipBuffer
from vda.video.config import CameraOptions
from vda.video.drift import Appearance, DriftDetector
from vda.video.input_adaptation import InputAdaptation
from vda.video.learner_messages import LearnerEvent, LearnerHost, Restart, RoundRequest
from vda.video.validated_models import ValidatedModel, ValidatedModels

log = logging.getLogger(__name__)

MAX_EVENTS = 200

_camera_ids = itertools.count()


class ModelSelector:
    """Switches a camera's serving model on drift, on its learner's decisions, or on request.

    One thread calls `observe`, and the same or another one `run_step`. No method holds the lock
    while it computes, loads or saves, so `observe` never waits for learning.

    Args:
        original: The original model.
        options: The camera's options.
        frame_rate: The source's nominal frames per second.
        models: Where accepted models are saved before they serve.
        model_cache: It makes cameras share equal weights.

    Attributes:
        serving: The model to predict with.
        serving_entry: Its record in `models`, or None for the original.
        drift: The drift detector.
        events: The latest events, each with its `frame` number and a description `what`.
        agreements: The latest agreement of the original, and of an adapted model if one serves.
        view_scores: The result of the latest `InputSearch`.
        is_paused: Whether a user has paused learning.
        is_collecting: Whether frames are stored for the next round.
        is_training: Whether the latest round trained a student.
        last_usable_time: The monotonic time of the latest frame that was not an outlier.
        round_count: The number of completed rounds.
        name: The camera's name for log messages, if there are several.
        is_live: Whether events get a Unix `time`.
        regions: The regions that the learner ignores.
        on_change: It is called after the serving model or `is_paused` has changed.
        warm_up: It is called with a model and the latest image, before that model serves.
    """

    def __init__(
        self,
        original: Predictor,
        options: CameraOptions,
        frame_rate: float,
        models: ValidatedModels,
        model_cache: ModelCache,
    ) -> None:
        self.original = self.serving = original
        self.serving_entry: ValidatedModel | None = None
        self.options, self.models = options, models
        self.drift = DriftDetector()
        self.events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        self.agreements: tuple[Agreement | None, Agreement | None] = None, None
        self.view_scores: dict[InputAdaptation, float] = {}
        self.is_paused, self.is_collecting, self.is_training = False, options.adapt, False
        self.last_usable_time, self.round_count = -math.inf, 0
        self.name, self.is_live = "", False
        self.regions = IgnoredRegions((), (1, 1))
        self.on_change: Callable[[], object] = lambda: None
        self.warm_up: Callable[[Predictor, ImageArray], object] = lambda *_: None
        self.camera_id = next(_camera_ids)

        self._frame_rate, self._model_cache = frame_rate, model_cache
        self._lock = threading.RLock()
        self._clips = ClipBuffer(frame_rate)
        self._last_frame: Frame | None = None
        self._frame_number = 0
        self._is_round_active = False
        self._restart: Restart | None = None  # for the next round
        self._generation = 0  # it rises on each restart, which makes a running step's result stale
        self._validated_appearance: Appearance | None = None  # that of the latest round's clip

    @property
    def has_work(self) -> bool:
        """Whether `run_step` would run a step."""
        with self._lock:
            return not self.is_paused and (self._is_round_active or self._clips.is_complete)

    @property
    def is_round_active(self) -> bool:
        return self._is_round_active

    @property
    def unvalidated_drift(self) -> float:
        """The distance in appearance from the latest round's clip, or from the first frame."""
        current, validated = self.drift.current, self._validated_appearance
        return validated.compute_distance(current) if current and validated else 0.0

    def list_events(self) -> list[dict[str, Any]]:
        """Return a copy of `events`, which another thread may be appending to."""
        with self._lock:
            return list(self.events)

    def resume(self, entry: ValidatedModel | None, frame_number: int) -> None:
        """Serve the retained model `entry` from `frame_number`, if it loads, and revalidate."""
        self._frame_number = frame_number
        detector = self._load_for_serving(entry) if entry and entry.status == "valid" else None
        with self._lock:
            if detector is not None:
                self.serving, self.serving_entry = detector, entry
            self.restart_learner()

    def observe(self, frame: Frame, prediction: Prediction, model: Predictor) -> None:
        """Add the next `frame`, with the `prediction` that `model` made for it."""
        self._last_frame, self._frame_number = frame, frame.number
        is_changed = self.drift.update(frame)
        self._validated_appearance = self._validated_appearance or self.drift.reference
        if is_changed:
            self._switch_after_drift()
        elif not self.drift.is_outlier:  # outliers are used for neither training nor validation
            self.last_usable_time = time.monotonic()
            with self._lock:
                if self.is_collecting and not self.is_paused and model is self.serving:
                    self._clips.add(frame, prediction)

    def run_step(self, host: LearnerHost) -> float | None:
        """Run one step on `host`. Return its cost in reference seconds, or None without work."""
        with self._lock:
            if not self.has_work:
                return None
            request = None if self._is_round_active else self._create_round_request()
            generation, self._is_round_active = self._generation, True
        result = host.run_step(self.camera_id, request)
        for event in result.events:
            self._apply_event(event, generation)
        with self._lock:
            if generation == self._generation:
                self.agreements, self.view_scores = result.agreements, result.view_scores
                if result.is_round_complete:
                    self._is_round_active, self.is_training = False, result.is_training
                    self.round_count += 1
        return result.cost

    def set_collecting(self, is_collecting: bool) -> None:
        """Start or stop storing frames. Stopping frees them, and abandons a round in progress."""
        with self._lock:
            self.is_collecting, self._is_round_active = is_collecting, False
            self._clips = ClipBuffer(self._frame_rate)

    def set_paused(self, is_paused: bool) -> None:
        """Pause or continue learning. Drift still switches between validated models."""
        with self._lock:
            if is_paused == self.is_paused:
                return
            self.is_paused = is_paused
            self._clips = ClipBuffer(self._frame_rate)
            self.record_event("learning was paused" if is_paused else "learning was continued")
        self.on_change()

    def roll_back(self) -> None:
        """Serve the original, withdraw the adapted model, and pause learning."""
        with self._lock:
            if (entry := self.serving_entry) is None:
                return
            self._set_serving(None, None, f"rolled back from {entry.name} on request")
            self.restart_learner(discards_student=True)
            self.is_paused = True
        self.models.update_entry(replace(entry, status="withdrawn"))
        self.on_change()

    def restart_learner(self, discards_student: bool = False) -> None:
        """Abandon the round and the clip in progress. The next round starts with a `Restart`."""
        with self._lock:
            discards_student |= bool(self._restart and self._restart.discards_student)
            self._restart = Restart(discards_student=discards_student)
            self._generation += 1
            self._is_round_active, self.agreements = False, (None, None)
            self._clips = ClipBuffer(self._frame_rate)

    def record_event(self, description: str, frame_number: int | None = None) -> None:
        """Add `description` to `events` and to the log, by default at the latest frame."""
        event = {"frame": frame_number or self._frame_number, "what": description}
        with self._lock:
            self.events.append((event | {"time": round(time.time(), 3)}) if self.is_live else event)
        prefix = f"{self.name}, frame" if self.name else "Frame"
        log.info("%s %d: %s", prefix, event["frame"], description)

    def _create_round_request(self) -> RoundRequest:
        clip = self._clips.pop_clip()
        restart, self._restart = self._restart, None
        if restart and self.serving_entry and isinstance(self.serving, Detector):
            restart = restart._replace(entry=self.serving_entry, detector=self.serving)
        self._validated_appearance = Appearance.measure([clip[-1][0].picture])
        retained_models = [
            (entry, self.models.get_path(entry))
            for entry in self.models.list_nearest(self._validated_appearance)
            if entry != self.serving_entry and entry.status != "withdrawn"
        ]
        return RoundRequest(
            self.options,
            self._frame_rate,
            self.regions,
            restart,
            clip,
            list(self._clips.background_frames),
            retained_models,
        )

    def _switch_after_drift(self) -> None:
        """Serve the valid model of the new appearance if there is one, and else the original."""
        appearance = self.drift.reference
        assert appearance is not None
        self.record_event("drift detected", self.drift.change_start)
        self.restart_learner()
        matches = [
            entry
            for entry in self.models.list_nearest(appearance)
            if entry.status == "valid"
            and entry.appearance
            and entry.appearance.compute_distance(appearance) < 1
        ]
        # Of the two models that an appearance can have, the later one has replaced the other.
        matches = [entry for entry in matches if entry.appearance == matches[0].appearance]
        entry = max(matches, key=lambda entry: entry.frame, default=None)
        if entry == self.serving_entry:
            return
        detector = self._load_for_serving(entry) if entry else None
        if entry and detector is not None:
            description = f"the retained model {entry.name} took over (same appearance)"
            self._set_serving(entry, detector, description)
        else:
            self._set_serving(None, None, "reverted to the original model")
        self.restart_learner()
        self.on_change()

    def _apply_event(self, event: LearnerEvent, generation: int) -> None:
        if not event.changes_model:
            self.record_event(event.description)
            return
        entry, detector, previous_entry = event.entry, None, self.serving_entry
        if entry and event.detector is not None:
            if self._restart and self._restart.discards_student:  # a user has just rolled it back
                return
            entry = self.models.add(replace(entry, frame=self._frame_number), event.detector)
            detector = self._prepare_for_serving(event.detector)
        elif entry:
            entry = replace(entry, status="valid")
            detector = self._load_for_serving(entry)
        with self._lock:
            if generation != self._generation:
                return
            if self.is_paused or (entry and detector is None):
                self.restart_learner()  # which tells the learner what still serves
                return
            self._set_serving(entry, detector, event.description)
        if entry and event.detector is None:
            self.models.update_entry(entry)
        elif previous_entry and not entry:
            self.models.update_entry(replace(previous_entry, status="regressed"))
        self.on_change()

    def _load_for_serving(self, entry: ValidatedModel) -> Detector | None:
        detector = self.models.load(entry)
        return None if detector is None else self._prepare_for_serving(detector)

    def _prepare_for_serving(self, detector: Detector) -> Detector:
        detector = self._model_cache.deduplicate(detector)
        if self._last_frame:
            self.warm_up(detector, self._last_frame.picture)
        return detector

    def _set_serving(
        self, entry: ValidatedModel | None, detector: Detector | None, description: str
    ) -> None:
        with self._lock:
            self.serving = self.original if detector is None else detector
            self.serving_entry = entry
            self._clips.clear()  # the buffered predictions are the previous model's
            self.record_event(description)

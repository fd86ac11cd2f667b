"""The resources that `adapt` and `stream` share: source, original model and run directory."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from vda.data.camera_list import limit_frame_rate
from vda.data.fingerprints import compute_labels_digest
from vda.data.formats import TEST_SPLITS, read_labelled
from vda.data.frames import ALL_FRAMES, Frame, FrameSource, open_source
from vda.data.frames.urls import parse_url
from vda.data.input_paths import resolve_input_paths
from vda.data.regions import IgnoredRegions
from vda.data.timestamps import get_timestamps_path
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Predictor
from vda.detection.review_set import LABELS_FILE_NAME
from vda.engine.device import Runtime
from vda.engine.run_directory import RunDirectory
from vda.errors import UserError
from vda.fingerprints import compute_model_digest
from vda.video.camera_models import ModelCache
from vda.video.compute_budget import estimate_inference_cost
from vda.video.config import CameraOptions, Command
from vda.video.fingerprints import compute_source_fingerprint
from vda.video.frame_sampling import RATE_SECONDS
from vda.video.ground_truth import GroundTruthScorer
from vda.video.image_size import limit_image_size
from vda.video.train_labels import TrainLabels

log = logging.getLogger(__name__)

_save_lock = threading.Lock()  # saving copies the weights, so cameras take turns


class CameraRunDirectory(RunDirectory):
    """A run directory with the additional files of the camera `command`."""

    option_name = "--output"

    def __init__(self, path: Path, command: Command, inputs: Sequence[str | Path] = ()) -> None:
        super().__init__(path, inputs)
        self.detections = path / "detections.txt"
        self.tracks = path / "tracks.txt"
        self.clip = path / "clip.mp4"
        self.review = path / "review"
        self.rejected = path / "rejected"
        self.teacher = path / "teacher"  # an earlier round's student, until the run is complete
        self.original = path / "original"  # the original model of a saved `OnlineAdapter`
        self.progress = path / "progress.json"
        self.result_files.append(self.clip)
        self.state_files.append(self.progress)
        if command == "stream":
            self.state_files += [self.detections, get_timestamps_path(self.detections), self.tracks]

    def is_resumable(self) -> bool:
        return self.config.exists()

    def save_model(self, model: Predictor) -> None:
        """Put `model` in `model/`. If it is not a `Detector`, there is no `model/`."""
        if isinstance(model, Detector):
            with _save_lock:
                model.save(self.model, replace=True)
        else:
            self.remove(self.model)


class CameraSession:
    """Opens and validates the inputs of a run. Nothing is written before `start_run`.

    Args:
        command: The command that is run.
        model: The original model.
        input: The frame source.
        output: The run directory.
        model_cache: The loaded models that several cameras share.
        source: `input`, if it has already been opened.
        **option_values: The other fields of `CameraOptions`.

    Attributes:
        original: The original model, with `options.classes` active.
        classes: The classes to adapt, which may be new to `original`. Empty if none were named.
        regions: The `options.ignored_regions`, whose pixels are those of the first frame.
        teachers: The models that `options.teachers` names.
        student: The model that `options.student` names, if that is set.
        train_labels: The content of `options.train_labels`, if that is set.
        scorer: The scorer of `options.labels`, if that is set.
    """

    def __init__(
        self,
        command: Command,
        model: str | Path,
        input: str | Path,
        output: str | Path,
        *,
        model_cache: ModelCache | None = None,
        source: FrameSource | None = None,
        **option_values: Any,
    ) -> None:
        self.start_time = time.perf_counter()
        self.source = source or open_source(input)
        options = CameraOptions(
            command=command, model=str(model), input=self.source.name, **option_values
        )
        frames = limit_frame_rate(options.frames, self.source.rate, options.frame_rate)
        # run.yaml has the frames as given, since a live source's measured rate may vary.
        self._saved_options = options
        self.options = options = options.model_copy(update={"frames": frames})
        if options.train_labels and command != "adapt":
            raise UserError("--train-labels is for vda adapt. Stream the model that it saves.")
        self.train_labels: TrainLabels | None = None
        if options.train_labels:
            self.train_labels = TrainLabels.read(
                options.train_labels, self.source, options.frames, options.classes
            )
        self.run_directory = self._open_run_directory(Path(output).expanduser())

        self.runtime = Runtime.choose(options.device, options.precision)
        self.model_cache = model_cache or ModelCache()
        labelled_classes = self.train_labels.classes if self.train_labels else ()
        models = self.model_cache.load_models(options, labelled_classes)
        self.original, self.classes, self.teachers, self.student = models
        self.scorer: GroundTruthScorer | None = None
        if options.labels:
            classes = self.classes or self.original.classes
            self.scorer = GroundTruthScorer(options.labels, self.source, classes)
        self._fingerprints = self._compute_fingerprints(model, input)
        first_image = self._read_first_frame().picture
        self.regions = IgnoredRegions(options.ignored_regions, first_image.shape[1::-1])
        self._first_image = limit_image_size(first_image)

    @cached_property
    def inference_cost(self) -> float:
        """The cost of the original's forward pass on the first frame, in reference seconds."""
        return estimate_inference_cost(self.original, self._first_image)

    def _open_run_directory(self, path: Path) -> CameraRunDirectory:
        options = self.options
        models = [options.model, options.student, *options.teachers]
        names = [*models, options.weights, self.source.name, options.labels, options.train_labels]
        label_images = self.train_labels.dataset.files.tolist() if self.train_labels else []
        inputs = [*resolve_input_paths(names), *label_images]
        directory = CameraRunDirectory(path, options.command, inputs)
        for model in models:
            directory.check_starting_model(model)
        directory.check_available(self._saved_options, options.resume, options.overwrite)
        if not (options.resume and directory.metrics.exists()):
            directory.check_writable(directory.review / LABELS_FILE_NAME)  # it may be corrected
        return directory

    @contextmanager
    def start_run(self) -> Iterator[None]:
        """Lock and initialize the run directory, with the original in `model/` if that is empty."""
        options, directory = self._saved_options, self.run_directory
        is_stream = options.command == "stream"
        fingerprints = self._fingerprints.copy()
        saved = directory.read_fingerprints() if options.resume else {}
        if is_stream and saved.get("INPUT"):  # a stream may continue on a recording that has grown
            fingerprints["INPUT"] = compute_source_fingerprint(self.source, saved["INPUT"])
        has_new_labels = bool(options.labels) and saved.get("--labels") != fingerprints["--labels"]
        if saved and has_new_labels and not is_stream and directory.metrics.exists():
            raise UserError(
                f"{directory.path} is complete, but was not scored on these --labels. "
                "Score its model with vda detect and vda evaluate."
            )
        with directory.start_run(options, options.resume, options.overwrite, fingerprints):
            if is_stream and has_new_labels:
                directory.remove(directory.metrics)  # so that a complete stream is scored again
            if fingerprints != self._fingerprints:
                directory.write_config(options, self._fingerprints)
            if not directory.list_outputs(directory.model):
                self.save_model(self.original)
            yield

    def save_model(self, model: Predictor) -> None:
        """Put `model` in the run directory's `model/`."""
        self.run_directory.save_model(model)

    def read_completed_metrics(self) -> dict[str, Any]:
        """Return the content of metrics.json, for a resumed run that is already complete."""
        log.info("%s is complete, so there is nothing to resume", self.run_directory.path)
        return self.run_directory.read_metrics()

    def _compute_fingerprints(self, model: str | Path, input: str | Path) -> dict[str, str]:
        """Return a digest of each input's content, keyed by the argument that names the input."""
        options, url = self.options, parse_url(str(input))
        labels = read_labelled(options.labels, TEST_SPLITS, quiet=True) if options.labels else None
        train_labels = self.train_labels and compute_labels_digest(self.train_labels.dataset)
        return {
            "--teacher": compute_model_digest(*options.teachers),
            "--student": compute_model_digest(options.student),
            "--train-labels": train_labels or "",
            "MODEL": compute_model_digest(model, options.weights),
            "the camera's URL": url.identity if url else "",
            "INPUT": compute_source_fingerprint(self.source),
            "--labels": compute_labels_digest(labels) if labels else "",
        }

    def _read_first_frame(self) -> Frame:
        source, selection = self.source, self.options.frames
        with closing(source.frames(ALL_FRAMES if source.live else selection)) as frames:
            if (first_frame := next(frames, None)) is None:
                detail = "" if source.count is None else f"; the source has {source.count}"
                raise UserError(f"{source.name}: --frames selects no frames{detail}")
            # An MJPEG camera states no frame rate, so its source must time some frames.
            for frame in frames if source.live else ():
                if frame.seconds > first_frame.seconds + RATE_SECONDS:
                    break
        return first_frame

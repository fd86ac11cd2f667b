"""`vda detect`: run a predictor on images, a video file or a live stream."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from vda.data.camera_list import resolve_input_model
from vda.data.classes import (
    deduplicate_classes,
    find_class_indices,
    require_classes,
    select_classes,
)
from vda.data.dataset import Dataset, DatasetBuilder
from vda.data.formats import coco, read_unlabelled
from vda.data.frame_writer import FrameWriter, list_row_files, resolve_min_score, select_scores
from vda.data.frames import ALL_FRAMES, Frame, FrameSource, open_source, open_video
from vda.data.images import ImageArray, UnreadableImageError, read_image
from vda.data.input_paths import resolve_input_paths
from vda.data.regions import IgnoredRegions, Polygon
from vda.detection.predictor import Prediction, Predictor
from vda.detection.predictors import load_predictor
from vda.engine.device import Precision
from vda.errors import UserError
from vda.logs import create_progress_bar
from vda.outputs import OutputDirectory

log = logging.getLogger(__name__)

RESULT_NAMES = "detections.json", "detections.txt", "tracks.txt"
# Decimal digits in detections.json.
BOX_DECIMALS = 3
SCORE_DECIMALS = 7

FramePredictions = Generator[tuple[Frame, Prediction], None, None]
# Called once, with an iterator of (frame, prediction) pairs to consume and with their source.
FrameConsumer = Callable[[Iterator[tuple[Frame, Prediction]], FrameSource], object]


def detect(
    model: str | Path | Predictor,
    input: str | Path,
    output: str | Path,
    classes: Sequence[str] = (),
    frames: range = ALL_FRAMES,
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
    weights: str | Path = "",
    class_names: Sequence[str] = (),
    follower: FrameConsumer | None = None,
    min_score: float | None = None,
) -> Path:
    """Detect objects in images or a video, and write the detections to a file.

    Args:
        model: A `Predictor`, or a model name or path that `load_predictor` accepts.
        input: Images, a dataset, a video file or a live stream. A live stream is read until the
            end of `frames`, or until Ctrl-C.
        output: The output directory.
        classes: The classes to report; by default, all of the model's. They are the prompts of a
            text-prompted model.
        frames: The frame or image numbers to process, counting from 1.
        device: Passed to `load_predictor`, unless `model` is a `Predictor`.
        precision: As for `device`.
        overwrite: Whether to replace earlier results in `output`.
        weights: As for `device`.
        class_names: As for `device`.
        follower: A consumer of the frames and their predictions, such as a `TrackWriter`. With
            one, images are also read as the frames of a video.
        min_score: The lowest score to write. By default it is the model's recommended threshold
            for a live stream, and otherwise 0.

    Returns:
        The path of `output/detections.json` (COCO) for images, or of `output/detections.txt`
        (MOTChallenge) for a video.
    """
    if isinstance(input, list | tuple):
        raise UserError("`input` is one frame source. For several, call vda.detect.")
    video = open_source(input) if follower else open_video(input)
    job = DetectionJob(
        input,
        video,
        OutputDirectory(output, resolve_input_paths([input, weights])),
        classes=classes,
        frames=frames,
        min_score=min_score,
        overwrite=overwrite,
        follower=follower,
    )
    if isinstance(model, Predictor):
        predictor, model_name = model, "the model"
    else:
        model_name = resolve_input_model(model, input)
        predictor = load_predictor(model_name, device, precision, weights, class_names, classes)
    require_classes(classes, predictor.classes, model_name)
    job.run(predictor)
    return job.path


@dataclass
class DetectionJob:
    """Detection on one input. The attributes that are not listed are the arguments of `detect`.

    Attributes:
        video: The frame source of `input`, or None to read it as separate images.
        directory: The output directory.
        ignored_regions: Polygons in which no detection is reported. See `IgnoredRegions`.
        description: The label of the progress bar, or "" for no progress bar.
        frame_count: The number of frames or images that have been processed.
        detection_count: The number of detections that have been written.
    """

    input: str | Path
    video: FrameSource | None
    directory: OutputDirectory
    _: KW_ONLY
    classes: Sequence[str] = ()
    frames: range = ALL_FRAMES
    min_score: float | None = None
    overwrite: bool = False
    follower: FrameConsumer | None = None
    ignored_regions: Sequence[Polygon] = ()
    description: str = "detecting"
    frame_count: int = field(default=0, init=False)
    detection_count: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.path = self.directory.path / ("detections.txt" if self.video else "detections.json")
        resolve_min_score(self.min_score, None, is_live=False)
        if not self.overwrite:
            self._check_earlier_results()

    def run(self, predictor: Predictor, predictions: FramePredictions | None = None) -> None:
        """Write the detections of `predictor`, which must have `classes`, to `path`.

        Args:
            predictor: The model.
            predictions: Its predictions on `video`, if the caller computes them. They are closed.
        """
        classes = deduplicate_classes(self.classes) or predictor.classes
        class_indices = find_class_indices(classes, predictor.classes)
        is_live = bool(self.video and self.video.live)
        min_score = resolve_min_score(self.min_score, predictor.score_threshold, is_live)
        with self.directory.lock():
            if self.video is None:
                self._detect_in_images(predictor, class_indices, min_score)
                return
            label_map = np.full(len(predictor.classes), -1)  # -1 for classes that are not reported
            label_map[class_indices] = range(len(class_indices))
            with closing(predictions or self._predict_frames(predictor, self.video)) as results:
                if (first_result := next(results, None)) is None:
                    if is_live:
                        raise UserError(f"{self.video.name}: stopped before its first frame")
                    raise UserError(f"{self.video.name}: --frames selects none of its frames")
                # Check again: another run may have finished while the model was loading.
                self.directory.remove(*self._check_earlier_results())
                all_results = itertools.chain([first_result], results)
                self._write_frames(self.video, all_results, label_map, min_score)

    def _check_earlier_results(self) -> list[Path]:
        """Return the paths of earlier results, or raise a UserError if they cannot be replaced."""
        paths = [self.directory.path / name for name in RESULT_NAMES]
        paths += [file for path in paths if path.suffix == ".txt" for file in list_row_files(path)]
        new_paths = [self.path, *list_row_files(self.path)] if self.video else [self.path]
        self.directory.check_replaceable(new_paths, self.overwrite, paths)
        return paths

    def _predict_frames(self, predictor: Predictor, video: FrameSource) -> FramePredictions:
        with closing(video.frames(self.frames)) as frames:
            yield from detect_in_frames(predictor, frames, video.live)

    def _detect_in_images(
        self, predictor: Predictor, class_indices: list[int], min_score: float
    ) -> None:
        earlier_results = self._check_earlier_results()
        images = read_unlabelled(self.input)
        indices = select_image_indices(images, self.frames)
        detections = detect_in_images(predictor, images, indices)
        regions = IgnoredRegions(self.ignored_regions, tuple(detections.sizes[0]))
        fractional_boxes = detections.boxes / np.tile(detections.sizes[detections.image_indices], 2)
        is_ignored = regions.contains(fractional_boxes, (1, 1))
        detections = select_classes(
            detections.select_boxes(select_scores(detections.scores, min_score) & ~is_ignored),
            [predictor.classes[index] for index in class_indices],
        )
        self.directory.remove(*(result for result in earlier_results if result != self.path))
        coco.write_dataset(detections, self.path)
        self.frame_count, self.detection_count = len(detections), len(detections.boxes)

    def _write_frames(
        self,
        source: FrameSource,
        results: Iterable[tuple[Frame, Prediction]],
        label_map: NDArray[np.int64],
        min_score: float,
    ) -> None:
        """Append MOTChallenge rows to `path` as `follower` iterates over `results`.

        `follower` also gets the scores below `min_score`, with which a tracker continues tracks.
        """

        def filter_and_write() -> Iterator[tuple[Frame, Prediction]]:
            regions = None
            for frame, prediction in results:
                size = frame.picture.shape[1], frame.picture.shape[0]
                if regions is None:
                    regions = IgnoredRegions(self.ignored_regions, size)
                labels = label_map[prediction.labels]
                keep_mask = (labels >= 0) & ~regions.contains(prediction.boxes, size)
                prediction = prediction._replace(labels=labels).select(keep_mask)
                times = frame.seconds, source.rate, source.arrival_time
                self.detection_count += writer.write_frame(
                    frame.number, *times, *prediction, ids=None, min_score=min_score
                )
                self.frame_count += 1
                progress_bar.update()
                yield frame, prediction

        total: int | None = len(self.frames)
        if self.frames.stop >= ALL_FRAMES.stop:
            total = source.count and len(
                range(source.count + 1)[self.frames.start :: self.frames.step]
            )
        with (
            FrameWriter(self.path, None, source.live, append=False) as writer,
            create_progress_bar(self.description, "frame", total)
            if self.description
            else tqdm(disable=True) as progress_bar,
            # Ctrl-C is the normal way to end a live run.
            suppress(KeyboardInterrupt) if source.live else nullcontext(),
        ):
            (self.follower or _exhaust_frames)(filter_and_write(), source)
        message = "%s: detected in %d frames, dropped %d"
        log.info(message, source.name, self.frame_count, source.dropped)


def detect_in_images(predictor: Predictor, images: Dataset, indices: Sequence[int] = ()) -> Dataset:
    """Run `predictor` on the images of a dataset. Unreadable images are skipped and counted.

    Args:
        predictor: The model.
        images: The dataset. Its labels are not read.
        indices: The images to process; by default, all of them.

    Returns:
        A dataset of the detections, with scores.
    """
    indices = indices or range(len(images))
    builder = DatasetBuilder(images.source, predictor.classes)
    pending_indices: deque[int] = deque()  # of images that are decoded but not yet predicted
    errors: list[UnreadableImageError] = []

    def read_images() -> Iterator[ImageArray]:
        for index in indices:
            try:
                image = read_image(images[index].path)
            except UnreadableImageError as error:
                errors.append(error)
                progress_bar.update()
            else:
                pending_indices.append(index)
                yield image

    with create_progress_bar("detecting", "image", len(indices)) as progress_bar:
        for boxes, labels, scores in predictor.predict(read_images()):
            index = pending_indices.popleft()
            builder.add_boxes(
                builder.add_image(images[index].path, tuple(images.sizes[index])),
                labels,
                boxes.astype(float).round(BOX_DECIMALS),
                scores=scores.astype(float).round(SCORE_DECIMALS),
            )
            progress_bar.update()
    if len(errors) == len(indices):
        raise errors[0]
    builder.report("skipped {} unreadable images", errors)
    return builder.build()


def detect_in_frames(
    predictor: Predictor, frames: Iterable[Frame], live: bool
) -> Iterator[tuple[Frame, Prediction]]:
    """Yield each of `frames` with the prediction of `predictor`.

    If `live`, frames are predicted one by one, for low latency. Otherwise they may be batched.
    """
    if live:
        for frame in frames:
            yield frame, next(predictor.predict([frame.picture]))
        return
    pending_frames: deque[Frame] = deque()  # itertools.tee would keep dozens of images in memory

    def read_images() -> Iterator[ImageArray]:
        for frame in frames:
            pending_frames.append(frame)
            yield frame.picture

    for prediction in predictor.predict(read_images()):
        yield pending_frames.popleft(), prediction


def select_image_indices(images: Dataset, frames: range) -> list[int]:
    """Return, in frame order, the indices of the `images` whose frame number is in `frames`."""
    frame_numbers = images.get_frame_numbers()
    indices = [index for index in images.get_frame_order() if frame_numbers[index] in frames]
    if not indices:
        raise UserError(f"{images.source}: has {len(images)} images, so --frames selects none")
    return indices


def _exhaust_frames(results: Iterator[tuple[Frame, Prediction]], source: FrameSource) -> None:
    """The default `FrameConsumer`, which discards `results`."""
    deque(results, maxlen=0)

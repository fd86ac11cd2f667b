"""The review set of `adapt`: the key frames that are most useful to label."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from vda.data.classes import find_class_indices
from vda.data.frames.image_sequence import ImageSequenceSource
from vda.data.images import ImageArray
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.detection.review_set import (
    ReviewImage,
    format_frame_name,
    get_relative_names,
    write_review_set,
)
from vda.detection.select import compute_uncertainty, select_diverse_indices
from vda.video.frame_sampling import SampledFrames
from vda.video.pipeline import CameraPipeline
from vda.video.session import CameraSession
from vda.video.track_linking import compute_thumbnail

REVIEW_FRAME_COUNT = 15  # about ten minutes of correction


def write_frame_review_set(
    session: CameraSession,
    pipeline: CameraPipeline,
    sampled: SampledFrames,
    key_frames: Sequence[PseudoLabeledFrame],
    predictions: Mapping[int, Prediction],
) -> None:
    """Write diverse `key_frames` with uncertain `predictions` to `review/`, at their full size.

    Frames that `--train-labels` already covers are left out, unless there are no others.
    """
    labelled_frames = session.train_labels.frames if session.train_labels else []
    labelled_numbers = {frame.number for frame in labelled_frames}
    frames = [frame for frame in key_frames if frame.number not in labelled_numbers] or key_frames
    uncertainties = np.array(
        [compute_uncertainty(pipeline.select_adapted(predictions[key.number])) for key in frames]
    )
    # The mean is added because a frame without detections may be one on which the teacher fails.
    priorities = uncertainties + uncertainties.mean()
    thumbnails = np.array([compute_thumbnail(frame.image) for frame in frames])
    indices = select_diverse_indices(priorities, thumbnails, min(REVIEW_FRAME_COUNT, len(frames)))
    frames = [frames[index] for index in sorted(indices)]

    label_map = np.array(find_class_indices(pipeline.classes, pipeline.adapted_classes))
    images = []
    for frame, (name, content) in zip(
        frames, _read_contents(session, sampled, frames), strict=True
    ):
        objects = frame.select(np.isin(frame.labels, pipeline.adapted_labels))
        scale = sampled.original_sizes[frame.number][0] / frame.image.shape[1]
        scale = 1 if content is frame.image else scale
        images.append(ReviewImage(name, content, objects.boxes * scale, label_map[objects.labels]))
    directory = session.run_directory
    directory.remove(directory.review)
    write_review_set(directory.review, images, pipeline.adapted_classes)


def _read_contents(
    session: CameraSession, sampled: SampledFrames, frames: Sequence[PseudoLabeledFrame]
) -> list[tuple[str, ImageArray | Path]]:
    """Return the name and the file or pixels of each of `frames`. A live frame is as sampled."""
    source = session.source
    if type(source) is ImageSequenceSource:
        names = get_relative_names(source.files)
        return [(names[key.number - 1], Path(source.files[key.number - 1])) for key in frames]
    contents: list[tuple[str, ImageArray | Path]] = []
    for number, image, *_ in frames:
        if not source.live and image.shape[1::-1] != sampled.original_sizes[number]:
            with closing(source.frames(range(number, number + 1))) as source_frames:
                image = next((frame.picture for frame in source_frames), image)
        contents.append((format_frame_name(number), image))
    return contents

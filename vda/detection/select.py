"""Active learning: selecting the images to label, by uncertainty and diversity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import entr

from vda.core.subspaces import FeatureMatrix, normalize_rows
from vda.data.batches import ImageBatch, batch_images
from vda.data.classes import deduplicate_classes, require_classes
from vda.data.dataset import Dataset
from vda.data.formats import TRAINING_SPLITS, read_unlabelled
from vda.data.frames import is_video, open_source
from vda.data.images import ImageArray, read_image
from vda.data.input_paths import resolve_input_paths
from vda.data.validation import drop_unreadable_images
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction, Predictor
from vda.detection.predictors import load_predictor
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.detection.pseudo_labels.tta import flip_prediction, fuse_boxes
from vda.detection.review_set import (
    IMAGE_DIRECTORY_NAME,
    LABELS_FILE_NAME,
    ReviewImage,
    format_frame_name,
    get_relative_names,
    write_review_set,
)
from vda.errors import UserError
from vda.files import write_text
from vda.fingerprints import list_model_files
from vda.logs import create_progress_bar
from vda.outputs import OutputDirectory, check_output_file

ImagePool = dict[str, Path | ImageArray]  # image files by path, or frames by file name

# All values are empirical.
MAX_POOL_SIZE = 5000  # candidate images, evenly spaced over the dataset
VIDEO_POOL_RATIO = 5  # candidate frames per selected one; closer frames are near duplicates
MIN_SCORE = 0.2  # a detection with a lower score adds no uncertainty
UNCERTAINTY_OFFSET = 1e-3  # so that diversity still ranks images with zero uncertainty
THUMBNAIL_SIZE = 16, 16


def select(
    model: str | Path | Predictor,
    input: str | Path,
    output: str | Path,
    count: int = 10,
    classes: Sequence[str] = (),
    overwrite: bool = False,
    **loading: Any,
) -> list[Path]:
    """Select the images that are most useful to label, and write a review set or a list of them.

    Args:
        model: A `Predictor`, or a model name or path that `load_predictor` accepts.
        input: A video, a dataset or a directory of images. Any labels are ignored.
        output: A directory for a review set or, if it has a file extension, a text file with one
            path per line.
        count: The number of images to select.
        classes: The class names to consider; by default all of the model's. They are the
            prompts of a text-prompted model.
        overwrite: Replace an earlier `output`.
        **loading: Keyword arguments for `load_predictor`.

    Returns:
        The paths of the selected images, most useful first.
    """
    output_path, is_video_input = Path(output).expanduser(), is_video(Path(input))
    is_review_set = not output_path.suffix or output_path.is_dir()
    if is_video_input and not is_review_set:
        raise UserError(
            f"{input} is a video, so its frames have no paths to list. "
            "Give an --output without a file extension, for a review set."
        )
    if is_video_input:
        pool = _read_frame_pool(input, count)
    else:
        pool = _create_image_pool(read_unlabelled(input, TRAINING_SPLITS), count)
    input_paths = resolve_input_paths([input, loading.get("weights", "")])
    image_files = [content for content in pool.values() if isinstance(content, Path)]
    model_files = [] if isinstance(model, Predictor) else list_model_files(model)
    protected_paths = [*input_paths, *model_files, *image_files]
    directory = OutputDirectory(output_path, protected_paths)
    review_paths = [output_path / LABELS_FILE_NAME], overwrite, [output_path / IMAGE_DIRECTORY_NAME]
    if is_review_set:
        directory.check_replaceable(*review_paths)
    else:
        check_output_file(output_path, overwrite, protected_paths)

    if isinstance(model, Predictor):
        predictor, model_name = model, "the model"
    else:
        predictor, model_name = load_predictor(model, classes=classes, **loading), str(model)
    classes = deduplicate_classes(classes) or predictor.classes
    classes = [
        predictor.classes[index]
        for index in require_classes(classes, predictor.classes, model_name)
    ]
    if isinstance(predictor, Detector):
        predictor = predictor.share_weights()
        predictor.set_active_classes(classes)
    selected = _select_from_pool(predictor, classes, pool, count)
    if not is_review_set:
        write_text(output_path, "".join(f"{file}\n" for file in selected))
        return [Path(file) for file in selected]

    threshold = (
        predictor.score_threshold or TrackThresholds.from_predictions([*selected.values()])[0]
    )
    images = []
    for name, (key, prediction) in zip(
        get_relative_names([*selected]), selected.items(), strict=True
    ):
        boxes, labels, _ = prediction.select(prediction.scores >= threshold)
        images.append(ReviewImage(name, pool[key], boxes, labels))
    paths = [output_path / IMAGE_DIRECTORY_NAME / image.name for image in images]
    with directory.lock():
        directory.check_replaceable(*review_paths)
        directory.check_writable(*paths)
        directory.remove(output_path / IMAGE_DIRECTORY_NAME)
        write_review_set(output_path, images, classes)
    return paths


def _check_count(count: int, pool_size: int, source: object) -> None:
    if not 0 < count <= pool_size:
        raise UserError(f"{source}: cannot choose {count} of its {pool_size} images")


def _create_image_pool(dataset: Dataset, count: int) -> ImagePool:
    files = drop_unreadable_images(dataset.subsample(max(2 * count, MAX_POOL_SIZE))).files.tolist()
    _check_count(count, len(files), dataset.source)
    return {file: Path(file) for file in files}


def _read_frame_pool(input: str | Path, count: int) -> ImagePool:
    source = open_source(input)
    frame_count = len(source.get_timestamps())
    stride = max(1, frame_count // (VIDEO_POOL_RATIO * max(1, count)))
    frames = source.frames(range(1, frame_count + 1, stride))
    pool: ImagePool = {format_frame_name(frame.number): frame.picture for frame in frames}
    _check_count(count, len(pool), source.name)
    return pool


def select_uncertain_images(detector: Detector, dataset: Dataset, count: int) -> list[str]:
    """Return the paths of `count` diverse images of `dataset` on which `detector` is uncertain."""
    pool = _create_image_pool(dataset, count)
    return list(_select_from_pool(detector, detector.classes, pool, count))


def _select_from_pool(
    predictor: Predictor, classes: Sequence[str], pool: ImagePool, count: int
) -> dict[str, Prediction]:
    """Return `count` diverse keys of `pool` on which `predictor` is uncertain, with predictions.

    Each prediction is the average of those on the image and on its flip, for `classes`.
    """
    predictions, embeddings = [], []
    with create_progress_bar("selecting", "image", len(pool)) as progress_bar:
        for content in pool.values():
            image = read_image(content) if isinstance(content, Path) else content
            predictions_per_view, embedding = predict_with_flip(predictor, image)
            predictions.append(
                fuse_boxes(
                    [view.relabel(predictor.classes, classes) for view in predictions_per_view]
                )
            )
            embeddings.append(embedding)
            progress_bar.update()
    uncertainties, keys = np.array([*map(compute_uncertainty, predictions)]), list(pool)
    indices = select_diverse_indices(uncertainties, np.array(embeddings, float), count)
    return {keys[index]: predictions[index] for index in indices}


def compute_uncertainty(prediction: Prediction) -> float:
    """Return the summed binary entropy of the scores of `prediction`."""
    scores = prediction.scores[prediction.scores > MIN_SCORE]
    return float((entr(scores) + entr(1 - scores)).sum())


def predict_with_flip(
    predictor: Predictor, image: ImageArray
) -> tuple[list[Prediction], NDArray[np.float32]]:
    """Run `predictor` on `image` and on its horizontal flip, in one batch.

    Returns:
        The two predictions, both in the coordinates of `image`; and its (C,) embedding, which is
        the mean of a `Detector`'s coarsest feature map, and otherwise a thumbnail.
    """
    height, width = image.shape[:2]
    flipped_image = np.asarray(cv2.flip(image, 1), np.uint8)
    if not isinstance(predictor, Detector):
        original, flipped = predictor.predict([image, flipped_image])
        thumbnail = cv2.resize(image, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        return [original, flip_prediction(flipped, width)], thumbnail.astype(np.float32).ravel()
    with predictor.prepare_inference_batch(image) as original_batch:
        resized_image = predictor.preprocessing.resize(flipped_image, predictor.device)
        flipped_batch = batch_images([resized_image], predictor.size_multiple)
        batch = ImageBatch(*map(torch.cat, zip(original_batch, flipped_batch, strict=True)))
        features = predictor.encode(batch)
        original, flipped = predictor.predict_from_features(features, [(width, height)] * 2)
    embedding = features.maps[-1][0].float().mean((1, 2)).cpu().numpy()
    return [original, flip_prediction(flipped, width)], embedding


def select_diverse_indices(
    uncertainties: NDArray[np.floating], embeddings: FeatureMatrix, count: int
) -> list[int]:
    """Select greedily by uncertainty times the cosine distance to the nearest selected item.

    Args:
        uncertainties: The (N,) non-negative uncertainty of every item.
        embeddings: Their (N, D) features, which are centred before comparison.
        count: The number of items to select.

    Returns:
        `count` indices, in the order of selection.
    """
    embeddings = normalize_rows(embeddings - embeddings.mean(0))
    distances = np.ones(len(uncertainties))
    selected_indices: list[int] = []
    for _ in range(count):
        priorities = (uncertainties + UNCERTAINTY_OFFSET) * distances
        priorities[selected_indices] = -np.inf
        index = int(priorities.argmax())
        selected_indices.append(index)
        distances = np.minimum(distances, 1 - embeddings @ embeddings[index])
    return selected_indices

"""A pseudo-labeller independent of the teacher, after DINO Teacher (Lavoie et al. 2025).

Its frozen DINOv2 backbone was pretrained on real images without labels. Its head is trained on
the source's ground truth only. If it were also trained on the teacher's pseudo-labels, it would
repeat the teacher's errors and could not correct them.
"""

import functools
from pathlib import Path

import cv2
import numpy as np

from vda.data.augmentation.geometric import MAX_ANTIALIASED_SCALE
from vda.data.dataset import Dataset
from vda.data.fingerprints import compute_dataset_digest
from vda.data.images import ImageArray, read_image
from vda.data.resize import Resize
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.labelers.dino_features import PATCH_SIZE, extract_patch_features
from vda.detection.pseudo_labels.labelers.dino_head import train_dino_head
from vda.detection.pseudo_labels.labelers.dino_windows import SourceWindows
from vda.engine.device import Runtime
from vda.files import compute_digest
from vda.fingerprints import compute_content_digest

# All empirical.
STEPS_PER_WINDOW = 2  # the head's training steps for each source window that is encoded
TARGET_ZOOM = 1.2  # the size of a target image, relative to the detector's input size
MAX_PATCHES_PER_IMAGE = 2600
MIN_GRID_SIDE = 2  # patches


def predict_with_dino_labeler(
    backbone_name: str,
    source: Dataset,
    target: Dataset,
    resize: Resize,
    step_count: int,
    seed: int,
    runtime: Runtime,
    cache_directory: Path,
) -> list[Prediction]:
    """Train a detection head on DINOv2 features of `source`, and run it on `target`.

    Args:
        backbone_name: The hub name or directory of a DINOv2 model.
        source: The labelled source images.
        target: The images to pseudo-label.
        resize: The detector's resizing, which sets the resolution of the target images.
        step_count: The number of training steps for the head.
        seed: The seed for the head's training.
        runtime: The device and precision.
        cache_directory: Where the backbone's features are cached.

    Returns:
        One prediction per target image, in its original pixels.
    """
    window_count = step_count // STEPS_PER_WINDOW + 1
    get_window = functools.cache(SourceWindows(source, target))

    def get_image(index: int) -> ImageArray:
        if index < window_count:
            return get_window(index)[0]
        return _resize_to_patches(read_image(target[index - window_count].path), resize)

    input_digests = compute_dataset_digest(source), compute_content_digest(target.files.tolist())
    digest = compute_digest(input_digests, window_count, resize)
    features = extract_patch_features(
        backbone_name, get_image, window_count + len(target), digest, runtime, cache_directory
    )
    samples = []
    for index, patch_features in enumerate(features[:window_count]):
        _, boxes, labels = get_window(index)
        samples.append((patch_features.numpy(), boxes / PATCH_SIZE, labels))
    get_window.cache_clear()  # frees the pixels
    head = train_dino_head(samples, len(source.classes), step_count, runtime, seed)

    predictions = []
    for patch_features, image_size in zip(features[window_count:], target.sizes, strict=True):
        with runtime.autocast():
            detections = head.detect(patch_features)
        boxes, labels, scores = (tensor[0].cpu().numpy() for tensor in detections)
        boxes = boxes * np.tile(image_size / patch_features.shape[1::-1], 2)
        is_valid = labels >= 0
        predictions.append(Prediction(boxes[is_valid], labels[is_valid], scores[is_valid]))
    return predictions


def _resize_to_patches(image: ImageArray, resize: Resize) -> ImageArray:
    """Scale `image` to TARGET_ZOOM times the size of `resize`, in at most MAX_PATCHES_PER_IMAGE."""
    height, width, _ = image.shape
    grid = np.divide(resize.compute_output_size(width, height, TARGET_ZOOM), PATCH_SIZE)
    grid *= min(1, (MAX_PATCHES_PER_IMAGE / grid.prod()) ** 0.5)
    size = (grid.round().clip(MIN_GRID_SIDE).astype(int) * PATCH_SIZE).tolist()
    interpolation = cv2.INTER_AREA if size[0] < MAX_ANTIALIASED_SCALE * width else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, size, interpolation=interpolation), np.uint8)

"""Build a small, fast student detector for one camera."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from vda.data.resize import Resize
from vda.detection.detectors.base import Detector
from vda.detection.detectors.torchvision.architectures import CompactArchitecture
from vda.detection.detectors.torchvision.loading import create_detector
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.engine.device import Precision, Runtime
from vda.video.compute_budget import get_budget_multiplier
from vda.video.contrast import ContrastNormalization

# All values are empirical.
MAX_PIXELS = 300_000
MAX_PIXELS_CPU_FLOAT32 = 190_000  # a larger input is too slow for live video
# Frames are downscaled, by at most half, until this quantile of the object sizes is this large.
SMALL_OBJECT_QUANTILE, SMALL_OBJECT_PIXELS = 0.1, 40


def build_compact_detector(
    classes: Sequence[str],
    pseudo_labels: Sequence[PseudoLabeledFrame],
    runtime: Runtime,
    precision: Precision,
) -> Detector:
    """Return a compact detector with untrained heads.

    Args:
        classes: Its class names.
        pseudo_labels: The training frames. The input size is the smallest that suits their objects.
        runtime: The device and precision, which limit the input size.
        precision: The option from which `runtime` was chosen.
    """
    height, width = pseudo_labels[0].image.shape[:2]
    max_pixels = MAX_PIXELS if get_budget_multiplier(runtime) > 1 else MAX_PIXELS_CPU_FLOAT32
    scale = min(1, (max_pixels / (width * height)) ** 0.5)
    first_size = Resize(min_size=height, max_size=width, rule="fit")
    if len(object_sizes := compute_object_sizes(pseudo_labels, first_size)):
        small_object_size = np.quantile(object_sizes.prod(1) ** 0.5, SMALL_OBJECT_QUANTILE)
        scale = min(scale, max(scale / 2, SMALL_OBJECT_PIXELS / small_object_size))
    torch.manual_seed(0)
    detector = create_detector(CompactArchitecture(), classes).to(runtime.device)
    detector.precision = precision
    resize = Resize(min_size=round(height * scale), max_size=round(width * scale), rule="fit")
    detector.preprocessing = fit_contrast(pseudo_labels).fold_into_preprocessing(
        detector.preprocessing.model_copy(update={"resize": resize})
    )
    return detector


def fit_contrast(frames: Sequence[PseudoLabeledFrame]) -> ContrastNormalization:
    """Return the contrast normalization for `frames`, which may come from several cameras."""
    images, cameras = zip(*((frame.image, frame.camera) for frame in frames), strict=True)
    return ContrastNormalization.from_cameras(images, cameras)


def compute_object_sizes(frames: Sequence[PseudoLabeledFrame], resize: Resize) -> np.ndarray:
    """Return the (N, 2) width and height of all objects in `frames`, after `resize`."""
    compute_output_size = functools.cache(resize.compute_output_size)
    sizes = []
    for frame in frames:
        (height, width), boxes = frame.image.shape[:2], frame.boxes[frame.labels >= 0]
        sizes.append((boxes[:, 2:] - boxes[:, :2]) * compute_output_size(width, height)[0] / width)
    return np.concatenate(sizes)

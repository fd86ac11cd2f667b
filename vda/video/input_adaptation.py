"""Adaptation without training: changes to a detector's input that are stored in the model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from vda.core.subsampling import subsample_by_stride
from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.detection.detectors.norm_statistics import adapt_norm_statistics
from vda.detection.detectors.tiling import TILE_COUNT, TILE_SIDE_TENTHS
from vda.detection.pseudo_labels.tta import scale_input_size
from vda.video.contrast import ContrastNormalization

# Both values are empirical. Adapting deeper layers would force the statistics of one scene's
# content to match the average over all scenes.
NORM_MAX_STRIDE = 8
NORM_IMAGE_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class InputAdaptation:
    """The settings of one candidate. The defaults leave a detector unchanged.

    Attributes:
        scale: The factor on the detector's input size.
        tiled: Whether the resized image is split into tiles.
        contrast: The gain and colour offsets. A negative gain inverts the polarity.
        norm_momentum: How far the early norm layers move towards the camera's statistics.
        denoised: Whether images are blurred first. Only a teacher does that: a model cannot.
    """

    scale: float = 1.0
    tiled: bool = False
    contrast: ContrastNormalization = field(default_factory=ContrastNormalization)
    norm_momentum: float = 0.0
    denoised: bool = False

    def __str__(self) -> str:
        """Return this adaptation's key in the `views` of metrics.json."""
        parts = {
            "inverted": self.contrast.gain < 0,
            f"contrast x{abs(self.contrast.gain):.1f}": abs(self.contrast.gain) != 1,
            f"{self.norm_momentum:.0%} norm statistics": self.norm_momentum,
            "denoised": self.denoised,
            f"size x{self.scale:.2g}": self.scale != 1,
            "tiled": self.tiled,
        }
        return ", ".join(name for name, is_enabled in parts.items() if is_enabled) or "plain"

    def estimate_cost(self, base_cost: float) -> float:
        """Return the cost of a forward pass, given the unchanged detector's `base_cost`."""
        tile_overhead = TILE_COUNT * (TILE_SIDE_TENTHS / 10) ** 2 if self.tiled else 1
        return base_cost * self.scale**2 * tile_overhead

    def apply(self, detector: Detector, images: Sequence[ImageArray]) -> Detector:
        """Return a copy of `detector` with these settings, and norm statistics from `images`.

        It shares the weights of `detector` unless `norm_momentum` is set.
        """
        adapted = scale_input_size(detector, self.scale)
        if self.contrast:
            adapted.preprocessing = self.contrast.fold_into_preprocessing(adapted.preprocessing)
        if self.tiled:
            adapted.preprocessing = adapted.preprocessing.model_copy(update={"tiled": True})
        if self.norm_momentum:
            adapted = copy.deepcopy(adapted)
            samples = subsample_by_stride(images, NORM_IMAGE_COUNT)
            adapt_norm_statistics(adapted, samples, NORM_MAX_STRIDE, self.norm_momentum)
        return adapted


IDENTITY = InputAdaptation()

"""Contrast normalization that can be folded into any model's input normalization."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from vda.core.subsampling import subsample_by_stride
from vda.data.images import ImageArray
from vda.detection.detectors.saved import Preprocessing

# Standard deviations in grey levels, empirical. Photographs have about 55; the target is lower
# because the gain also amplifies noise.
LOW_CONTRAST_STD, TARGET_STD = 20.0, 30.0
MAX_GAIN = 6.0
TARGET_MEAN = 128.0
MAX_MEAN_OFFSET = 2 * TARGET_STD  # from TARGET_MEAN; beyond it, pixels start to saturate
DARK_MEAN, EXPOSED_MEAN = 35.0, 50.0  # grey levels, empirical
MAX_SAMPLE_COUNT = 12  # images
STATISTICS_RESOLUTION = 64  # the minimum number of pixels sampled along the short side


class ContrastNormalization(NamedTuple):
    """The mapping `gain * image + offsets`, with one offset for each of red, green and blue.

    It sets the mean and variance of the first layer's features. A negative gain inverts the
    polarity. An instance is falsy if it is the identity.
    """

    gain: float = 1.0
    offsets: tuple[float, ...] = (0.0, 0.0, 0.0)

    @classmethod
    def from_images(cls, images: Sequence[ImageArray]) -> Self:
        """Fit to the (H, W, 3) `images`. Return the identity unless their contrast is low."""
        samples = subsample_by_stride(images, MAX_SAMPLE_COUNT)
        means, stds = zip(*map(compute_colour_statistics, samples), strict=True)
        std = float(np.median(stds))
        if not 0 < std < LOW_CONTRAST_STD:
            return cls()
        gain = min(MAX_GAIN, TARGET_STD / std)
        return cls(gain, tuple((TARGET_MEAN - gain * np.median(means, 0)).tolist()))

    @classmethod
    def from_cameras(cls, images: Sequence[ImageArray], cameras: Sequence[str]) -> Self:
        """Return `from_images`, or the identity unless that suits each of the images' `cameras`."""
        contrast, names = cls.from_images(images), set(cameras)
        for name in names if contrast and len(names) > 1 else ():
            own = [image for image, camera in zip(images, cameras, strict=True) if camera == name]
            means, _ = compute_colour_statistics(contrast(own[len(own) // 2]))
            if not cls.from_images(own) or abs(means.mean() - TARGET_MEAN) > MAX_MEAN_OFFSET:
                return cls()
        return contrast

    @classmethod
    def from_exposure(cls, images: Sequence[ImageArray]) -> Self:
        """Return a gain without offsets if `images` are dark, which keeps their black level."""
        samples = subsample_by_stride(images, MAX_SAMPLE_COUNT)
        mean = float(np.median([compute_colour_statistics(image)[0].mean() for image in samples]))
        return cls(min(MAX_GAIN, EXPOSED_MEAN / mean)) if 0 < mean < DARK_MEAN else cls()

    def __bool__(self) -> bool:
        return self.gain != 1

    def __call__(self, image: ImageArray) -> ImageArray:
        if not self:
            return image
        lookup_table = (np.arange(256)[:, None] * self.gain + self.offsets).round().clip(0, 255)
        return np.asarray(cv2.LUT(image, lookup_table.astype(np.uint8)[None]), np.uint8)

    def invert(self) -> "ContrastNormalization":
        """Return this mapping followed by a change of polarity, from white to black."""
        return ContrastNormalization(-self.gain, tuple(255 - offset for offset in self.offsets))

    def fold_into_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return `preprocessing` with this mapping folded into its mean and standard deviation.

        The mapping then adds no inference cost, and is exported with the model.
        """
        offsets = np.array(self.offsets[::-1] if preprocessing.bgr else self.offsets) / 255
        mean = (preprocessing.mean - offsets) / self.gain
        std = np.divide(preprocessing.std, self.gain)
        return preprocessing.model_copy(
            update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}
        )


def compute_colour_statistics(image: ImageArray) -> tuple[np.ndarray, float]:
    """Return the (3,) channel means of `image`, and the RMS of its standard deviations."""
    stride = max(1, min(image.shape[:2]) // STATISTICS_RESOLUTION)
    means, stds = cv2.meanStdDev(np.ascontiguousarray(image[::stride, ::stride]))
    return means.ravel(), float(np.sqrt(np.mean(np.square(stds))))

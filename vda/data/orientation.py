"""Labels that state an image's size as it is stored, before the rotation in its EXIF tag."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vda.core.subsampling import get_uniform_indices
from vda.data.dataset import NO_LEVEL, Dataset, DatasetBuilder
from vda.data.image_headers import read_header
from vda.data.images import is_size_before_exif
from vda.errors import UserError

# Reading every header would double the time to index a large set, so this many are read first.
HEADER_SAMPLE_SIZE = 256
EDGE_TOLERANCE = 1.5  # pixels by which inclusive or rounded corners can exceed their image
# For each EXIF orientation that swaps the axes: whether displayed x and y are then reversed.
_REVERSED_AXES = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class Correction(NamedTuple):
    size: tuple[int, int]  # width and height as displayed
    orientation: int | None  # to apply to the boxes; None if they are in displayed pixels already


def find_corrections(
    dataset: Dataset, builder: DatasetBuilder, check_all_images: bool = False
) -> dict[str, Correction]:
    """Return the correction for each image whose stated size precedes its EXIF rotation.

    Boxes that fit only the stored or only the displayed image show which they were drawn on. An
    image whose boxes fit both follows the other images, if those agree.

    Args:
        dataset: The labels as stated.
        builder: The builder of `dataset`, which has the boxes' extents before clipping.
        check_all_images: Read every header, even if none in a sample shows a rotation.

    Raises:
        UserError: If it is unclear which orientation an image's boxes refer to.
    """
    files, sizes = dataset.files.tolist(), dataset.sizes

    def is_transposed(index: int) -> bool:
        width, height = sizes[index].tolist()
        return is_size_before_exif(files[index], (width, height))

    extents = np.zeros((len(files), 2))
    if builder.overhangs:
        extents[:] = [builder.overhangs.get(file, (0, 0)) for file in files]
    fits_stored = np.all(extents <= sizes + EDGE_TOLERANCE, axis=1)
    suspects = ~fits_stored & (extents <= sizes[:, ::-1] + EDGE_TOLERANCE).all(1)
    sample = [*np.flatnonzero(suspects), *get_uniform_indices(len(files), HEADER_SAMPLE_SIZE)]
    if not (check_all_images or any(map(is_transposed, sample))):
        return {}
    indices = filter(is_transposed, range(len(files)))
    orientations = {index: read_header(files[index]).orientation for index in indices}
    np.maximum.at(extents, dataset.image_indices, dataset.boxes[:, 2:])
    fits_displayed = np.all(extents <= sizes[:, ::-1] + EDGE_TOLERANCE, axis=1)
    is_clear = fits_stored != fits_displayed
    evidence = {bool(fits_stored[index]) for index in orientations if is_clear[index]}
    corrections = {}
    for index, orientation in orientations.items():
        width, height = sizes[index].tolist()
        if not is_clear[index] and extents[index].any() and len(evidence) != 1:
            raise UserError(
                f"{dataset.source}: states {width}x{height} for {files[index]}, which its EXIF "
                f"orientation rotates to {height}x{width}, and the boxes could refer to either. "
                f"State {height}x{width} if they were drawn on the rotated image, or else remove "
                "the image's EXIF orientation tag."
            )
        is_stored = fits_stored[index] if is_clear[index] else True in evidence
        corrections[files[index]] = Correction((height, width), orientation if is_stored else None)
    return corrections


class CorrectingBuilder(DatasetBuilder):
    """Applies `corrections`, by image file, to the sizes and boxes that a reader adds."""

    def __init__(self, source: Path | str, corrections: Mapping[str, Correction]) -> None:
        super().__init__(source)
        self._corrections = corrections
        self._orientations: dict[int, int] = {}
        self.report("corrected the size of {} images for their EXIF rotation", [*corrections])

    def add_image(self, path: Path | str, size: tuple[int, int], id: str = "") -> int:
        size, orientation = self._corrections.get(str(path), (size, None))
        index = super().add_image(path, size, id)
        if orientation:
            self._orientations[index] = orientation
            self.report("applied the EXIF rotation of {} images to their boxes", [path])
        return index

    def add_boxes(
        self,
        images: ArrayLike,
        labels: NDArray[np.int64],
        boxes: NDArray[Any],
        ignored: ArrayLike = False,
        scores: ArrayLike = np.nan,
        levels: ArrayLike = NO_LEVEL,
        where: Callable[[int], object] | None = None,
    ) -> None:
        images = np.broadcast_to(np.asarray(images, np.int64), len(labels))
        orientations = np.array([self._orientations.get(image, 1) for image in images.tolist()])
        boxes = boxes.astype(float)
        for orientation, reversed_axes in _REVERSED_AXES.items():
            rows = orientations == orientation
            transposed = boxes[rows][:, [1, 0, 3, 2]]
            mirrored = np.tile(self.get_image_sizes(images[rows]), 2) - transposed[:, [2, 3, 0, 1]]
            boxes[rows] = np.where(reversed_axes * 2, mirrored, transposed)
        super().add_boxes(images, labels, boxes, ignored, scores, levels, where)

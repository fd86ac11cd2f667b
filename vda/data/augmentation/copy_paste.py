"""Copy-paste augmentation for a fixed camera, and the blending that all copy-paste shares."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.boxes import compute_iou_matrix
from vda.data.batches import IGNORE_LABEL
from vda.data.images import ImageArray

# All values are empirical.
DONOR_COUNT = 4  # frames from which objects are copied
MAX_PASTED_OBJECTS = 8
MAX_PASTED_IOU = 0.45  # of a pasted box with any box already in the frame
MAX_NEIGHBOR_IOU = 0.1  # of a copied box with the other boxes of its frame
MIN_MASK_FRACTION = 0.25  # of a copied box, that the foreground mask must cover
MIN_VISIBLE_FRACTION = 0.3  # an object that pasting occludes further becomes an ignore region


class MaskedFrame(Protocol):
    """An (H, W, 3) image with (N, 4) boxes, (N,) labels and an optional (H, W) foreground mask."""

    @property
    def image(self) -> ImageArray: ...
    @property
    def boxes(self) -> NDArray[np.float64]: ...
    @property
    def labels(self) -> NDArray[np.int64]: ...
    @property
    def foreground_mask(self) -> NDArray[np.uint8] | None: ...


FrameType = TypeVar("FrameType", bound=MaskedFrame)


class Composite(NamedTuple, Generic[FrameType]):
    """The result of pasting. `origins` has the frame and the row that each box comes from."""

    image: ImageArray
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    origins: list[tuple[FrameType, int]]


def alpha_blend(background: ImageArray, foreground: ImageArray, alpha: np.ndarray) -> None:
    """Blend `foreground` into `background` in place; both are (H, W, 3), and `alpha` is (H, W)."""
    background[:] = cv2.blendLinear(foreground, background, alpha, 1 - alpha)


def paste_objects_at_source_positions(
    frame: FrameType, donors: Sequence[FrameType], rng: np.random.Generator
) -> Composite[FrameType]:
    """Paste objects from other frames of a fixed camera, each at its original position.

    The position preserves an object's scale, lighting and ground contact.

    Args:
        frame: The frame to paste into, which is not modified. Without a mask, nothing is pasted.
        donors: Frames of the same camera, of which `DONOR_COUNT` are drawn.
        rng: The source of randomness.

    Returns:
        The new image, with the boxes and labels of the original and the pasted objects.
    """
    layers = [(frame, row) for row in range(len(frame.boxes))]
    if frame.foreground_mask is None:
        return Composite(frame.image, frame.boxes, frame.labels, layers)
    candidates = [
        (donor, row)
        for donor in (donors[index] for index in rng.integers(len(donors), size=DONOR_COUNT))
        if donor.image.shape == frame.image.shape
        for row in _find_isolated_objects(donor)
    ]
    for index in rng.permutation(len(candidates))[: rng.integers(MAX_PASTED_OBJECTS + 1)]:
        donor, row = candidates[index]
        iou = compute_iou_matrix(donor.boxes[[row]], _gather_boxes(layers))
        if iou.max(initial=0) < MAX_PASTED_IOU:
            layers.append((donor, row))
    # Draw from far to near: a box with a lower bottom edge is nearer to the camera.
    layers.sort(key=lambda layer: layer[0].boxes[layer[1], 3])
    return _composite_layers(frame, layers)


def _composite_layers(
    frame: FrameType, layers: list[tuple[FrameType, int]]
) -> Composite[FrameType]:
    """Draw `layers` in order onto a copy of `frame`, and ignore the objects that they occlude."""
    image, boxes = frame.image.copy(), _gather_boxes(layers)
    labels = np.array([source.labels[row] for source, row in layers], frame.labels.dtype)
    windows = [_get_window(box) for box in boxes]
    top_layer = np.full(image.shape[:2], -1, np.int16)  # the index of the layer seen at each pixel
    drawn_areas = []
    for index, ((source, _), window) in enumerate(zip(layers, windows, strict=True)):
        assert source.foreground_mask is not None
        if labels[index] >= 0:
            dilated_mask = cv2.dilate(source.foreground_mask[window], np.ones((3, 3)))
            alpha = cv2.blur(dilated_mask, (3, 3)) / np.float32(255)
            alpha_blend(image[window], source.image[window], alpha)
            top_layer[window][alpha > 0.5] = index
        drawn_areas.append(np.count_nonzero(top_layer[window] == index))

    pasted_indices = [index for index, (source, _) in enumerate(layers) if source is not frame]
    for index, window in enumerate(windows):
        touches_pasted_object = np.isin(top_layer[window], pasted_indices).any()
        visible_area = np.count_nonzero(top_layer[window] == index)
        if touches_pasted_object and visible_area < MIN_VISIBLE_FRACTION * drawn_areas[index]:
            labels[index] = IGNORE_LABEL
    return Composite(image, boxes, labels, layers)


def _gather_boxes(layers: Sequence[tuple[MaskedFrame, int]]) -> NDArray[np.float64]:
    return np.reshape([source.boxes[row] for source, row in layers], (-1, 4))


def _find_isolated_objects(frame: MaskedFrame) -> list[int]:
    """Return the rows of the moving objects whose cut-outs include little of any other box."""
    if (mask := frame.foreground_mask) is None:
        return []
    iou = compute_iou_matrix(frame.boxes, frame.boxes) - np.eye(len(frame.boxes))
    rows = np.flatnonzero((frame.labels >= 0) & (iou.max(1, initial=0) < MAX_NEIGHBOR_IOU))
    return [
        row
        for row in rows.tolist()
        if mask[_get_window(frame.boxes[row])].mean() > 255 * MIN_MASK_FRACTION
    ]


def _get_window(box: np.ndarray) -> tuple[slice, slice]:
    x1, y1, x2, y2 = box.round().astype(int).tolist()
    return slice(y1, y2), slice(x1, x2)

"""Estimate camera motion between frames from sparse optical flow."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.data.images import ImageArray

# All values are empirical. Lengths are in pixels of the downscaled image.
DOWNSCALED_LONG_SIDE = 320
MIN_DISPLACEMENT = 0.35  # a smaller median displacement counts as no motion
MAX_CORNERS, MIN_CORNERS = 120, 8
CORNER_QUALITY_LEVEL, MIN_CORNER_DISTANCE = 0.01, 10  # see cv2.goodFeaturesToTrack
FLOW_WINDOW_SIZE = 13, 13
MIN_INLIER_FRACTION = 0.25  # of the reference frame's corners, to accept a transform
# Tried in order. The strict one rejects slow pedestrians, and the loose one allows for parallax.
RANSAC_THRESHOLDS = 1, 3
# While the camera is static, the reference frame is reused for up to this many frames, provided
# that more than this fraction of its corners are inliers.
MAX_REFERENCE_AGE, REFERENCE_REUSE_INLIER_FRACTION = 10, 0.6
MAX_MOVING_FRACTION = 0.1  # of frames, for a fixed camera; it allows for occasional shake


class CameraMotion:
    """Estimates a similarity transform per frame. Pass a video's frames to `update` in order.

    While the camera appears static, frames are compared with an older reference frame, so that a
    slow pan accumulates until it is measurable.

    Attributes:
        measured_frame_count: The number of frames for which a transform could be estimated.
        moving_frame_count: The number of frames during which the camera moved.
    """

    def __init__(self) -> None:
        self.measured_frame_count = 0
        self.moving_frame_count = 0
        self._image_size: tuple[int, ...] = ()
        self._reference: NDArray[Any] = np.zeros(0)  # downscaled and greyscale
        self._reference_corners: NDArray[Any] | None = None
        self._reference_age = 0  # frames

    @property
    def fixed(self) -> bool:
        """Whether the camera moved in at most MAX_MOVING_FRACTION of the measured frames."""
        max_moving_count = MAX_MOVING_FRACTION * self.measured_frame_count
        return self.measured_frame_count > 0 and self.moving_frame_count <= max_moving_count

    def update(self, picture: ImageArray, boxes: NDArray[Any] | None = None) -> NDArray[Any] | None:
        """Estimate the camera motion since the previous frame.

        Args:
            picture: The frame's RGB image, (height, width, 3).
            boxes: Objects in this frame, (N, 4). They move independently of the camera, so no
                corners are selected inside them.

        Returns:
            The (2, 3) translation, rotation and scale from the previous frame's pixels to this
            frame's. It is exactly the identity for a static camera. It is None if estimation
            fails: on the first frame, at a cut or a change of size, or without texture.
        """
        size = picture.shape[1::-1]
        scale = min(1, DOWNSCALED_LONG_SIDE / max(size))
        grey = _downscale_to_grey(picture, scale)
        transform, inlier_fraction = None, 0.0
        if size == self._image_size:
            transform, inlier_fraction = self._estimate_transform(grey)
        self._reference_age += 1
        if transform is not None:
            self.measured_frame_count += 1
            if not np.array_equal(transform, np.eye(2, 3)):
                self.moving_frame_count += self._reference_age
                transform[:, 2] /= scale
            elif (
                self._reference_age < MAX_REFERENCE_AGE
                and inlier_fraction > REFERENCE_REUSE_INLIER_FRACTION
            ):
                return transform
        self._image_size = size
        self._set_reference(grey, np.zeros((0, 4)) if boxes is None else boxes * scale)
        return transform

    def _set_reference(self, grey: NDArray[Any], boxes: NDArray[Any]) -> None:
        """Make `grey` the reference frame, and detect its corners outside `boxes`."""
        mask = np.full_like(grey, 255)
        for x1, y1, x2, y2 in boxes.clip(0, DOWNSCALED_LONG_SIDE).tolist():
            mask[int(y1) : int(y2) + 1, int(x1) : int(x2) + 1] = 0
        self._reference_corners = cv2.goodFeaturesToTrack(
            grey, MAX_CORNERS, CORNER_QUALITY_LEVEL, MIN_CORNER_DISTANCE, mask=mask
        )
        self._reference, self._reference_age = grey, 0

    def _estimate_transform(self, grey: NDArray[Any]) -> tuple[NDArray[Any] | None, float]:
        """Return the transform from the reference frame to `grey`, and its inlier fraction."""
        corners = self._reference_corners
        if corners is None:
            return None, 0
        flowed_corners, status, _ = cv2.calcOpticalFlowPyrLK(
            self._reference, grey, corners, corners.copy(), winSize=FLOW_WINDOW_SIZE
        )
        source_points, target_points = corners[status > 0], flowed_corners[status > 0]
        min_inlier_count = max(MIN_CORNERS, int(MIN_INLIER_FRACTION * len(corners)))
        if len(source_points) < min_inlier_count:
            return None, 0
        for threshold in RANSAC_THRESHOLDS:
            transform, inliers = cv2.estimateAffinePartial2D(
                source_points, target_points, ransacReprojThreshold=threshold
            )
            if transform is not None and inliers.sum() >= min_inlier_count:
                # Measure the fitted motion: noise moves single corners by over MIN_DISPLACEMENT.
                fitted_points = source_points @ transform[:, :2].T + transform[:, 2]
                displacements = np.hypot(*(fitted_points - source_points).T)
                is_static = np.median(displacements) < MIN_DISPLACEMENT
                return np.eye(2, 3) if is_static else transform, int(inliers.sum()) / len(corners)
        return None, 0


def _downscale_to_grey(image: ImageArray, scale: float) -> NDArray[Any]:
    # INTER_AREA is fast only for integer factors, so it performs only the final halving.
    width, height = (2 * max(1, round(side * scale)) for side in image.shape[1::-1])
    grey = cv2.cvtColor(cv2.resize(image, (width, height)), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (width // 2, height // 2), interpolation=cv2.INTER_AREA)

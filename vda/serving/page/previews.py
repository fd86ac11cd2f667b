"""Encode cameras' latest frames on request, within a fraction of one core."""

import asyncio
import base64
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cv2
import numpy as np
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from vda.data.drawing import get_class_colour
from vda.data.images import ImageArray, encode_jpeg
from vda.reporting.drawing import draw_detections
from vda.serving.page.serialization import serialize_result
from vda.serving.status import CameraController, Preview

# A requested width is rounded up to one of these, so that clients share encoded frames.
PREVIEW_WIDTHS = 192, 320, 480, 640, 960, 1280
JPEG_QUALITY = 75
ENCODING_DUTY_CYCLE = 0.05  # the fraction of the time that is spent encoding, for all clients
MAX_DELAY_SECONDS = 2.0  # bounds the delay after a batch during which the process was suspended

Result = TypeVar("Result")


class PreviewRequest(BaseModel):
    """A visible tile of the page."""

    camera: str
    width: int  # in pixels
    frame: int | None = None  # the number of the frame that the client already has


class PreviewEncoder:
    """Encodes each frame of `controller` at most once per size. Use it from one event loop."""

    def __init__(self, controller: CameraController) -> None:
        self._controller = controller
        # By camera and width (None for a snapshot), the latest frame's number and JPEG.
        self._cache: dict[tuple[str, int | None], tuple[int, bytes]] = {}
        self._lock = asyncio.Lock()
        self._next_start_time = 0.0

    async def encode_previews(self, requests: Sequence[PreviewRequest]) -> list[dict[str, Any]]:
        """Return the result of each request's camera, if it has a new frame.

        Each also has the `image` as a base64 JPEG without boxes, and `colours` by class name.
        """
        previews = await self._run_throttled(lambda: list(map(self._encode_preview, requests)))
        return [preview for preview in previews if preview]

    async def encode_snapshot(self, name: str) -> bytes | None:
        """Return the latest frame of the camera `name` with its boxes as a JPEG, if it has one."""
        return await self._run_throttled(lambda: self._encode_snapshot(name))

    async def _run_throttled(self, function: Callable[[], Result]) -> Result:
        def run_timed() -> Result:
            start_time = time.monotonic()
            result = function()
            end_time = time.monotonic()
            delay = (end_time - start_time) * (1 / ENCODING_DUTY_CYCLE - 1)
            self._next_start_time = end_time + min(delay, MAX_DELAY_SECONDS)
            return result

        async with self._lock:
            await asyncio.sleep(max(0, self._next_start_time - time.monotonic()))
            return await run_in_threadpool(run_timed)

    def _encode_preview(self, request: PreviewRequest) -> dict[str, Any] | None:
        try:
            preview = self._controller.get_preview(request.camera)
        except KeyError:  # the page may be from an earlier run on this port
            return None
        if preview is None or preview.result.number == request.frame:
            return None
        width = next((size for size in PREVIEW_WIDTHS if size >= request.width), PREVIEW_WIDTHS[-1])
        detections = preview.result.detections
        return serialize_result(preview.result, preview.score_threshold) | {
            "image": base64.b64encode(self._get_jpeg(request.camera, preview, width)).decode(),
            "colours": {
                detections.classes[label]: get_class_colour(label)
                for label in set(detections.labels.tolist())
            },
        }

    def _encode_snapshot(self, name: str) -> bytes | None:
        preview = self._controller.get_preview(name)
        return None if preview is None else self._get_jpeg(name, preview, None)

    def _get_jpeg(self, name: str, preview: Preview, width: int | None) -> bytes:
        number, jpeg = self._cache.get((name, width), (None, b""))
        if number != preview.result.number:
            image = _annotate_image(preview) if width is None else _downscale(preview.image, width)
            jpeg = encode_jpeg(image, JPEG_QUALITY)
            self._cache[name, width] = preview.result.number, jpeg
        return jpeg


def _annotate_image(preview: Preview) -> ImageArray:
    boxes, labels, scores, _, classes = preview.result.detections
    scale = np.divide(preview.image.shape[1::-1], preview.result.size)
    prediction = boxes * np.tile(scale, 2), labels, scores
    return draw_detections(preview.image, prediction, classes, preview.score_threshold)


def _downscale(image: ImageArray, max_side: int) -> ImageArray:
    """Return `image` with no side above `max_side`, in a time that is independent of its size."""
    scale = max_side / max(image.shape[:2])
    if scale >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.shape[1::-1])
    if scale < 0.5:  # sample at twice the size; the second resize then averages 2 x 2 pixels
        image = np.asarray(cv2.resize(image, (2 * width, 2 * height)), np.uint8)
    return np.asarray(cv2.resize(image, (width, height)), np.uint8)

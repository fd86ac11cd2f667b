"""Resizing of a detector's input, exactly as in the framework that the detector comes from."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor

from vda.data.batches import round_up_to_multiple, stack_on_device
from vda.data.images import ImageArray, check_image_array

Rule = Literal[
    "torchvision", "detectron2", "transformers", "yolos", "stretch", "fit", "ultralytics"
]

YOLOS_PATCH_SIZE = 16
# Bilinear interpolation reads two input rows per output row. Above this downscaling factor, only
# those rows are converted to floats. Empirical.
MIN_ROW_SKIPPING_FACTOR = 3
RESIZING_DEVICE_TYPES = {"cuda"}  # for any other device, the host resizes
# Above this downscaling factor the host resizes too, since CUDA limits a filter's size.
MAX_DEVICE_DOWNSCALING_FACTOR = 32


class StagedImage(NamedTuple):
    """A copy of an image in host memory, for `Resize.resize_staged`."""

    pixels: Tensor  # (H, W, 3) from 0 to 255, at either of the two sizes
    original_size: tuple[int, int]  # width and height
    output_size: tuple[int, int]


class Resize(BaseModel, frozen=True):
    """Scales the short side to `min_size`, unless the long side would exceed `max_size`.

    Attributes:
        min_size: The length of the short side, or 0 for no resizing.
        max_size: The maximum length of the long side.
        rule: The framework whose rounding and interpolation are reproduced. "stretch" and "fit"
            instead take `min_size` as a height and `max_size` as a width. "stretch" outputs
            exactly that size, and "fit" preserves the aspect ratio within it.
            "ultralytics" is like "fit", with both sizes rounded up to a multiple of 32.
    """

    min_size: NonNegativeInt = 800
    max_size: PositiveInt = 1333
    rule: Rule = "torchvision"

    @property
    def antialiased(self) -> bool:
        """Whether the rule's framework applies a low-pass filter when it downscales."""
        return self.rule not in ("torchvision", "ultralytics")

    def compute_output_size(self, width: int, height: int, zoom: float = 1.0) -> tuple[int, int]:
        """Return the resized (width, height) for `width` and `height`, multiplied by `zoom`."""
        return _compute_output_size(self, width, height, zoom)

    def compute_output_size_tensor(self, size: Tensor, zoom: float = 1.0) -> Tensor:
        """Return `compute_output_size` for a tensor `size` (2,), in operations that ONNX exports.

        The order of operations determines the rounding, and matches each framework's.
        """
        size = size.double()
        short_side, long_side = size.min(), size.max()
        limits = size.new_tensor([self.max_size, self.min_size])
        max_size, min_size = limits
        match self.rule:
            case _ if not self.min_size:
                new_size = size
            case "torchvision":
                scale = torch.minimum(min_size / short_side, max_size / long_side) * zoom
                return (size * scale).long().clamp(min=1)
            case "detectron2":
                new_size = torch.where(size == short_side, min_size, min_size / short_side * size)
                new_size = new_size * (max_size / new_size.max()).clamp(max=1) + 0.5
            case "transformers" | "yolos":
                is_too_long = long_side / short_side * min_size > max_size
                new_short = torch.where(is_too_long, max_size * short_side / long_side, min_size)
                new_long = new_short * long_side / short_side
                new_size = torch.where(size == short_side, new_short.round(), new_long)
                # An image whose short side already matches is unchanged. YOLOS tests the height.
                tested_side = size[1] if self.rule == "yolos" else short_side
                is_unchanged = (new_short.round() == short_side) & (tested_side == short_side)
                new_size = torch.where(is_unchanged, size, new_size)
            case "stretch":
                new_size = limits
            case "fit":
                new_size = size * (limits / size).min()
            case "ultralytics":
                sides = [*map(round_up_to_multiple, (self.max_size, self.min_size))]
                new_size = (size * (size.new_tensor(sides) / size).min()).round()
        multiple = YOLOS_PATCH_SIZE if self.rule == "yolos" else 1
        return ((new_size * zoom).long() // multiple).clamp(min=1) * multiple

    def __call__(self, image: ImageArray, device: torch.device) -> Tensor:
        """Return the (H, W, 3) uint8 `image` resized, as (3, H', W') from 0 to 1 on `device`."""
        return self.resize_staged([self.stage_image(image, device)], device)[0] / 255

    def stage_image(self, image: ImageArray, device: torch.device) -> StagedImage:
        """Copy the (H, W, 3) uint8 `image`: resized, or else into pinned memory for `device`."""
        check_image_array(image)
        size = image.shape[1], image.shape[0]
        output_size = self.compute_output_size(*size)
        factor = max(size[0] / output_size[0], size[1] / output_size[1])
        if device.type not in RESIZING_DEVICE_TYPES or factor > MAX_DEVICE_DOWNSCALING_FACTOR:
            return StagedImage(self._resize_on_host(image, *output_size), size, output_size)
        pixels = torch.empty(image.shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
        np.copyto(pixels.numpy(), image)
        return StagedImage(pixels, size, output_size)

    def resize_staged(self, images: Sequence[StagedImage], device: torch.device) -> list[Tensor]:
        """Return `images` resized, as (3, H, W) from 0 to 255 on `device`.

        They are float32 for the rule "torchvision", and otherwise uint8. A device resizes adjacent
        images of one size together. Its rounding differs from the host's by at most one level.
        """
        if device.type not in RESIZING_DEVICE_TYPES:
            return [image.pixels.to(device).permute(2, 0, 1) for image in images]
        resized: list[Tensor] = []
        for (_, (width, height)), group in groupby(
            images, lambda image: (image.original_size, image.output_size)
        ):
            pixels = stack_on_device([image.pixels for image in group], device).permute(0, 3, 1, 2)
            if pixels.shape[2:] != (height, width):
                pixels = self._interpolate(pixels.float(), width, height)
            if self.rule == "torchvision":
                pixels = pixels.float()
            elif pixels.is_floating_point():
                pixels = pixels.round_().byte()
            resized += pixels.unbind()
        return resized

    def _resize_on_host(self, image: ImageArray, width: int, height: int) -> Tensor:
        """Return `image` as (`height`, `width`, 3), computed by the rule's own library."""
        if self.rule == "detectron2":
            resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(resized))
        if self.rule == "ultralytics":
            return torch.from_numpy(cv2.resize(image, (width, height)))
        if not self.antialiased and len(image) > MIN_ROW_SKIPPING_FACTOR * height:
            return _downscale_skipping_rows(image, width, height).permute(1, 2, 0)
        pixels = _convert_to_nchw(image)
        pixels = self._interpolate(pixels if self.antialiased else pixels.float(), width, height)
        return pixels[0].permute(1, 2, 0)

    def _interpolate(self, pixels: Tensor, width: int, height: int) -> Tensor:
        return F.interpolate(pixels, (height, width), mode="bilinear", antialias=self.antialiased)


@lru_cache(maxsize=1024)
def _compute_output_size(resize: Resize, width: int, height: int, zoom: float) -> tuple[int, int]:
    width, height = resize.compute_output_size_tensor(torch.tensor([width, height]), zoom).tolist()
    return width, height


def _downscale_skipping_rows(image: ImageArray, width: int, height: int) -> Tensor:
    """Return the bilinear resize of `image`, (3, height, width), reading only the rows it needs."""
    source_y = (np.arange(height) + 0.5) * len(image) / height - 0.5
    upper_indices, lower_weights = np.divmod(source_y, 1)
    row_indices = np.concatenate([upper_indices, upper_indices + 1]).astype(int)
    rows = _convert_to_nchw(image[row_indices])
    rows = F.interpolate(rows.float(), (2 * height, width), mode="bilinear")[0]
    upper_rows, lower_rows = rows.chunk(2, dim=1)
    return upper_rows.lerp(lower_rows, torch.from_numpy(lower_weights[:, None]).float())


def _convert_to_nchw(image: ImageArray) -> Tensor:
    """Return `image` (H, W, 3) as a (1, 3, H, W) tensor, copied only if torch requires it."""
    array = np.require(image, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    return torch.from_numpy(array)[None].permute(0, 3, 1, 2)

"""The input sizes that a transformers model accepts."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vda.data.batches import round_up_to_multiple


class SizeConstraint(NamedTuple):
    """Conditions on the width and height of a network's input, in pixels."""

    multiple: int  # of each side
    min_area: int  # below it, the encoder has fewer cells than the decoder has queries
    square: bool = False

    def round_up(self, width: int, height: int) -> tuple[int, int]:
        """Return a valid (width, height) that contains `width` and `height`."""
        width, height = (round_up_to_multiple(side, self.multiple) for side in (width, height))
        while width * height < self.min_area or (self.square and width != height):
            if width < height:
                width += self.multiple
            else:
                height += self.multiple
        return width, height

    def round_to_nearest(self, width: int, height: int) -> tuple[int, int]:
        """Return a valid (width, height) with nearly the area of `width` and `height`."""
        sides = [math.sqrt(width * height)] * 2 if self.square else [width, height]
        return self.round_up(*(self.multiple * round(side / self.multiple) for side in sides))

    def pad_images(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """Return (N, 3, H, W) `pixels` with a valid size, for images of (N, 2) unpadded `sizes`."""
        height, width = pixels.shape[2:]
        new_width, new_height = self.round_up(width, height)
        if (new_width, new_height) == (width, height):
            return pixels
        if not torch.compiler.is_exporting():
            # Discard the batch's padding, so that a valid image of 560 padded to 576 stays at 560.
            new_width, new_height = self.round_up(*sizes.amax(0).long().tolist())
        return F.pad(pixels, (0, new_width - width, 0, new_height - height))

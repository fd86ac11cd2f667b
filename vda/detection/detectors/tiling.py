"""Tiled inference, which gives a detector with a fixed number of queries a view of small objects.

A resized image is split into 2 x 2 overlapping tiles, so objects have the same size in pixels with
and without tiling. Each tile reports the boxes that are centred in its quadrant of the image.
"""

from typing import cast

import torch
from torch import Tensor

from vda.data.batches import PADDING_LABEL, SIZE_MULTIPLE, Detections, ImageBatch
from vda.detection.ops.boxes import batched_gather, compute_box_centres

TILE_COUNT = 4
# A tile's side in tenths of the image's. Any object up to a fifth of the image fits in its tile.
TILE_SIDE_TENTHS = 6


def compute_tile_side(image_side: int) -> int:
    """Return the length in pixels of a tile's side, for an `image_side` of the resized image."""
    block_count = (image_side * TILE_SIDE_TENTHS // 10 + SIZE_MULTIPLE - 1) // SIZE_MULTIPLE
    return cast(int, torch.sym_min(block_count * SIZE_MULTIPLE, image_side))


def split_into_tiles(images: ImageBatch) -> tuple[ImageBatch, Tensor]:
    """Return the tiles of N `images` in tile-major order, and their (`TILE_COUNT`, 2) origins."""
    height, width = images.pixels.shape[2:]
    tile_height, tile_width = compute_tile_side(height), compute_tile_side(width)
    corners = [(x, y) for y in (0, height - tile_height) for x in (0, width - tile_width)]
    pixels = torch.cat(
        [images.pixels.narrow(2, y, tile_height).narrow(3, x, tile_width) for x, y in corners]
    )

    def stack_scalars(*values: int) -> Tensor:
        return torch.stack([images.sizes.new_full((), value) for value in values])

    origins = torch.stack([stack_scalars(x, y) for x, y in corners])
    sizes = (images.sizes - origins[:, None]).minimum(stack_scalars(tile_width, tile_height))
    return ImageBatch(pixels, sizes.flatten(0, 1)), origins


def merge_tile_detections(detections: Detections, origins: Tensor, sizes: Tensor) -> Detections:
    """Merge the `detections` on the result of `split_into_tiles`, for images of (N, 2) `sizes`."""
    boxes, labels, scores = (field.unflatten(0, (TILE_COUNT, -1)) for field in detections)
    boxes = boxes + origins.repeat(1, 2)[:, None, None]
    is_right, is_lower = (compute_box_centres(boxes) >= sizes[:, None] / 2).long().unbind(-1)
    tile_indices = torch.arange(TILE_COUNT, device=boxes.device)[:, None, None]
    is_owned = is_right + 2 * is_lower == tile_indices
    boxes, labels, scores = (
        field.transpose(0, 1).flatten(1, 2)
        for field in (boxes, labels.where(is_owned, PADDING_LABEL), scores * is_owned)
    )
    order = scores.argsort(dim=1, descending=True)
    return Detections(*(batched_gather(field, order) for field in (boxes, labels, scores)))

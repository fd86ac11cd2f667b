"""Write a copy of KITTI in simulated fog, for `configs/kitti_to_foggy/`.

    python tools/benchmarks/foggy_kitti.py KITTI_DIRECTORY OUTPUT_DIRECTORY

Each pixel fades to the fog's colour with its distance (Koschmieder's law). The distance is that of
a flat road at the pixel's row. The labels do not affect it, so the fog does not outline objects.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from vda.data.images import ImageArray, list_images, read_image, write_image

EXTINCTION_PER_METRE = 0.04  # a visibility of 75 m
FOG_LEVEL = 205
HORIZON_FRACTION = 0.46  # of the image height
# KITTI's focal length in image heights, times its camera's height in metres.
DISTANCE_SCALE = 1.92 * 1.65
MAX_DISTANCE = 40.0  # metres, which also stands for everything above the horizon


def add_fog(image: ImageArray) -> ImageArray:
    """Return the (H, W, 3) road scene `image` in fog."""
    drop = np.linspace(0, 1, len(image)) - HORIZON_FRACTION
    distances = DISTANCE_SCALE / drop.clip(DISTANCE_SCALE / MAX_DISTANCE)
    transmission = np.exp(-EXTINCTION_PER_METRE * distances)[:, None, None]
    return (image * transmission + FOG_LEVEL * (1 - transmission)).round().astype(np.uint8)


if __name__ == "__main__":
    kitti_directory, output_directory = map(Path, sys.argv[1:])
    for split in "train", "val":
        for file in map(Path, list_images(kitti_directory / split)[0]):
            write_image(
                output_directory / file.relative_to(kitti_directory), add_fog(read_image(file))
            )
        shutil.copyfile(kitti_directory / f"{split}.json", output_directory / f"{split}.json")

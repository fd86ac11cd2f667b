"""Small segmentation datasets, in a plain layout and in those of public datasets."""

import cv2
import numpy as np
from PIL import Image

from vda.data.segmentation.label_sets import CITYSCAPES_COLOURS, CITYSCAPES_IDS

SHAPE_CLASSES = "sky", "road", "car"
SHAPE_COLOURS = np.array([(90, 140, 230), (90, 90, 90), (220, 40, 40)])


def write_array(path, array, palette=None):
    """Write an (H, W) or RGB (H, W, 3) `array`, with 8 or 16 bits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if palette is None:
        assert cv2.imwrite(str(path), array[..., ::-1] if array.ndim == 3 else array)
    else:
        image = Image.fromarray(array)
        image.putpalette(np.array(palette, np.uint8).tobytes())
        image.save(path)


def write_blank_image(path, mask):
    write_array(path, np.full((*mask.shape[:2], 3), 128, np.uint8))


def write_shapes(root, count=4, seed=0, haze=0.0):
    """Write images of a red box on a road under a sky, and return `root`."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        mask = np.zeros((56, 70), np.uint8)
        mask[rng.integers(16, 36) :] = 1
        top, left = rng.integers(10, 34), rng.integers(0, 46)
        mask[top : top + 20, left : left + 24] = 2
        image = SHAPE_COLOURS[mask] * (1 - haze) + 200 * haze + rng.normal(0, 6, (*mask.shape, 3))
        write_array(root / f"images/{index}.png", image.clip(0, 255).astype(np.uint8))
        write_array(root / f"masks/{index}.png", mask)
    (root / "classes.txt").write_text("\n".join(SHAPE_CLASSES))
    return root


def write_cityscapes(root, split, masks):
    for index, mask in enumerate(masks):
        stem = f"{split}/ulm/ulm_000000_{index:06}"
        write_blank_image(root / f"leftImg8bit/{stem}_leftImg8bit.png", mask)
        write_array(root / f"gtFine/{stem}_gtFine_labelIds.png", mask)
        write_array(root / f"gtFine/{stem}_gtFine_instanceIds.png", mask.astype(np.uint16))
    return root


def write_gta5(root, mask):
    palette = [CITYSCAPES_COLOURS.get(name, (0, 0, 0)) for name in CITYSCAPES_IDS]
    write_blank_image(root / "images/00001.png", mask)
    write_array(root / "labels/00001.png", mask, palette)
    return root


def write_synthia(root, mask):
    write_blank_image(root / "RGB/0000000.png", mask)
    channels = mask, np.full(mask.shape, 976), np.zeros(mask.shape)
    write_array(root / "GT/LABELS/0000000.png", np.dstack(channels).astype(np.uint16))
    write_array(root / "GT/LABELS/0000000_labelTrainIds.png", mask)
    return root


def write_vkitti2(root, colours, variants=("clone",), archives=("", "")):
    for variant in variants:
        frames = f"Scene01/{variant}/frames"
        write_blank_image(root / archives[0] / frames / "rgb/Camera_0/rgb_00000.jpg", colours)
        mask_file = "classSegmentation/Camera_0/classgt_00000.png"
        write_array(root / archives[1] / frames / mask_file, colours)
    return root

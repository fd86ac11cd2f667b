"""SYNTHIA: RAND-CITYSCAPES and SEQS, which have instance masks, and AL, which has KITTI labels."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import DatasetBuilder
from vda.data.formats.base import (
    Format,
    Part,
    filter_parts_by_path,
    find_dataset_root,
    glob_visible,
    pair_images_with_labels,
)
from vda.data.formats.kitti import read_object_part
from vda.data.images import IMAGE_SUFFIXES, index_files_by_stem
from vda.data.masks import load_regions, read_mask
from vda.data.selection import Selection
from vda.errors import UserError

# Class names by mask class id. In SEQS, 12 is a lane marking.
SEQS_CLASSES = {8: "car", 10: "person", 11: "bicycle"}
RAND_CLASSES = SEQS_CLASSES | {12: "motorcycle", 17: "rider", 18: "truck", 19: "bus", 20: "train"}
# An instance with fewer pixels, or that fills less of its box, is an ignore region. Empirical.
MIN_PIXELS = 65
MIN_FILL_RATIO = 0.03
_INSTANCE_BITS = 16  # a region id has the class id above the instance id
# Class masks that converters such as DAFormer's write beside the instance masks.
_DERIVED_MASK = re.compile(r"_(label|train)\w*ids?$", re.IGNORECASE)


def _find_mask_parts(path: Path) -> list[Part]:
    """Return one part for RAND-CITYSCAPES, or one for each SEQS sequence, camera and view."""
    parts = []
    for label_root in glob_visible(find_dataset_root(path, "RGB|GT"), "GT/LABELS", "*/GT/LABELS"):
        root = label_root.parents[1]
        match = re.search(r"SEQS-(\d+)-(.+)", root.name)
        sequence_tags = {"sequence": match[1], "variant": match[2]} if match else {}
        view_directories = glob_visible(label_root, "Stereo_*/Omni_*")
        if not view_directories:
            parts.append(Part(root / "RGB", label_root))
        for directory in view_directories:
            camera, view = directory.parent.name[len("Stereo_") :], directory.name[len("Omni_") :]
            tags = {**sequence_tags, "camera": camera, "view": view}
            parts.append(Part(root / "RGB" / directory.relative_to(label_root), directory, tags))
    return filter_parts_by_path(path, parts)


def _read_id_map(file: str) -> NDArray[np.uint32]:
    mask = read_mask(file, channels=3)
    class_ids, instance_ids = mask[..., 2], mask[..., 1]  # the red and green channels
    return class_ids.astype(np.uint32) << _INSTANCE_BITS | instance_ids


def _read_mask_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    class_names = SEQS_CLASSES if "view" in part.tags else RAND_CLASSES
    builder.register_classes(class_names.values())
    mask_files = index_files_by_stem(part.labels, {".png"})
    derived_stems = [stem for stem in mask_files if _DERIVED_MASK.search(stem)]
    derived_files = [mask_files.pop(stem) for stem in derived_stems]
    builder.report("skipped {} derived class masks, which have no instances", derived_files)
    if not mask_files:
        raise UserError(f"{part.labels}: contains no .png masks")
    image_files = index_files_by_stem(part.images, IMAGE_SUFFIXES)
    pairs = pair_images_with_labels(builder, image_files, mask_files, f"{part.images}/{{}}.png")
    all_regions = load_regions(part.labels, [mask_file for _, mask_file in pairs], _read_id_map)
    min_pixels = selection.get_number("min_pixels", MIN_PIXELS)
    for (image_file, mask_file), regions in zip(pairs, all_regions, strict=True):
        ids, boxes, pixel_counts = regions.to_arrays()
        keep_mask = np.isin(ids >> _INSTANCE_BITS, list(class_names))
        boxes, pixel_counts = boxes[keep_mask], pixel_counts[keep_mask]
        class_ids, instance_ids = np.divmod(ids[keep_mask], 1 << _INSTANCE_BITS)
        # Pixels without an instance id may belong to several objects.
        ignored = (instance_ids == 0) | (pixel_counts < min_pixels)
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        is_sparse = ~ignored & (pixel_counts < MIN_FILL_RATIO * box_areas)
        builder.report(
            f"ignoring {{}} boxes that their object fills to under {MIN_FILL_RATIO:.0%}",
            [mask_file] * is_sparse.sum(),
        )
        labels = builder.register_classes(class_names[id] for id in class_ids.tolist())
        image_index = builder.add_image(image_file, regions.size)
        builder.add_boxes(image_index, labels, boxes, ignored=ignored | is_sparse)


def _find_al_parts(path: Path) -> list[Part]:
    """Return a part for each SPLIT/SETTING/TIME directory of SYNTHIA-AL."""
    splits = "train", "val", "test"
    prefixes = "", "*/", "*/*/", *(f"{split}/*/*/" for split in splits)
    patterns = [f"{prefix}labels_kitti" for prefix in prefixes]
    parts = []
    for label_directory in glob_visible(find_dataset_root(path, "RGB|labels_kitti"), *patterns):
        setting_directory = label_directory.parent.parent
        split = setting_directory.parent.name
        tags = {"split": split} if split in splits else {}
        tags["setting"] = setting_directory.name
        parts.append(Part(label_directory.with_name("RGB"), label_directory, tags))
    return filter_parts_by_path(path, parts)


MASKS = Format(
    "SYNTHIA",
    _find_mask_parts,
    _read_mask_part,
    defaults={"camera": ("Left",)},
    keys=("min_pixels",),
)
AL = Format("SYNTHIA-AL", _find_al_parts, read_object_part)

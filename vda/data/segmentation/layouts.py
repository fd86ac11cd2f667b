"""Finding the images, masks and mask encoding of each dataset's directory layout."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from vda.data.formats import cityscapes, synthia, virtual_kitti
from vda.data.formats.base import Part, glob_visible, list_part_images
from vda.data.image_headers import report_unreadable
from vda.data.images import IMAGE_SUFFIXES, find_files
from vda.data.segmentation import label_sets
from vda.data.segmentation.class_tables import find_class_file, read_class_table
from vda.data.segmentation.encoding import MaskEncoding, get_palette
from vda.data.selection import Selection
from vda.data.splits import find_split_directories, find_split_word
from vda.errors import UserError

# Directory names in lower case, in order of preference.
IMAGE_DIRECTORY_NAMES = (
    *("images", "image", "imgs", "img", "img_dir", "jpegimages", "rgb", "frames"),
    "701_stillsraw_full",
)
MASK_DIRECTORY_NAMES = (
    *("masks", "mask", "segmentationclass", "semantic", "labels", "label", "annotations"),
    *("ann_dir", "labeledapproved_full"),
)
SPLIT_MASK_SUFFIXES = "annot", "_labels", "_masks"  # as in CamVid's train/ and trainannot/

# The encodings that `?labels=NAME` selects.
ENCODINGS = {
    "cityscapes": MaskEncoding(
        "Cityscapes' label set",
        dict(enumerate(label_sets.CITYSCAPES_IDS)),
        default_classes=label_sets.CITYSCAPES_19,
    ),
    "cityscapes19": MaskEncoding("cityscapes19", dict(enumerate(label_sets.CITYSCAPES_19))),
    "camvid": MaskEncoding("CamVid's label set", dict(enumerate(label_sets.CAMVID_IDS))),
}


class Layout(NamedTuple):
    """A directory layout of images and masks.

    Attributes:
        name: The name for messages.
        find_parts: Returns the parts at a path, whose `labels` are directories of masks.
        get_encoding: Returns the encoding of a part's masks.
        defaults: As in `Format`.
        mask_pattern: A regular expression that the path of a mask contains.
        list_images: As in `Format`.
    """

    name: str
    find_parts: Callable[[Path], list[Part]]
    get_encoding: Callable[[Part], MaskEncoding]
    defaults: Mapping[str, Sequence[str]] = {}
    mask_pattern: str = ""
    list_images: Callable[[Part, Selection], list[str]] = list_part_images


def _get_cityscapes_encoding(part: Part) -> MaskEncoding:
    return read_class_table(part.description) if part.description else ENCODINGS["cityscapes"]


def _get_synthia_encoding(part: Part) -> MaskEncoding:
    names = label_sets.SYNTHIA_SEQS_IDS if "view" in part.tags else label_sets.SYNTHIA_RAND_IDS
    return MaskEncoding("SYNTHIA", dict(enumerate(names)), is_synthia=True)


def _find_virtual_kitti_1_parts(path: Path) -> list[Part]:
    parts = []
    for part in virtual_kitti.VERSION_1.find_parts(path):
        scene, variant = part.tags["scene"], part.tags["variant"]
        root = part.images.parents[2] / "vkitti_1.3.1_scenegt"
        table = root / f"{scene}_{variant}_scenegt_rgb_encoding.txt"
        parts.append(Part(part.images, root / scene / variant, part.tags, table))
    return parts


def _get_virtual_kitti_1_encoding(part: Part) -> MaskEncoding:
    """Read the table of a scene, and spell names such as TrafficSign or Car:7 as in version 2."""
    assert part.description is not None
    encoding = read_class_table(part.description)
    names_by_colour = {
        colour: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.partition(":")[0]).lower()
        for colour, name in encoding.names_by_colour.items()
    }
    return MaskEncoding(encoding.origin, names_by_colour=names_by_colour)


def _find_virtual_kitti_2_parts(path: Path) -> list[Part]:
    parts = []
    for part in virtual_kitti.VERSION_2.find_parts(path):
        root = part.images.parents[4]  # above SCENE/VARIANT/frames/rgb/CAMERA
        if re.fullmatch(r"vkitti_2[\d.]*_rgb", root.name):
            root = root.with_name(root.name.removesuffix("rgb") + "classSegmentation")
        sequence = root / part.tags["scene"] / part.tags["variant"]
        masks = sequence / "frames/classSegmentation" / part.images.name
        parts.append(Part(part.images, masks, part.tags))
    return parts


def _get_virtual_kitti_2_encoding(part: Part) -> MaskEncoding:
    return MaskEncoding("Virtual KITTI 2", names_by_colour=label_sets.VIRTUAL_KITTI_2_COLOURS)


def _find_directory_pair(directory: Path) -> Part | None:
    """Return the image and mask directories in `directory`. The former need not exist."""
    children = {child.name.lower(): child for child in glob_visible(directory, "*/")}
    for name in MASK_DIRECTORY_NAMES:
        if name in children and find_files(children[name], IMAGE_SUFFIXES):
            images = next(filter(None, map(children.get, IMAGE_DIRECTORY_NAMES)), None)
            return Part(images or directory / "images", children[name])
    return None


def _find_sibling_pair(images: Path) -> Part | None:
    """Return `images` with a directory beside it whose name ends in SPLIT_MASK_SUFFIXES."""
    candidates = (images.parent / (images.name + suffix) for suffix in SPLIT_MASK_SUFFIXES)
    return next((Part(images, masks) for masks in candidates if masks.is_dir()), None)


def _find_plain_parts(path: Path) -> list[Part]:
    if part := _find_directory_pair(path) or _find_sibling_pair(path):
        return [part]
    if path.name.lower() in MASK_DIRECTORY_NAMES and (part := _find_directory_pair(path.parent)):
        return [replace(part, labels=path)]
    return [
        replace(part, tags={"split": split})
        for directory, split in find_split_directories(path).items()
        if (part := _find_directory_pair(directory) or _find_sibling_pair(directory))
    ]


def _get_plain_encoding(part: Part) -> MaskEncoding:
    """Return the encoding in the nearest class file, or else recognize GTA5 or CamVid."""
    directories = [part.labels, part.labels.parent]
    if find_split_word(part.labels.parent.name):
        directories.append(part.labels.parents[1])
    if class_file := find_class_file(directories):
        return read_class_table(class_file)
    first_mask = find_files(part.labels, IMAGE_SUFFIXES)[0]
    if part.labels.name.endswith("annot") and re.search(r"0001TP|0006R0|0016E5", first_mask):
        return ENCODINGS["camvid"]
    with (
        report_unreadable(first_mask, Image.DecompressionBombError),
        Image.open(first_mask) as mask,
    ):
        palette = get_palette(mask)
    road_id = label_sets.CITYSCAPES_IDS.index("road")
    if palette is not None and tuple(palette[road_id]) == label_sets.CITYSCAPES_COLOURS["road"]:
        return ENCODINGS["cityscapes"]  # as in GTA5
    raise UserError(
        f"{part.labels}: found no class file. Write the name of each mask value, from 0, on a line "
        f"of {part.labels.parent / 'classes.txt'}, or add ?labels= with one of "
        f"{', '.join(ENCODINGS)}."
    )


# The first layout that finds a part reads the path.
LAYOUTS = (
    Layout(
        "Cityscapes",
        cityscapes.FORMAT.find_parts,
        _get_cityscapes_encoding,
        cityscapes.FORMAT.defaults,
        r"(?i)_labelIds\.png$",
        cityscapes.FORMAT.list_images,
    ),
    Layout("Virtual KITTI 1", _find_virtual_kitti_1_parts, _get_virtual_kitti_1_encoding),
    Layout(
        "Virtual KITTI 2",
        _find_virtual_kitti_2_parts,
        _get_virtual_kitti_2_encoding,
        virtual_kitti.VERSION_2.defaults,
    ),
    Layout(
        "SYNTHIA",
        synthia.MASKS.find_parts,
        _get_synthia_encoding,
        synthia.MASKS.defaults,
        r"(?i)(?<!id)(?<!ids)\.png$",  # not the class masks that converters derive
    ),
    Layout("images and masks", _find_plain_parts, _get_plain_encoding),
)

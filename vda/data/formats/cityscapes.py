"""Cityscapes and Foggy Cityscapes. A box is the extent of an object's visible pixels."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from vda.data.dataset import DatasetBuilder
from vda.data.documents import read_json, read_nonblank_lines
from vda.data.formats.base import (
    Format,
    Part,
    filter_parts_by_path,
    find_dataset_root,
    glob_visible,
    pair_images_with_labels,
)
from vda.data.images import IMAGE_SUFFIXES, find_files, index_files_by_stem
from vda.data.masks import MAX_MASK_PIXELS, load_regions, read_mask
from vda.data.selection import Selection
from vda.errors import UserError

# The classes that have instances, by their id in cityscapesScripts' labels.py.
CLASS_IDS = {
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "caravan": 29,
    "trailer": 30,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
# The benchmark ignores caravans and trailers whatever class is predicted, so they have none.
CLASSES = {id: None if name in ("caravan", "trailer") else name for name, id in CLASS_IDS.items()}
# A pixel's value is class id * 1000 + instance index, or the bare class id in a crowd.
INSTANCE_ID_FACTOR = 1000
RENDERINGS = "foggy", "foggyDBF"  # the directory suffixes of Foggy Cityscapes' two releases


class _PolygonObject(Struct):
    label: str
    polygon: list[tuple[float, float]]
    deleted: bool = False


class _PolygonFile(Struct, rename={"width": "imgWidth", "height": "imgHeight"}):
    width: int
    height: int
    objects: list[_PolygonObject]


def _find_parts(path: Path) -> list[Part]:
    """Return a part for each city, fog level and rendering."""
    root = find_dataset_root(path, "gtFine|leftImg8bit(_foggy(DBF)?)?")
    if re.fullmatch(r"(gtFine|leftImg8bit)_trainval.*|imgsFine", root.name):
        root = root.parent
    label_root, clear_root = _find_directory(root, "gtFine"), _find_directory(root, "leftImg8bit")

    # Each entry has the tags, the image root, and a directory that ends in SPLIT/CITY.
    cities: list[tuple[dict[str, str], Path, Path]] = []
    for rendering in RENDERINGS:
        foggy_root = _find_directory(root, f"leftImg8bit_{rendering}")
        cities += [
            ({"fog": fog, "rendering": rendering}, foggy_root, city)
            for city in glob_visible(foggy_root, "*/*/")
            for fog in _group_images_by_fog(city)
            if fog != "none"
        ]
    if clear_root.is_dir() or not cities:
        cities += [
            ({"fog": "none"}, clear_root, city)
            for directory in (clear_root, label_root)
            for city in glob_visible(directory, "*/*/")
        ]

    # Datumaro and CVAT write custom classes to this file, and their test labels are real.
    class_file = root / "label_colors.txt" if (root / "label_colors.txt").is_file() else None
    parts = [
        Part(
            image_root / city.parent.name / city.name,
            label_root / city.parent.name / city.name,
            {"split": city.parent.name, "city": city.name, **tags},
            class_file,
            withheld=city.parent.name == "test" and not class_file,
        )
        for tags, image_root, city in cities
    ]
    if class_file and not parts:  # an export without city directories
        parts = [
            Part(clear_root / split.name, split, {"split": split.name, "fog": "none"}, class_file)
            for split in glob_visible(label_root, "*/")
        ]
    return filter_parts_by_path(path, parts)


def _find_directory(root: Path, name: str) -> Path:
    """Return the directory `name` in `root`, or in an archive unpacked there."""
    parents = [root, *glob_visible(root, "*_trainval*/"), root / "imgsFine"]
    return next(filter(Path.is_dir, (parent / name for parent in parents)), root / name)


def _read_classes(class_file: Path | None) -> dict[int, str | None]:
    """Return the class of each class id. Each line of `class_file` is "[R G B] NAME"."""
    if not class_file:
        return CLASSES
    lines = [line for line in read_nonblank_lines(class_file).values() if not line.startswith("#")]
    names = dict(enumerate(re.sub(r"^(\d+\s+){3}", "", line) for line in lines))
    if all(names.get(id) == name for name, id in CLASS_IDS.items()):
        return CLASSES
    return {id: name for id, name in names.items() if name not in ("background", "unlabeled")}


def _group_images_by_fog(directory: Path) -> dict[str, dict[str, str]]:
    """Return the image paths by fog level, and then by the name prefix of their label files."""
    images: dict[str, dict[str, str]] = {}
    for stem, file in index_files_by_stem(directory, IMAGE_SUFFIXES).items():
        prefix, _, suffix = stem.partition("_leftImg8bit")
        fog = suffix.partition("beta_")[2] or "none"
        images.setdefault(fog, {})[prefix] = file
    return images


def _list_images(part: Part, selection: Selection) -> list[str]:
    return list(_group_images_by_fog(part.images).get(part.tags["fog"], {}).values())


def _find_label_files(directory: Path) -> dict[str, str]:
    """Return each image's instance mask, or else its polygon file, by name prefix."""
    files = find_files(directory, {".json", ".png"})
    label_files = {
        Path(file).name.rpartition("_gtFine_")[0]: file
        for suffix in ("_polygons.json", "_instanceids.png")  # a later entry overwrites
        for file in files
        if file.lower().endswith(suffix)
    }
    if not label_files:
        raise UserError(f"{directory}: contains no *_instanceIds.png or *_polygons.json files")
    return label_files


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    class_names = _read_classes(part.description)
    builder.register_classes(class_names.values())
    label_files = _find_label_files(part.labels)
    polygon_files = [file for file in label_files.values() if file.lower().endswith(".json")]
    if polygon_files and class_names != CLASSES:
        raise UserError(
            f"{polygon_files[0]}: the classes in {part.description} need *_instanceIds.png"
        )
    fog = part.tags["fog"]
    suffix = "leftImg8bit.png" if fog == "none" else f"leftImg8bit_foggy_beta_{fog}.png"
    image_files = _group_images_by_fog(part.images).get(fog, {})
    template = f"{part.images}/{{}}_{suffix}"
    pairs = pair_images_with_labels(builder, image_files, label_files, template)
    all_regions = load_regions(part.labels, [label_file for _, label_file in pairs], _read_id_map)
    for (image_file, _), regions in zip(pairs, all_regions, strict=True):
        ids, boxes, _ = regions.to_arrays()
        is_crowd = ids < INSTANCE_ID_FACTOR
        class_ids = np.where(is_crowd, ids, ids // INSTANCE_ID_FACTOR)
        keep_mask = np.isin(class_ids, list(class_names))
        labels = builder.register_classes(class_names[id] for id in class_ids[keep_mask].tolist())
        image_index = builder.add_image(image_file, regions.size)
        builder.add_boxes(image_index, labels, boxes[keep_mask], ignored=is_crowd[keep_mask])


def _read_id_map(file: str) -> NDArray[Any]:
    if file.lower().endswith(".json"):
        return _rasterize_polygons(file)
    return read_mask(file, channels=1)[..., 0]


def _rasterize_polygons(file: str) -> NDArray[Any]:
    """Return (H, W) instance ids. Polygons include occluded areas, so they are drawn in order."""
    content = read_json(file, _PolygonFile, "Cityscapes polygons")
    width, height = content.width, content.height
    if min(width, height) < 1 or width * height > MAX_MASK_PIXELS:
        raise UserError(
            f"{file}: its size {width}x{height} is empty or over the limit of "
            f"{MAX_MASK_PIXELS:,} pixels"
        )
    id_map = Image.new("I", (width, height))
    instance_counts = dict.fromkeys(CLASS_IDS, 0)
    for shape in content.objects:
        if shape.deleted or shape.label == "license plate" or len(shape.polygon) < 2:
            continue
        id = CLASS_IDS.get(shape.label.removesuffix("group"), 0)
        if shape.label in CLASS_IDS:
            id = INSTANCE_ID_FACTOR * id + instance_counts[shape.label]
            instance_counts[shape.label] += 1
        ImageDraw.Draw(id_map).polygon(shape.polygon, fill=id)
    return np.asarray(id_map)


FORMAT = Format(
    "Cityscapes",
    _find_parts,
    _read_part,
    _list_images,
    defaults={"fog": ("none", "0.02"), "rendering": RENDERINGS},
)

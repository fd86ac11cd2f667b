"""Pascal VOC and Sim10k: one XML file per image, with 1-based inclusive boxes.

The path is one of:
- a directory with `Annotations/` and `JPEGImages/`, or a directory above it such as `VOCdevkit/`;
- a list file in its `ImageSets/Main/`, which becomes `Part.description`;
- a directory with each XML file beside its image.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from vda.data.dataset import DatasetBuilder
from vda.data.documents import read_nonblank_lines, read_xml
from vda.data.formats.base import Format, Part, pair_images_with_labels
from vda.data.formats.class_files import read_class_file
from vda.data.formats.geometry import compute_rotated_extent, parse_degrees
from vda.data.image_lists import find_voc_roots
from vda.data.images import IMAGE_SUFFIXES, find_files, index_files_by_stem, read_size_or_unknown
from vda.data.selection import Selection
from vda.errors import UserError, convert_to_user_error


def _find_parts(path: Path) -> list[Part]:
    if path.is_file():
        is_image_set = path.parent.parent.name == "ImageSets"
        return [_create_part(path.parents[2], path)] if is_image_set else []
    if _find_annotation_directory(path):
        return [_create_part(path)]
    if year_roots := list(filter(_find_annotation_directory, find_voc_roots(path))):
        return [_create_part(root, year=root.name) for root in year_roots]
    xml_files = index_files_by_stem(path, {".xml"}, deep=False)
    image_files = find_files(path, IMAGE_SUFFIXES, deep=False) if xml_files else []
    return [Part(path, path)] if any(Path(file).stem in xml_files for file in image_files) else []


def _find_annotation_directory(root: Path) -> Path | None:
    if (root / "Annotations").is_dir() and not any((root / "Annotations").glob("*.json")):
        return root / "Annotations"
    directories = root / "Annotations", root / "annotations", root / "labels"  # FiftyOne's is last
    return next((directory for directory in directories if any(directory.glob("*.xml"))), None)


def _create_part(root: Path, image_set: Path | None = None, **tags: str) -> Part:
    if not (annotation_directory := _find_annotation_directory(root)):
        return Part(root, root, tags, image_set)
    candidates = root / "JPEGImages", root / "images", root / "data"
    image_directory = next(filter(Path.is_dir, candidates), candidates[0])
    return Part(image_directory, annotation_directory, tags, image_set)


def _list_images(part: Part, selection: Selection) -> list[str]:
    return list(_index_listed_files(part.images, IMAGE_SUFFIXES, part.description).values())


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    xml_files = _index_listed_files(part.labels, {".xml"}, part.description)
    if not xml_files:
        raise UserError(f"{part.labels}: contains no .xml files")
    if (label_map := part.labels.with_name("labelmap.txt")).is_file():  # from CVAT or Datumaro
        builder.register_classes(
            name for name in read_class_file(label_map).values() if name != "background"
        )
    image_files = index_files_by_stem(part.images, IMAGE_SUFFIXES)
    if part.description:
        image_files = {stem: image_files[stem] for stem in xml_files if stem in image_files}
    # The <filename> and <path> tags are often out of date, so images are matched by stem.
    pairs = pair_images_with_labels(builder, image_files, xml_files, f"{part.images}/{{}}.jpg")
    for image_file, file in pairs:
        with convert_to_user_error(file, "cannot read as Pascal VOC", ValueError, OverflowError):
            _add_annotation(builder, read_xml(file), image_file)


def _add_annotation(builder: DatasetBuilder, root: ElementTree.Element, image_file: str) -> None:
    """Add `image_file` and the objects in `root`, the root element of its XML file."""
    if root.tag != "annotation":
        raise ValueError(f"its root element is <{root.tag}>, not <annotation>")
    width, height = (
        int(_parse_number(root, "size", tag, default=0)) for tag in ("width", "height")
    )
    size = (width, height) if width > 0 and height > 0 else read_size_or_unknown(image_file)
    image_index = builder.add_image(image_file, size)
    source = root.find("source")
    is_datumaro = source is not None and (
        source.findtext("annotation") == source.findtext("image") == "Unknown"
    )
    for element in root.findall("object") or root.findall("objects/object"):
        name = element.findtext("name", "").strip()
        if not name:
            raise ValueError("an <object> has no <name>")
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        builder.add_box(image_index, name, _parse_box(element, is_datumaro), ignored=is_difficult)


def _parse_box(element: ElementTree.Element, is_datumaro: bool) -> Sequence[float]:
    """Return the extent of an <object>. CVAT exports through Datumaro, which counts from 0."""
    if element.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, radians = (
            _parse_number(element, "robndbox", tag) for tag in ("cx", "cy", "w", "h", "angle")
        )
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        degrees = math.degrees(radians)
    else:
        x1, y1, x2, y2 = (
            _parse_number(element, "bndbox", edge) for edge in ("xmin", "ymin", "xmax", "ymax")
        )
        if len(bndboxes := element.findall("bndbox")) > 1:
            raise ValueError(f"an <object> has {len(bndboxes)} <bndbox> tags")
        if len(bndboxes[0]) > 4 and _parse_number(element, "bndbox", "angle", default=0):
            raise ValueError("a <bndbox> has an <angle>, whose unit and centre are unknown")
        rotation = element.findtext("rotation")  # FiftyOne writes attributes at this level
        for attributes in element.findall("attributes"):
            rotation = attributes.findtext("attribute[name='rotation']/value", rotation)
        degrees = parse_degrees(rotation)
        if is_datumaro or degrees:
            box = x1, y1, x2, y2
        else:  # 0-based tools write 0 at the border, which should not be reported as clipping
            box = x1 - 1 if x1 else 0, y1 - 1 if y1 else 0, x2, y2
    if degrees and all(map(math.isfinite, (*box, degrees))):
        return compute_rotated_extent(box, degrees).tolist()
    return box


def _parse_number(
    element: ElementTree.Element, parent_tag: str, tag: str, default: float | None = None
) -> float:
    """Return the value of <parent_tag>/<tag> in `element`. Without a `default`, it is required."""
    parent = element.find(parent_tag)  # two lookups, since a path with a slash is much slower
    if parent is not None and (text := parent.findtext(tag, "").strip()):
        return float(text)
    if default is None:
        raise ValueError(f"an <{element.tag}> has no <{parent_tag}/{tag}>")
    return default


def _index_listed_files(
    directory: Path, suffixes: set[str], image_set: Path | None
) -> dict[str, str]:
    """Return the files in `directory` by stem, restricted to the list `image_set` if given."""
    files = index_files_by_stem(directory, suffixes)
    if not image_set:
        return files
    stems = read_nonblank_lines(image_set)
    for line_number, stem in stems.items():
        if stem not in files:
            raise UserError(f"{image_set}:{line_number}: {directory} has no file for {stem!r}")
    return {stem: files[stem] for stem in stems.values()}


FORMAT = Format("Pascal VOC", _find_parts, _read_part, _list_images)

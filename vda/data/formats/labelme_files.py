"""Parsing one image's LabelMe file: JSON from labelme and its forks, or MIT LabelMe's XML."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from msgspec import Struct
from PIL import Image

from vda.data.documents import read_json, read_xml
from vda.data.formats.discovery import get_root_tag
from vda.data.formats.geometry import compute_rotated_extent
from vda.data.formats.shapes import (
    EMPTY_BOX,
    IGNORE_ATTRIBUTES,
    Box,
    Shape,
    compute_point_extent,
    parse_image_size,
)
from vda.data.masks import MAX_MASK_PIXELS
from vda.errors import convert_to_user_error

IGNORE_LABEL = "__ignore__"
BACKGROUND_LABEL = "_background_"
# The types whose box is the extent of their points. X-AnyLabeling adds the last three.
_OUTLINE_TYPES = "polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral", "cuboid"
_XML_IGNORE_ATTRIBUTE = re.compile(rf"\b({'|'.join(IGNORE_ATTRIBUTES)})=(true|1)\b", re.IGNORECASE)


class LabelFile(NamedTuple):
    image_path: str  # relative to the file, or from another computer
    image_data: bytes | None  # an embedded image file
    size: tuple[int, int]  # (0, 0) if it is not stated
    shapes: list[Shape]
    omitted: list[str]  # the kind of each annotation that gives no box


class _JsonShape(Struct, gc=False):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # the first versions drew only polygons
    group_id: int | str | None = None
    flags: dict[str, object] | None = None
    difficult: bool | None = False  # X-AnyLabeling's
    mask: bytes | None = None


class _JsonImage(Struct, gc=False):
    imagePath: str | None = None
    imageData: bytes | None = None
    imageWidth: float | None = None
    imageHeight: float | None = None


class _JsonFile(_JsonImage, kw_only=True):
    shapes: list[_JsonShape]


def has_signature(header: str) -> bool:
    """Return whether a file that starts with `header` is a LabelMe file."""
    if header.startswith("{"):
        has_shapes = re.search(r'"shapes"\s*:\s*\[', header)
        # An embedded image can come first and fill the header.
        keys = r'"(imagePath|label|flags)"\s*:' if has_shapes else r'"imageData"\s*:\s*"[^"]*$'
        return bool(re.search(keys, header))
    is_labelme = re.search("<(imagesize|pt|segm)>", header) and "<bndbox" not in header
    return bool(is_labelme) and get_root_tag(header) == "annotation"


def read_label_file(file: str, with_shapes: bool = True) -> LabelFile:
    """Parse `file`. Without `with_shapes`, its shapes are neither returned nor validated."""
    with convert_to_user_error(file, "cannot read as LabelMe", ValueError, OverflowError):
        if file.lower().endswith(".xml"):
            root = read_xml(file)
            size = parse_image_size(*map(root.findtext, ("imagesize/ncols", "imagesize/nrows")))
            image_path, data = root.findtext("filename", "").strip(), None
            entries = list(_parse_xml_objects(root)) if with_shapes else []
        else:
            content = read_json(file, _JsonFile if with_shapes else _JsonImage, "LabelMe")
            size = parse_image_size(content.imageWidth, content.imageHeight)
            image_path, data = content.imagePath or "", content.imageData
            entries = list(_parse_json_shapes(getattr(content, "shapes", [])))
    shapes = [entry for entry in entries if isinstance(entry, Shape)]
    omitted = [entry for entry in entries if isinstance(entry, str)]
    return LabelFile(image_path.replace("\\", "/"), data, size, shapes, omitted)


def _create_shape(label: str, box: Box, ignored: bool, group: str | None = None) -> Shape | str:
    if not label:
        raise ValueError("a shape has an empty label")
    if label == BACKGROUND_LABEL:
        return f"{BACKGROUND_LABEL} shape"
    return Shape(None if label == IGNORE_LABEL else label, box, ignored, group)


def _parse_json_shapes(shapes: list[_JsonShape]) -> Iterator[Shape | str]:
    """Yield each shape, or its kind if it gives no box."""
    for index, shape in enumerate(shapes):
        kind, points = shape.shape_type or "polygon", shape.points
        if kind in _OUTLINE_TYPES:
            box = compute_point_extent(points)
        elif kind not in ("circle", "mask"):
            yield kind
            continue
        elif len(points) != 2:
            raise ValueError(f"shapes[{index}] is a {kind} with {len(points)} points, and not 2")
        elif kind == "circle":  # the centre, and a point on the circle
            (x, y), radius = points[0], math.dist(*points)
            box = x - radius, y - radius, x + radius, y + radius
        else:
            box = _compute_mask_extent(shape, index)
        flags = shape.flags or {}
        ignored = shape.difficult or any(flags.get(name) is True for name in IGNORE_ATTRIBUTES)
        group = None if shape.group_id in (None, "") else str(shape.group_id)
        yield _create_shape(str(shape.label).strip(), box, bool(ignored), group)


def _compute_mask_extent(shape: _JsonShape, index: int) -> Box:
    """The mask is a PNG of the pixels from the first point to the second, inclusive."""
    left, top, right, bottom = map(int, compute_point_extent(shape.points))
    if not shape.mask:
        return left, top, right + 1, bottom + 1
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(shape.mask), formats=["PNG"]) as mask,
        ):
            if mask.width * mask.height > MAX_MASK_PIXELS:
                raise Image.DecompressionBombError
            box = mask.getbbox(alpha_only=False)
    except Image.DecompressionBombError:
        raise ValueError(f"shapes[{index}].mask is over {MAX_MASK_PIXELS:,} pixels") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"shapes[{index}].mask is not a valid PNG image") from error
    return (box[0] + left, box[1] + top, box[2] + left, box[3] + top) if box else EMPTY_BOX


def _parse_xml_objects(root: Element) -> Iterator[Shape | str]:
    """Yield each object, or its kind if it gives no box."""
    for element in root.iterfind("object"):
        if element.findtext("deleted", "").strip() == "1":
            yield "deleted object"
            continue
        points = [_parse_xml_point(point, "x", "y") for point in element.iterfind("polygon/pt")]
        for bounds in element.iterfind("segm/box"):
            points += [_parse_xml_point(bounds, f"x{end}", f"y{end}") for end in ("min", "max")]
        if not points:
            raise ValueError("an <object> has neither <polygon> nor <segm>")
        box, attributes = compute_point_extent(points), element.findtext("attributes", "")
        # CVAT writes a rotated box as its corners before the rotation, and the angle.
        rotation = re.search(r"\brotation=(-?[\d.]+)", attributes)
        if rotation and element.findtext("type", "").strip() == "bounding_box":
            box = compute_rotated_extent(box, float(rotation[1])).tolist()
        ignored = bool(_XML_IGNORE_ATTRIBUTE.search(attributes))
        yield _create_shape(element.findtext("name", "").strip(), box, ignored)


def _parse_xml_point(element: Element, *tags: str) -> list[float]:
    if absent := [tag for tag in tags if not element.findtext(tag)]:
        raise ValueError(f"a <{element.tag}> has no <{absent[0]}>")
    return [float(element.findtext(tag, "")) for tag in tags]

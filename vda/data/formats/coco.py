"""Reading and writing COCO JSON. Boxes are x, y, width, height, and crowds are ignore regions."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from numpy.typing import NDArray

from vda.data.dataset import ANY_CLASS, NO_LEVEL, UNKNOWN_SIZE, Dataset, DatasetBuilder
from vda.data.documents import read_json, read_text_prefix
from vda.data.formats.base import Format, Part, glob_visible
from vda.data.formats.coco_images import locate_coco_images
from vda.data.formats.geometry import compute_rotated_extent, parse_degrees
from vda.data.images import read_size_or_unknown
from vda.data.selection import Selection
from vda.data.splits import classify_split_names, find_split_directories
from vda.errors import UserError
from vda.files import write_atomically

Id = int | float | str
ImageDimension = Annotated[int, Meta(ge=0, lt=2**31)] | None

OUTPUT_DECIMALS = 6
_FILE_KIND = "a COCO dataset"
_COCO_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_OTHER_TASK_PREFIX = re.compile("captions|person_keypoints|panoptic|stuff|image_info|labels_")


class _Image(Struct, gc=False):
    id: Id
    file_name: str
    width: ImageDimension = None
    height: ImageDimension = None


class _Category(Struct):
    id: Id
    name: Id


class _Attributes(Struct, gc=False):
    rotation: Any = None  # degrees about the centre; a user-defined attribute may have any type


class _Annotation(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = False
    score: float = np.nan
    attributes: _Attributes | list[Any] | str | None = None  # from CVAT and Datumaro
    rotation: Any = None  # FiftyOne writes attributes at this level
    # vda's extensions. An ANY_CLASS region is written once per class, as other tools need it.
    all_classes: bool = False
    kitti_level: Annotated[int, Meta(ge=NO_LEVEL, le=3)] = NO_LEVEL


class _OutputAnnotation(Struct, gc=False, omit_defaults=True):
    id: int
    image_id: int
    category_id: int
    bbox: tuple[float, ...]
    area: float
    iscrowd: int
    score: float | None = None
    all_classes: bool = False
    kitti_level: int = NO_LEVEL


class _Segmentation(Struct, gc=False):
    segmentation: Any = None


# Three schemas of one file. Each decodes only the fields that its caller needs.
class _SegmentationSchema(Struct):
    annotations: list[_Segmentation]


class _ImageSchema(Struct):
    images: list[_Image]


class _DetectionSchema(_ImageSchema):
    categories: list[_Category]
    annotations: list[_Annotation]


def find_split_parts(root: Path) -> list[Part]:
    """Return a part for each split's file in `root`, such as annotations/instances_val2017.json.

    The result is empty unless there is such a file, and only one for each split. A split that has
    an image directory but no file gives an unlabelled part.
    """
    files = glob_visible(root, "*.json", "annotations/*.json")
    files = [file for file in files if not _OTHER_TASK_PREFIX.match(file.stem)]
    splits = classify_split_names(file.stem.removeprefix("instances_") for file in files)
    parts = [
        Part(file.parent, file, {"split": split})
        for file in files
        if (split := splits.get(file.stem.removeprefix("instances_")))
        if file.is_file() and _COCO_KEY.search(read_text_prefix(file))
    ]
    labelled_splits = {part.tags["split"] for part in parts}
    if not parts or len(labelled_splits) < len(parts):
        return []
    directories = find_split_directories(root) | find_split_directories(root / "images")
    return parts + [
        Part(directory, root / f"annotations/instances_{directory.name}.json", {"split": split})
        for directory, split in directories.items()
        if split not in labelled_splits
    ]


def read_results(path: Path, ground_truth: Dataset) -> Dataset:
    """Read a COCO results file, which is a bare list of detections.

    Args:
        path: The results file.
        ground_truth: The COCO dataset that defines its image ids and category ids.

    Returns:
        The detections, on the images of `ground_truth`. Those on other images are dropped.
    """
    if not ground_truth.category_ids:
        raise UserError(
            f"{path} is a list of COCO results, whose ids mean nothing in {ground_truth.source}. "
            "Give the COCO labels that it was made for."
        )
    builder = DatasetBuilder(path)
    builder.category_ids = dict(ground_truth.category_ids)
    files, sizes = ground_truth.files.tolist(), ground_truth.sizes.tolist()
    image_index_by_id = {
        id: builder.add_image(file, size)
        for id, file, size in zip(ground_truth.image_ids.tolist(), files, sizes, strict=True)
    }
    results = read_json(path, list[_Annotation], "a list of COCO results")
    has_image = _resolve_ids(results, "image_id", image_index_by_id) >= 0
    if results and not has_image.any():
        raise UserError(f"{path} and {ground_truth.source} have no image in common")
    unknown_images = [f"image {results[index].image_id}" for index in np.flatnonzero(~has_image)]
    builder.report("left out {} results on images that the labels lack", unknown_images)
    matched_results = [results[index] for index in np.flatnonzero(has_image)]
    _add_annotations(builder, path, "results", matched_results, image_index_by_id)
    return builder.build()


def serialize_dataset(dataset: Dataset, root: Path | None = None) -> bytes:
    """Return `dataset` as COCO JSON, with ids from 1 and file names relative to `root` if given."""
    images = []
    for id, (file, size) in enumerate(zip(dataset.files, dataset.sizes.tolist(), strict=True), 1):
        image = {"id": id, "file_name": Path(file).relative_to(root).as_posix() if root else file}
        if tuple(size) != UNKNOWN_SIZE:
            image["width"], image["height"] = size
        images.append(image)
    categories = [{"id": id, "name": name} for id, name in enumerate(dataset.classes, 1)]
    content = {
        "info": {},
        # json.dumps escapes names to ASCII, since pycocotools reads in the locale's encoding.
        "images": Raw(json.dumps(images)),
        "categories": Raw(json.dumps(categories)),
        "annotations": _create_output_annotations(dataset),
    }
    return msgspec.json.encode(content) + b"\n"


def write_dataset(dataset: Dataset, path: Path, root: Path | None = None) -> None:
    """Write `serialize_dataset(dataset, root)` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_dataset(dataset, root))


def _create_output_annotations(dataset: Dataset) -> list[_OutputAnnotation]:
    """Return an annotation for each box, and one per class for each ANY_CLASS region."""
    class_count = len(dataset.classes)
    repeats = np.where(dataset.labels == ANY_CLASS, class_count, 1)
    expanded = dataset.select_boxes(np.repeat(np.arange(len(repeats)), repeats))
    is_any_class = expanded.labels == ANY_CLASS
    labels = expanded.labels.copy()
    labels[is_any_class] = np.resize(np.arange(class_count), is_any_class.sum())
    top_left, bottom_right = expanded.boxes[:, :2], expanded.boxes[:, 2:]
    xywh = np.hstack([top_left, bottom_right - top_left]).round(OUTPUT_DECIMALS)
    scores = np.where(np.isnan(expanded.scores), None, expanded.scores)  # type: ignore[call-overload]
    annotations = map(
        _OutputAnnotation,
        range(1, len(xywh) + 1),  # id
        (expanded.image_indices + 1).tolist(),  # image_id
        (labels + 1).tolist(),  # category_id
        zip(*xywh.T.tolist(), strict=True),  # bbox
        xywh[:, 2:].prod(1).round(OUTPUT_DECIMALS).tolist(),  # area
        expanded.ignored.astype(int).tolist(),  # iscrowd
        scores.tolist(),
        is_any_class.tolist(),
        expanded.levels.tolist(),
    )
    return list(annotations)


def _find_parts(path: Path) -> list[Part]:
    file = path / "_annotations.coco.json" if path.is_dir() else path  # Roboflow's name
    return [Part(file.parent, file)] if file.suffix.lower() == ".json" and file.is_file() else []


def _list_images(part: Part, selection: Selection) -> list[str]:
    images = read_json(part.labels, _ImageSchema, _FILE_KIND).images
    return _resolve_image_paths(part.labels, images, selection)


def _resolve_image_paths(path: Path, images: list[_Image], selection: Selection) -> list[str]:
    names = [image.file_name.replace("\\", "/").removeprefix("./") for image in images]
    return locate_coco_images(path, names, selection.get_text("images"))


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    path = part.labels
    content = read_json(path, _DetectionSchema, _FILE_KIND)
    image_ids = [_normalize_id(image.id) for image in content.images]
    category_ids = [_normalize_id(category.id) for category in content.categories]
    for kind, ids in ("image", image_ids), ("category", category_ids):
        if duplicate_ids := [id for id, count in Counter(ids).items() if count > 1]:
            raise UserError(f"{path}: {kind} id {duplicate_ids[0]} is used more than once")
    class_names = [str(category.name) for category in content.categories]
    builder.category_ids = dict(zip(category_ids, class_names, strict=True))
    files = _resolve_image_paths(path, content.images, selection)
    image_index_by_id = {}
    for id, image, file in zip(image_ids, content.images, files, strict=True):
        size = (image.width, image.height) if image.width and image.height else None
        image_index_by_id[id] = builder.add_image(file, size or read_size_or_unknown(file), id)
    _add_annotations(builder, path, "annotations", content.annotations, image_index_by_id)


def _add_annotations(
    builder: DatasetBuilder,
    path: Path,
    list_name: str,
    annotations: list[_Annotation],
    image_index_by_id: dict[str, int],
) -> None:
    """Add `annotations` to `builder`, and empty that list. `list_name` names it in messages."""

    def get_column(name: str, dtype: type) -> NDArray[Any]:
        return np.fromiter(map(attrgetter(name), annotations), dtype, len(annotations))

    category_labels = builder.register_classes(builder.category_ids.values()).tolist()
    label_by_id = dict(zip(builder.category_ids, category_labels, strict=True))
    image_indices = _resolve_ids(annotations, "image_id", image_index_by_id)
    labels = _resolve_ids(annotations, "category_id", label_by_id)
    if len(invalid_rows := np.flatnonzero((image_indices < 0) | (labels < 0))):
        annotation = annotations[invalid_rows[0]]
        raise UserError(
            f"{path}: {list_name}[{invalid_rows[0]}] refers to image {annotation.image_id} and "
            f"category {annotation.category_id}, and one of them is not listed"
        )
    boxes = _parse_boxes(annotations, path if list_name == "annotations" else None)

    # Of the per-class copies of an ANY_CLASS region, only the first is kept.
    any_class_rows = np.flatnonzero(get_column("all_classes", bool))
    labels[any_class_rows] = ANY_CLASS
    region_keys = np.column_stack([image_indices[any_class_rows], boxes[any_class_rows]])
    _, first_copies = np.unique(region_keys, return_index=True, axis=0)
    rows = np.delete(np.arange(len(annotations)), np.delete(any_class_rows, first_copies))

    ignored = get_column("iscrowd", bool)[rows]
    scores = get_column("score", float)[rows]
    levels = get_column("kitti_level", np.int8)[rows]
    image_indices, labels, boxes = image_indices[rows], labels[rows], boxes[rows]
    annotations.clear()  # frees most of the memory
    builder.add_boxes(
        image_indices,
        labels,
        boxes,
        ignored,
        scores,
        levels,
        where=lambda row: f"{list_name}[{rows[row]}]",
    )


def _parse_boxes(annotations: list[_Annotation], dataset_file: Path | None) -> NDArray[np.float64]:
    """Return the (N, 4) x1 y1 x2 y2 extents of `annotations`.

    `dataset_file` is read again for their masks if any box is rotated. It is None for results.
    """
    values = chain.from_iterable(map(attrgetter("bbox"), annotations))
    boxes: NDArray[np.float64] = np.fromiter(values, float, 4 * len(annotations)).reshape(-1, 4)
    with np.errstate(invalid="ignore", over="ignore"):
        boxes[:, 2:] += boxes[:, :2]
        degrees = _parse_rotations(annotations)
        if not degrees.any():
            return boxes
        if dataset_file:
            degrees[_find_masked_rows(dataset_file)] = 0
        return compute_rotated_extent(boxes, degrees)


def _parse_rotations(annotations: Sequence[_Annotation]) -> NDArray[np.float64]:
    degrees = np.zeros(len(annotations))
    for index, annotation in enumerate(annotations):
        if annotation.attributes or annotation.rotation:
            rotation = getattr(annotation.attributes, "rotation", None) or annotation.rotation
            degrees[index] = parse_degrees(rotation)
    return degrees


def _find_masked_rows(path: Path) -> list[bool]:
    """Return whether each annotation's `bbox` is its mask's extent, which includes any rotation."""

    def is_mask(segmentation: Any) -> bool:
        match segmentation:
            case [[x1, y1, x2, y2, x3, y3, x4, y4]]:  # some tools repeat the box as a polygon
                return (x1, y2, x3, y4) != (x4, y1, x2, y3) and (x1, y2, x3, y4) != (x2, y3, x4, y1)
        return bool(segmentation)

    annotations = read_json(path, _SegmentationSchema, _FILE_KIND).annotations
    return [is_mask(annotation.segmentation) for annotation in annotations]


def _normalize_id(id: Id) -> str:
    """Return `id` as a string, so that 1, 1.0 and "1" are equal."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def _resolve_ids(
    annotations: Sequence[_Annotation], field: str, index_by_id: Mapping[str, int]
) -> NDArray[Any]:
    """Return the (N,) index of the id in each annotation's `field`, or -1 for an unknown id."""
    ids = list(map(attrgetter(field), annotations))
    index_by_raw_id = {id: index_by_id.get(_normalize_id(id), -1) for id in set(ids)}
    return np.fromiter(map(index_by_raw_id.__getitem__, ids), np.int64, len(ids))


FORMAT = Format("COCO", _find_parts, _read_part, _list_images, keys=("images",))

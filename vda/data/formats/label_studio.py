"""Label Studio's JSON and JSON-MIN exports. Images are resolved locally, and never downloaded."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from vda.data.dataset import UNIT_SIZE, UNKNOWN_SIZE, DatasetBuilder
from vda.data.formats.base import Format, NoLabelsError, Part
from vda.data.formats.discovery import find_label_files
from vda.data.formats.exports import check_image_coverage, create_parts, list_directory_images
from vda.data.formats.image_locator import (
    UPLOAD_PREFIX,
    ImageLocator,
    remove_image_suffix,
    split_path,
)
from vda.data.formats.label_studio_regions import compute_region_extent
from vda.data.formats.label_studio_tasks import (
    Annotation,
    Result,
    Task,
    get_image_references,
    parse_reference,
    read_tasks,
)
from vda.data.formats.shapes import (
    Shape,
    add_shapes,
    parse_image_size,
    report_shape_without_box,
    report_shape_without_label,
)
from vda.data.images import read_size_or_unknown
from vda.data.selection import Selection
from vda.errors import UserError, convert_to_user_error

ASPECT_TOLERANCE = 0.01  # covers the rounding of a resized copy's sides, from 100 pixels up
_TASK_KEYS = re.compile(r'"(from_name|was_cancelled)"\s*:')
_LIST_KEYS = re.compile(
    r'"data"\s*:\s*\{|"(lead_time|original_width|(rectangle|polygon|ellipse|brush)labels)"\s*:'
)
_FOREIGN_KEYS = re.compile(r'"(category_id|categories|box2d)"\s*:')


@dataclass
class _Image:
    task_id: str
    paths: list[str]  # what its reference may mean
    # Each submitted annotation, with its results on this image.
    annotations: list[tuple[Annotation, list[Result]]] = field(default_factory=list)


def _has_signature(header: str) -> bool:
    if _TASK_KEYS.search(header):
        return header.startswith(("[", "{"))
    return bool(
        header[:1] == "[" and _LIST_KEYS.search(header) and not _FOREIGN_KEYS.search(header)
    )


def _find_parts(path: Path) -> list[Part]:
    return create_parts(path, find_label_files(path, {".json"}, _has_signature))


def _read_images(file: Path) -> list[_Image]:
    """Return each distinct image of the export, with the annotations of all its tasks."""
    tasks = read_tasks(file)
    targets = set()
    for task in tasks:
        for annotation in task.get_submitted_annotations():
            for result in annotation.result or ():
                if result.value and result.value.sequence is not None:
                    raise UserError(
                        f"{file}: task {task.id} has video regions, which vda does not read: their "
                        "frame numbers follow the project's frameRate, and not the video's "
                        "frames. Label the frames as images, or label the video in CVAT."
                    )
                if result.to_name and result.value and result.value.get_geometry() is not None:
                    targets.add(result.to_name)
    images: dict[str, _Image] = {}
    for task in tasks:
        with convert_to_user_error(file, f"cannot read task {task.id}", ValueError):
            _collect_task_images(images, task, targets)
    return list(images.values())


def _collect_task_images(images: dict[str, _Image], task: Task, targets: set[str]) -> None:
    references = get_image_references(task, targets)
    for key, items in references.items():
        annotations = [
            (a, [r for r in a.result or () if len(references) == 1 or r.to_name == key])
            for a in task.get_submitted_annotations()
        ]
        indices = {result.item_index or 0 for _, results in annotations for result in results}
        if unknown := indices.difference(range(len(items))):
            raise ValueError(f"item_index {min(unknown)} is not one of its {len(items)} images")
        for item_index, reference in enumerate(items):
            paths = parse_reference(reference)
            if not split_path(paths[0]):
                raise ValueError(f"its image reference {key!r} has no file name")
            # Without a file name, only the query can distinguish two URLs.
            has_name = remove_image_suffix(paths[0]) != paths[0]
            identity = reference.partition("?")[0] + paths[0] if has_name else reference
            images.setdefault(identity, _Image(str(task.id), paths)).annotations += [
                (annotation, [r for r in results if (r.item_index or 0) == item_index])
                for annotation, results in annotations
            ]


def _resolve_images(images: list[_Image], locator: ImageLocator, export: Path) -> list[str]:
    components = [split_path(image.paths[0]) for image in images]
    directories = {name for names in components for name in names[-2:-1]}
    original_names = [UPLOAD_PREFIX.sub("", names[-1]) for names in components]
    name_counts = Counter(original_names)
    task_ids: dict[str, str] = {}
    for image, names, original_name in zip(images, components, original_names, strict=True):
        with convert_to_user_error(export, f"task {image.task_id}", UserError):
            file = _find_image(image, locator, directories)
        if file is None:
            missing = [original_name] if name_counts[original_name] == 1 else names
            file = "/".join([locator.root.as_posix(), "images", *missing])
        if file in task_ids:
            raise UserError(
                f"{export}: tasks {task_ids[file]} and {image.task_id} have different images, "
                f"which both match {file}. Give the images the paths that the export has."
            )
        task_ids[file] = image.task_id
    return list(task_ids)


def _find_image(image: _Image, locator: ImageLocator, directories: set[str]) -> str | None:
    for path in image.paths:
        if file := locator.find_image(path, directories):
            return file
    # Label Studio's local storage can serve a whole file system, with paths from its root.
    absolute_paths = (Path("/", path).as_posix() for path in image.paths if path[:2] != "//")
    return next(filter(os.path.isfile, absolute_paths), None)


def _rank_annotation(entry: tuple[Annotation, list[Result]]) -> tuple[bool, str]:
    annotation, _ = entry
    return bool(annotation.ground_truth), str(annotation.updated_at or annotation.created_at or "")


def _choose_size(stated: tuple[int, int], actual: tuple[int, int]) -> tuple[int, int]:
    """Percentages hold for a resized copy. Any other difference is left to be reported."""
    if UNKNOWN_SIZE in (stated, actual):
        return max(stated, actual)
    aspect_ratio = stated[0] * actual[1] / (stated[1] * actual[0])
    return actual if abs(aspect_ratio - 1) <= ASPECT_TOLERANCE else stated


def _add_image(builder: DatasetBuilder, file: str, results: list[Result], location: str) -> None:
    regions: dict[object, list[Result]] = {}
    for result in results:
        if result.value and (geometry := result.value.get_geometry()) is not None:
            regions.setdefault((result.id, geometry), []).append(result)
    region_ids = {group[0].id for group in regions.values()} - {None}
    for result in results:
        has_geometry = result.value and result.value.get_geometry() is not None
        if not has_geometry and result.id not in region_ids:
            report_shape_without_box(builder, result.type, location)
    # The editor writes a size of 1x1 if the image had not loaded.
    sizes = {parse_image_size(r.original_width, r.original_height) for r in results}
    sizes -= {UNKNOWN_SIZE, UNIT_SIZE}
    if len(sizes) > 1:
        raise ValueError(f"its regions state different image sizes: {sorted(sizes)}")
    actual_size = read_size_or_unknown(file)
    stated_size = sizes.pop() if sizes else actual_size
    size = _choose_size(stated_size, actual_size)
    if size == UNKNOWN_SIZE and regions:
        size = UNIT_SIZE
    results_by_id: dict[object, list[Result]] = {}
    for result in results:
        results_by_id.setdefault(result.id, []).append(result)
    shapes = []
    for group in regions.values():
        assert group[0].value
        box = compute_region_extent(group[0].value, size, stated_size)
        labels = _get_labels(group if group[0].id is None else results_by_id[group[0].id], group)
        if len(labels) > 1:
            builder.report("read {} regions with several labels as a box of each", [location])
        elif not labels:
            report_shape_without_label(builder, location)
        shapes += [Shape(label, box) for label in labels] or [Shape(None, box)]
    add_shapes(builder, builder.add_image(file, size), shapes)


def _get_labels(same_id: list[Result], same_geometry: list[Result]) -> list[str]:
    """Return a region's labels, or else its per-region choices."""
    values = [
        result.value
        for result in same_id
        if result.value and (result in same_geometry or result.value.get_geometry() is None)
    ]
    labels = [label for value in values for label in value.get_labels()]
    labels = labels or [str(choice) for value in values for choice in value.choices or ()]
    return list(dict.fromkeys(label.strip() for label in labels))


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    images, locator = (
        _read_images(part.labels),
        ImageLocator(part.labels.parent, part.tags.get("split")),
    )
    if not part.tags and not any(image.annotations for image in images):
        raise NoLabelsError(
            f"{part.labels}: no task has an annotation. Predictions are not labels."
        )
    files = _resolve_images(images, locator, part.labels)
    check_image_coverage(builder, part, locator, files)
    for image, file in zip(images, files, strict=True):
        location = f"task {image.task_id}"
        if not image.annotations:
            builder.report("left out {} images that were skipped or not annotated", [location])
            continue
        if len(image.annotations) > 1:
            problem = "took the ground truth or latest annotation of {} images that have several"
            builder.report(problem, [location])
        _, results = max(reversed(image.annotations), key=_rank_annotation)
        with convert_to_user_error(
            part.labels, f"cannot read {location}", ValueError, OverflowError
        ):
            _add_image(builder, file, results, location)


def _list_images(part: Part, selection: Selection) -> list[str]:
    if files := list_directory_images(part, selection):
        return files
    locator = ImageLocator(part.labels.parent, part.tags.get("split"))
    return _resolve_images(_read_images(part.labels), locator, part.labels)


FORMAT = Format("Label Studio", _find_parts, _read_part, _list_images)

"""Datasets in detectron2's DatasetCatalog, built-in or registered by the user."""

import difflib
import importlib
import importlib.util
import os
import runpy
import sys
from functools import cache
from pathlib import Path
from typing import Any

from vda.data.dataset import DatasetBuilder
from vda.data.formats.base import Format, NoLabelsError, Part
from vda.data.formats.geometry import compute_rotated_extent
from vda.data.images import read_size_or_unknown
from vda.data.selection import Selection
from vda.errors import UserError, convert_to_user_error

# Values of detectron2's BoxMode.
_XYXY_ABS = 0
_XYWH_ABS = 1
_XYWHA_ABS = 4  # centre, size and angle in degrees
MIN_SUGGESTION_SIMILARITY = 0.8  # difflib ratio for "did you mean"; empirical


def is_registered(name: str) -> bool:
    """Return whether detectron2 is installed and `name` is in its DatasetCatalog."""
    return _is_detectron2_installed() and name in _import_catalogs().DatasetCatalog


def explain_missing_name(name: str) -> str:
    """Return a sentence for an error message on why `name` is not in the catalog."""
    if not _is_detectron2_installed():
        return "A name registered with detectron2 needs detectron2, which is not installed."
    registered_names = _import_catalogs().DatasetCatalog.list()
    if matches := difflib.get_close_matches(name, registered_names, 1, MIN_SUGGESTION_SIMILARITY):
        return f"Or did you mean {matches[0]}, in detectron2's catalog?"
    return "For a name in detectron2's catalog, set VDA_REGISTER to the script that registers it."


def _is_detectron2_installed() -> bool:
    return importlib.util.find_spec("detectron2") is not None


def _import_catalogs() -> Any:
    """Return the module detectron2.data, after running the script in $VDA_REGISTER."""
    with convert_to_user_error("detectron2", "cannot be imported", ImportError):
        module = importlib.import_module("detectron2.data")
    # This is an environment variable because spawned processes inherit it, and because a config
    # file must not be able to run code.
    if script := os.environ.get("VDA_REGISTER"):
        _run_script_once(Path(script).expanduser().absolute())
    return module


@cache
def _run_script_once(script: Path) -> None:
    sys.path.append(str(script.parent))  # so that it can import its sibling modules
    with convert_to_user_error(f"VDA_REGISTER={script}", "failed", Exception):
        runpy.run_path(str(script))


def _find_parts(name: Path) -> list[Part]:
    # The labels' path always exists, since only loading the records shows whether there are any.
    return [Part(images=name, labels=Path())]


def _load_records(part: Part) -> list[dict[str, Any]]:
    name = part.images.as_posix()
    try:
        records = list(_import_catalogs().DatasetCatalog.get(name))
    except Exception as error:  # the loader is arbitrary user code
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{name}: its detectron2 loader failed: {cause}") from error
    for index, record in enumerate(records):
        if "file_name" not in record:
            raise UserError(f"{name}: record {index} has no file_name")
    return records


def _get_image_path(record: dict[str, Any]) -> str:
    return str(Path(record["file_name"]).absolute())


def _list_images(part: Part, selection: Selection) -> list[str]:
    return [_get_image_path(record) for record in _load_records(part)]


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    records = _load_records(part)  # before the metadata, since the loader may set thing_classes
    if not any(record.get("annotations") for record in records):
        raise NoLabelsError(f"{builder.source}: found no labels: its records have no annotations")
    metadata = _import_catalogs().MetadataCatalog.get(part.images.as_posix())
    class_names = dict(enumerate(metadata.get("thing_classes") or ()))
    if not class_names:
        raise UserError(f"{builder.source}: set thing_classes in its detectron2 metadata")
    builder.register_classes(class_names.values())
    identity_map = {label: label for label in class_names}
    label_by_id = metadata.get("thing_dataset_id_to_contiguous_id") or identity_map
    builder.category_ids = {
        str(id): class_names[label] for id, label in label_by_id.items() if label in class_names
    }
    for index, record in enumerate(records):
        location = f"{builder.source}: record {index}"
        with convert_to_user_error(
            location, "has a missing or invalid value", KeyError, TypeError, ValueError
        ):
            _add_record(builder, record, class_names)


def _add_record(
    builder: DatasetBuilder, record: dict[str, Any], class_names: dict[int, str]
) -> None:
    file, width, height = _get_image_path(record), record.get("width"), record.get("height")
    size = (int(width), int(height)) if width and height else read_size_or_unknown(file)
    image_index = builder.add_image(file, size, str(record.get("image_id", "")))
    for annotation in record.get("annotations") or ():
        name = class_names[int(annotation["category_id"])]
        ignored = bool(annotation.get("iscrowd") or annotation.get("difficult"))
        builder.add_box(image_index, name, _parse_box(annotation), ignored)


def _parse_box(annotation: dict[str, Any]) -> tuple[float, ...]:
    """Return the box of `annotation` as x1 y1 x2 y2. A rotated box becomes its extent."""
    mode = annotation["bbox_mode"]
    if mode == _XYXY_ABS:
        x1, y1, x2, y2 = map(float, annotation["bbox"])
        return x1, y1, x2, y2
    if mode == _XYWH_ABS:
        x, y, width, height = map(float, annotation["bbox"])
        return x, y, x + width, y + height
    if mode == _XYWHA_ABS:
        x, y, width, height, degrees = map(float, annotation["bbox"])
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return tuple(compute_rotated_extent(box, degrees).tolist())
    raise ValueError(f"bbox_mode must be XYXY_ABS, XYWH_ABS or XYWHA_ABS, got {mode!r}")


FORMAT = Format("detectron2's catalog", _find_parts, _read_part, _list_images)

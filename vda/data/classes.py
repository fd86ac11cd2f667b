"""Matching classes by name across datasets and models."""

import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vda.data.dataset import ANY_CLASS, Dataset
from vda.errors import UserError


def normalize_class_name(name: str) -> str:
    """Return the key by which `name` is matched: stripped, case-folded and in Unicode NFC."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def deduplicate_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Return the first spelling of each distinct class in `names`, in order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_class_name(name), name)
    return tuple(spellings.values())


def find_class_indices(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return the index in `classes` of each of `names`, or -1 for a name that it lacks."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(classes)}
    return [index_by_name.get(normalize_class_name(name), -1) for name in names]


def find_missing_classes(names: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return those of `names` that are not in `classes`."""
    indices = find_class_indices(names, classes)
    return [name for name, index in zip(names, indices, strict=True) if index < 0]


def require_classes(names: Sequence[str], classes: Sequence[str], owner: object) -> list[int]:
    """Return the index in `classes` of each of `names`.

    Raises:
        UserError: If a name is missing. The message names `owner`, the model or dataset that has
            `classes`.
    """
    if missing := find_missing_classes(names, classes):
        hint = format_comma_hint(missing, classes)
        raise UserError(
            f"{owner} has no class {format_names(missing)}. It has {format_names(classes)}.{hint}"
        )
    return find_class_indices(names, classes)


def format_comma_hint(names: Sequence[str], classes: Sequence[str]) -> str:
    """Return how to quote one of `classes` that a comma has split into `names`, or ""."""
    for name in classes:
        if "," in name and any(index >= 0 for index in find_class_indices(name.split(","), names)):
            csv_field = '"' + name.replace('"', '""') + '"'
            return f" Quote a name that contains a comma as in CSV: {shlex.quote(csv_field)}."
    return ""


def format_names(names: Iterable[str]) -> str:
    """Return `names` quoted and comma-separated for a message, or "none" if it is empty."""
    return ", ".join(map(repr, names)) or "none"


def map_class_names(names: Sequence[str], class_map: Mapping[str, str]) -> list[str]:
    """Return `names` with each key of `class_map` replaced by its value."""
    new_names = {normalize_class_name(old): new for old, new in class_map.items()}
    return [new_names.get(normalize_class_name(name), name) for name in names]


def invert_class_map(classes: Sequence[str], class_map: Mapping[str, str]) -> tuple[str, ...]:
    """Return names that `class_map` maps to `classes`, for a config that will apply it again."""
    original_names = {new_name: old_name for old_name, new_name in class_map.items()}
    return tuple(
        name if name == mapped_name else original_names.get(name, name)
        for name, mapped_name in zip(classes, map_class_names(classes, class_map), strict=True)
    )


def rename_classes(dataset: Dataset, class_map: Mapping[str, str]) -> Dataset:
    """Return `dataset` with `class_map` applied. Classes that get the same name are merged."""
    names = tuple(map_class_names(dataset.classes, class_map))
    return select_classes(replace(dataset, classes=names), deduplicate_classes(names))


def select_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Return `dataset` relabelled to index `classes`, without the boxes of other classes.

    Ignore regions labelled ANY_CLASS are retained.
    """
    # ANY_CLASS is -1, so it indexes the last entry and maps to itself.
    label_map = np.array([*find_class_indices(dataset.classes, classes), ANY_CLASS], np.int64)
    labels = label_map[dataset.labels]
    keep_mask = (labels >= 0) | (dataset.labels == ANY_CLASS)
    return replace(dataset, classes=tuple(classes), labels=labels).select_boxes(keep_mask)

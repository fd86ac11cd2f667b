"""Parsing Label Studio's JSON and JSON-MIN exports into tasks."""

import base64
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec
from msgspec import Struct

from vda.data.documents import read_json
from vda.data.formats.image_locator import remove_image_suffix
from vda.data.formats.label_studio_regions import RegionValue
from vda.errors import convert_to_user_error

Id = int | str | None


class Result(Struct, gc=False):
    id: Id = None  # shared by the results that describe one region
    type: str = "region"
    to_name: str | None = None
    value: RegionValue | None = None
    original_width: float | None = None
    original_height: float | None = None
    item_index: int | None = None


class Annotation(Struct, gc=False):
    result: list[Result] | None = None
    was_cancelled: bool | None = False
    skipped: bool | None = False  # the name of was_cancelled before version 1.0
    ground_truth: bool | None = False
    created_at: str | float | None = None
    updated_at: str | float | None = None


class Task(Struct, gc=False):
    """Predictions and drafts are not labels, so they are not parsed."""

    data: dict[str, Any]
    id: Id = None
    annotations: list[Annotation] | None = None
    completions: list[Annotation] | None = None  # the name of annotations before version 1.0

    def get_submitted_annotations(self) -> list[Annotation]:
        """Return the annotations that were not skipped."""
        annotations = self.annotations or self.completions or ()
        return [a for a in annotations if not a.was_cancelled and not a.skipped]


def read_tasks(file: Path) -> list[Task]:
    """Return the tasks in `file`. JSON-MIN gives one for each annotation, with a repeated id."""
    schema: Any = list[dict[str, Any]] | dict[str, Any]
    content = read_json(file, schema, "a Label Studio export")
    tasks = []
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        task_id = str(record.get("id", f"number {number}"))
        with convert_to_user_error(file, f"cannot read task {task_id}", msgspec.ValidationError):
            if not isinstance(record.get("data"), dict):
                record = _expand_minimal_record(record)
            tasks.append(msgspec.convert({**record, "id": task_id}, Task, strict=False))
    return tasks


def _expand_minimal_record(record: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN has a task's data and each control's list of values side by side."""
    size_keys = "original_width", "original_height", "item_index"
    results = [
        {"value": value, **{key: value.get(key) for key in size_keys}}
        for values in record.values()
        if isinstance(values, list)
        for value in values
        if isinstance(value, dict) and _is_region(value)
    ]
    is_annotated = results or record.get("annotation_id") not in (None, "")
    annotations = [{**record, "result": results}] if is_annotated else []
    data = {key: value for key, value in record.items() if _list_strings(value)}
    return {"data": data, "annotations": annotations}


def _is_region(value: dict[str, Any]) -> bool:
    return any(key in ("original_width", "sequence") or key.endswith("labels") for key in value)


def _list_strings(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, str) for item in items) else []


def get_image_references(task: Task, targets: set[str]) -> dict[str, list[str]]:
    """Return the references to `task`'s images, by their key in its data.

    `targets` holds the `to_name` of every region in the export, which decides among several keys.
    Raises ValueError if there is no image, or if it is ambiguous which one the regions are on.
    """
    fields = {key: strings for key, value in task.data.items() if (strings := _list_strings(value))}
    images = {key: strings for key, strings in fields.items() if _is_image_reference(strings[0])}
    images = images or {key: fields[key] for key in (*targets, "image", "img") if key in fields}
    if not images:
        raise ValueError(f"its data has no image, only the keys {sorted(task.data)}")
    if len(images) > 1 and targets and targets <= images.keys():
        return {key: images[key] for key in sorted(targets)}
    # A bare file name beside a URL is metadata.
    images = {key: strings for key, strings in images.items() if "/" in strings[0]} or images
    if len({tuple(strings) for strings in images.values()}) > 1:
        raise ValueError(f"it is ambiguous which of the images {sorted(images)} is labelled")
    return dict([next(iter(images.items()))])


def _is_image_reference(text: str) -> bool:
    with suppress(ValueError):
        path = parse_reference(text)[0]
        return remove_image_suffix(path) != path
    return False


def parse_reference(reference: str) -> list[str]:
    """Return the paths that an image `reference` may mean, the likeliest first.

    A URL's user information, host and query are dropped, because they can hold credentials.
    """
    if reference.startswith("data:"):
        raise ValueError("its image is a data: URL, and vda reads only image files")
    if not re.match(r"(\w[\w+.-]+:)?//|/(data|tasks|projects|storage-data)/", reference):
        path = re.sub(r"\?.*=.*", "", reference)
        return [path, unquote(path)]
    # urlsplit would leave a password with a slash, and a session parameter, in the path.
    reference = re.sub(r"(?<=//)[^/?]*:(?!\d+/)[^?]*@|;\w+=[^?]*", "", reference)
    try:
        url = urlsplit(reference, allow_fragments=False)
    except ValueError:
        raise ValueError("its image URL is malformed") from None
    query = parse_qs(url.query.replace("+", "%2B"))
    for endpoint, key in ("/local-files/", "d"), ("/storage-data/uploaded/", "filepath"):
        if url.path.endswith(endpoint) and key in query:
            return [query[key][0], query[key][0].replace("+", " ")]
    if "fileuri" in query and url.path.endswith(("/presign/", "/resolve/")):
        with suppress(ValueError):  # a cloud storage URL, in base64
            return parse_reference(base64.urlsafe_b64decode(query["fileuri"][0]).decode())
    return [unquote(url.path), url.path]

"""Finding an annotation tool's files by their content, at a bounded cost for other layouts."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from vda.data.documents import read_text_prefix
from vda.data.images import find_files
from vda.data.splits import classify_split_names
from vda.errors import UserError

Signature = Callable[[str], object]  # truthy if a file with this header is in the format

DEFAULT_SPLIT = "default"  # CVAT's name for a task without a subset
# Limits of the search for a first label file, which runs on every directory that vda opens.
MAX_DEPTH = 3
MAX_DIRECTORIES = 64
MAX_ENTRIES = 256  # per directory, except the root and its split directories
MAX_HEADERS = 8  # per directory

_OTHER_FORMAT_PATTERNS = (
    *("data.yaml", "data.yml", "dataset.yaml", "obj.data", "_annotations.coco.json"),
    *("JPEGImages", "VOC*/Annotations", "gtFine", "gt.txt", "gt/gt.txt", "seqinfo.ini"),
    *("*/seqinfo.ini", "*/*/seqinfo.ini", "training/label_*2"),
    *(
        "labels/*.txt",
        "labels/*/*.txt",
    ),
    *(f"{split}/labels/*.txt" for split in ("train", "val", "valid", "test")),
    *("labels/det_20", "labels/box_track_20", "labels/100k", "labels/bdd100k_*.json"),
)
_CLASS_LISTS = "classes.txt", "labels.txt"


def get_split(names: Iterable[str]) -> str | None:
    """Return the split of the first of the directory `names` that denotes one, or else None."""
    return next(filter(None, map(_classify_name, names)), None)


@lru_cache(maxsize=4096)
def _classify_name(name: str) -> str | None:
    return classify_split_names([name]).get(name)


def read_header(file: Path | str) -> str:
    """Return the start of `file`, in which ASCII is searchable, or "" if it is unreadable."""
    with suppress(UserError):
        return read_text_prefix(file).replace("\0", "")
    return ""


def get_root_tag(header: str) -> str | None:
    """Return the name of the first XML element in `header`, or None."""
    match = re.search(r"<(\w+)", re.sub(r"<!--.*?(-->|$)", "", header, flags=re.DOTALL))
    return match[1] if match else None


def has_other_labels(directory: Path) -> bool:
    """Return whether `directory` is also a dataset in another format, which takes precedence."""
    paths = (path for pattern in _OTHER_FORMAT_PATTERNS for path in directory.glob(pattern))
    return any(path.name not in _CLASS_LISTS for path in paths)


def find_first_label_file(path: Path, suffixes: set[str], signature: Signature) -> Path | None:
    """Search `path`, a file or a directory, for a file that has `suffixes` and `signature`.

    Returns:
        The first match in breadth-first order. None if there is none within this module's limits,
        or if `path` is a dataset in another format.
    """
    if not path.is_dir():
        is_candidate = path.suffix.lower() in suffixes and path.is_file()
        return path if is_candidate and signature(read_header(path)) else None
    queue = deque([(path, 0)])
    for _ in range(MAX_DIRECTORIES):
        if not queue:
            break
        directory, depth = queue.popleft()
        is_complete = depth == 0 or (depth == 1 and get_split([directory.name]))
        files, children = list_directory(directory, suffixes, None if is_complete else MAX_ENTRIES)
        for name in files[:MAX_HEADERS]:
            if signature(read_header(file := directory / name)):
                is_other_format = has_other_labels(path) or (depth == 0 and _was_converted(file))
                return None if is_other_format else file
        if depth < MAX_DEPTH:
            queue.extend((directory / name, depth + 1) for name in children[:MAX_DIRECTORIES])
    return None


def find_label_files(path: Path, suffixes: set[str], signature: Signature) -> list[Path]:
    """Return every file in `path` with `suffixes` and `signature`, if a first one is found."""
    if not find_first_label_file(path, suffixes, signature):
        return []
    files = map(Path, find_files(path, suffixes)) if path.is_dir() else [path]
    return [file for file in files if file.is_file() and signature(read_header(file))]


def _was_converted(file: Path) -> bool:
    """Return whether one image's label `file` has a Pascal VOC or YOLO version beside it."""
    is_yolo = file.with_suffix(".txt").is_file() and file.with_name("classes.txt").is_file()
    return is_yolo or "<bndbox" in read_header(file.with_suffix(".xml"))


def list_directory(
    directory: Path, suffixes: set[str], limit: int | None
) -> tuple[list[str], list[str]]:
    """Return the sorted names of the files with `suffixes`, and those of the subdirectories.

    Only the first `limit` entries of `directory` are examined, or all if that is None.
    """
    files, children, endings = [], [], tuple(suffixes)
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in islice(entries, limit):
            if entry.is_dir():
                children.append(entry.name)
            elif entry.name.lower().endswith(endings) and entry.is_file():
                files.append(entry.name)
    return _sort_visible(files), _sort_visible(children)


def _sort_visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))

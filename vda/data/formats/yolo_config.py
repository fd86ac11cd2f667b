"""YOLO dataset configs: Ultralytics' data.yaml and darknet's obj.data, and the paths in them.

A dataset's description file is its config, or else a class file such as classes.txt.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert
from ruamel.yaml.constructor import SafeConstructor

from vda.data.documents import read_nonblank_lines, read_text_prefix, read_yaml
from vda.data.formats.base import get_data_root
from vda.data.formats.class_files import find_class_files, read_class_file, read_class_files
from vda.data.images import find_files
from vda.data.splits import classify_split_names
from vda.errors import UserError, convert_to_user_error

CONFIG_SUFFIXES = {".yaml", ".yml", ".data"}
_STANDARD_STEMS = "data", "dataset", "obj"
_CLASSES_KEY = re.compile(r"^[\"']?(names|nc)[\"']? *[:=]", re.MULTILINE)
_PATH_ENTRY = re.compile(r"^path *: *[\"']?([^\"'#\n]+)", re.MULTILINE)


class _StringConstructor(SafeConstructor):
    """Loads every YAML scalar as a string, since 007 and 1.10 may be class names."""


for _tag in "int", "float", "bool", "timestamp":
    _StringConstructor.add_constructor(
        f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_scalar
    )


class YoloConfig(Struct):
    """The fields of a data.yaml or an obj.data. Its `download` entry is code, and is never read."""

    names: list[str] | dict[int, str] | str | None = None  # a string is a class file's path
    nc: int | None = None  # number of classes
    path: str | None = None  # dataset root
    task: str | None = None
    kpt_shape: list[int] | None = None  # keypoints per row, and values per keypoint
    splits: dict[str, str | list[str] | None] = {}  # the paths under keys such as `train`


def find_description_files(path: Path) -> Sequence[Path | None]:
    """Return the file nearest to the dataset `path` that names its classes.

    The result has several configs if none has a standard name, and is [None] if there is no file.
    """
    for directory in path, path / "labels", *path.parents[:2]:
        config_files = [
            file
            for file in map(Path, find_files(directory, CONFIG_SUFFIXES, deep=False))
            if file.is_file() and _CLASSES_KEY.search(read_text_prefix(file))
            if directory == path or _describes_path(file, path)
        ]
        if config_files:
            standard_files = [file for file in config_files if file.stem in _STANDARD_STEMS]
            return standard_files[:1] or config_files
        if class_files := find_class_files(directory):
            return class_files[:1]
    return [None]


def read_config(file: Path | None) -> YoloConfig:
    """Read the description `file`. The config is empty if that is None or a class file."""
    if file is None or file.suffix.lower() not in CONFIG_SUFFIXES:
        return YoloConfig()
    content: Any
    if file.suffix.lower() == ".data":
        entries = (line.partition("=") for line in read_nonblank_lines(file).values())
        content = {key.strip(): value.strip(' \t"') or None for key, _, value in entries}
        content.pop("eval", None)  # darknet's metric, not a split
    else:
        content = read_yaml(file, _StringConstructor)
    if isinstance(content, dict):
        keys = [key for key in content if isinstance(key, str)]
        # CVAT writes each subset under its name, as in `default: default.txt`.
        subsets = [key for key in keys if content[key] == f"{key}.txt" and key != "names"]
        splits = {key: content[key] for key in (*classify_split_names(keys), *subsets)}
        content = {**content, "splits": splits}
    with convert_to_user_error(file, "cannot read as a YOLO dataset", ValidationError):
        return convert(content, YoloConfig, strict=False, str_keys=True)


def read_class_names(file: Path | None, config: YoloConfig) -> dict[int, str]:
    """Return the class names by number, from `config` or the class files beside its `file`."""
    names = config.names
    if isinstance(names, str) and file:
        names = read_class_file(_resolve_entry(names, file))
    elif not names and file:
        names = read_class_files(file.parent)
    if names and config.nc not in (None, len(names)):
        raise UserError(f"{file}: nc is {config.nc}, but it has {len(names)} names")
    return dict(names.items() if isinstance(names, dict) else enumerate(names or ()))


def read_split_paths(file: Path) -> list[tuple[str, Path]]:
    """Return the split and the image directory or list file of each entry in the config `file`."""
    config = read_config(file)
    split_by_key = classify_split_names(config.splits)
    split_paths = []
    entry_by_path: dict[Path, str] = {}
    for key, entries in config.splits.items():
        for entry in [entries] if isinstance(entries, str) else entries or []:
            path = _resolve_entry(entry, file, config.path)
            first_entry = entry_by_path.setdefault(path, entry)
            if _split_components(first_entry) != _split_components(entry):
                raise UserError(
                    f"{file}: {first_entry!r} and {entry!r} both lead to {path}. Correct them."
                )
            split_paths.append((split_by_key.get(key, key), path))
    return split_paths


def _describes_path(config_file: Path, path: Path) -> bool:
    """Return whether `config_file`, which is above `path`, describes it and not a sibling."""
    if not (match := _PATH_ENTRY.search(read_text_prefix(config_file))):
        return True
    root = Path(os.path.normpath(config_file.parent / match[1].strip()))
    return not os.path.isdir(root) or path.is_relative_to(root)  # noqa: PTH112


def _split_components(entry: str) -> list[str]:
    return [name for name in re.split(r"[/\\]", entry) if name not in ("", ".", "..")]


def _resolve_entry(entry: str, config_file: Path, root: str | None = None) -> Path:
    """Resolve a path in a config that may have been written for another directory or machine.

    Args:
        entry: The path as written. If it does not exist, ever shorter suffixes of it are tried.
        config_file: The config.
        root: The config's `path` value, to which `entry` is relative.

    Returns:
        The first candidate that exists, or else the literal path.
    """
    directory = config_file.parent
    entry, root = entry.replace("\\", "/"), (root or "").replace("\\", "/")
    literal_path = directory / root / entry
    components = _split_components(entry)
    # A suffix must include the component that names the split, or it could lead to another split.
    last_start = max(
        (index for index, name in enumerate(components) if classify_split_names([name])),
        default=len(components) - 1,
    )
    suffix_paths = [directory.joinpath(*components[start:]) for start in range(last_start + 1)]
    if root_components := _split_components(root):
        data_root = get_data_root()  # Ultralytics resolves `path` under its data directory
        candidates = [
            literal_path,
            data_root / root / entry,
            *suffix_paths,
            data_root / root_components[-1] / entry,
            Path(root, entry).absolute(),
        ]
    elif entry.startswith("../") and not root:
        # Roboflow's ../train/images means the directory beside the file, even if one is above it.
        candidates = [*suffix_paths[:1], literal_path, *suffix_paths]
    else:
        candidates = [literal_path, *suffix_paths]
    return Path(os.path.normpath(next(filter(os.path.exists, candidates), literal_path)))

"""Reading a YAML camera list. No error message quotes a value that may be a credential."""

import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError
from ruamel.yaml.constructor import SafeConstructor

from vda.data.camera_names import sanitize_name
from vda.data.classes import deduplicate_classes
from vda.data.documents import read_text_prefix, read_yaml
from vda.data.frames.opening import WEBCAM_PATTERN, locate_input
from vda.data.regions import parse_regions
from vda.data.url_templates import expand_url, expand_variables, insert_credentials
from vda.errors import UserError
from vda.redaction import is_url, register_urls

# The other spellings of each key. Case, spaces, hyphens and underscores are ignored.
CAMERA_KEYS = {
    "name": ("id", "camera_name"),
    "url": ("path", "source", "src", "input", "uri", "file", "video", "stream", "rtsp", "webcam"),
    "classes": ("class", "objects"),
    "frame_rate": ("fps", "max_fps", "max_frame_rate", "rate"),
    "ignored_regions": ("ignore", "ignored", "ignore_regions", "ignored_region", "mask", "masks"),
    "model": (),
    "username": ("user",),
    "password": (),
    "enabled": (),
}
LIST_KEYS = {"cameras": ("camera", "streams", "sources", "inputs", "videos"), "defaults": ()}
# The keys that may stand beside `cameras`, as defaults.
SHARED_KEYS = {key: CAMERA_KEYS[key] for key in CAMERA_KEYS if key not in ("name", "url")}
CREDENTIAL_KEYS = "username", "password"
MIN_FRAME_RATE = 1e-5  # about one frame a day

_DATASET_KEY_PATTERN = re.compile(r"""(^|[{,] *)["']?(train|val|test|names|nc)["']? *:""", re.M)
_LIST_START_PATTERN = re.compile(r"""^["']?cameras["']? *:""", re.MULTILINE | re.IGNORECASE)


class _TextConstructor(SafeConstructor):
    """Keeps scalars as text, so that the name 007 and the password 1e5 are unchanged."""


for _type_name in "bool", "int", "float", "timestamp":
    _TextConstructor.add_constructor(
        f"tag:yaml.org,2002:{_type_name}", SafeConstructor.construct_yaml_str
    )


def read_camera_entries(path: Path, max_count: int) -> list[dict[str, Any]] | None:
    """Return the `Camera` fields of each entry in `path`, or None if it describes a dataset.

    Raises:
        UserError: If the list is invalid, or has no entries or over `max_count`.
    """
    text = read_text_prefix(path)
    if _DATASET_KEY_PATTERN.search(text) and not (
        _LIST_START_PATTERN.search(text) or "://" in text
    ):
        return None
    try:
        content = read_yaml(path, _TextConstructor)
    except UserError as error:
        raise _redact_syntax_error(path, error) from None
    if isinstance(content, dict) and _is_dataset(content):
        return None
    register_urls(content)
    with _prefix_errors(str(path)):
        items, defaults = _split_content(content)
        if len(items) > max_count:
            raise UserError(f"exceeds the limit of {max_count:,} cameras in one run")
        entries = []
        for number, (name, item) in enumerate(items, 1):
            with _prefix_errors(f"camera {number}"):
                settings = _resolve_keys(item if isinstance(item, dict) else {"url": item})
                settings = defaults | ({"name": name} if name else {}) | settings
                if _parse_boolean(settings.get("enabled", "true")):
                    entries.append(_parse_camera(settings, path.parent))
        if not entries:
            raise UserError("has no cameras. Write a line such as `- url: video.mp4` for each.")
    return entries


def _is_dataset(content: Mapping[Any, Any]) -> bool:
    """Return whether `content` is a YOLO data.yaml, whose `download` may be a URL."""
    has_list = any(_find_key(key, LIST_KEYS) for key in content)
    return not has_list and (
        "names" in content or "nc" in content or {"train", "val"} <= {*content}
    )


def _redact_syntax_error(path: Path, error: UserError) -> UserError:
    """Return `error` without the parser's quotations of the file, which may be credentials."""
    cause = error.__context__
    if not isinstance(cause, YAMLError):
        return UserError(str(error))
    mark = getattr(cause, "problem_mark", None)
    location = f"{path}:{mark.line + 1}" if mark else path
    problem = re.split(r"""['"\n]""", getattr(cause, "problem", None) or "")[0]
    problem = problem.strip() if len(problem.split()) > 2 else "invalid syntax"
    return UserError(
        f"{location}: cannot read as YAML: {problem}. Indent with spaces, save as UTF-8, and put "
        "a URL, a password or a ${VARIABLE} in single quotes."
    )


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from None


def _split_content(content: Any) -> tuple[list[tuple[Any, Any]], dict[str, Any]]:
    """Return the (name or None, entry) of each camera in `content`, and the default settings."""
    defaults: dict[str, Any] = {}
    if isinstance(content, dict):
        content = {key: value for key, value in content.items() if not str(key).startswith("x-")}
        if any(_find_key(key, CAMERA_KEYS) == "url" for key in content):
            content = [content]
        elif any(
            _find_key(key, LIST_KEYS) or isinstance(value, list) for key, value in content.items()
        ):
            defaults = _resolve_keys(content, LIST_KEYS | SHARED_KEYS)
            content = defaults.pop("cameras", None)
            with _prefix_errors("defaults"):
                defaults |= _resolve_keys(defaults.pop("defaults", {}), SHARED_KEYS)
    if isinstance(content, dict):
        return list(content.items()), defaults
    if isinstance(content, str):
        raise UserError("expected a list. Start each camera's line with `- `.")
    return [_split_named_item(item) for item in content or ()], defaults


def _split_named_item(item: Any) -> tuple[Any, Any]:
    """Return the name and the settings of a list item `- NAME: {...}`, or (None, `item`)."""
    if isinstance(item, dict) and len(item) == 1:
        [(key, value)] = item.items()
        if isinstance(value, dict) and not _find_key(key, CAMERA_KEYS):
            return key, value
    return None, item


def _find_key(spelling: object, keys: Mapping[str, Sequence[str]]) -> str | None:
    """Return the one of `keys` that `spelling` denotes, if any."""
    normalized = re.sub(r"[\s_-]", "", str(spelling).lower())
    for key, aliases in keys.items():
        if any(normalized == name.replace("_", "") for name in (key, *aliases)):
            return key
    return None


def _resolve_keys(settings: Any, keys: Mapping[str, Sequence[str]] = CAMERA_KEYS) -> dict[str, Any]:
    """Return the non-null `settings` under their standard `keys`."""
    if not isinstance(settings, dict):
        raise UserError("expected `key: value` lines")
    resolved: dict[str, Any] = {}
    for spelling, value in settings.items():
        if (key := _find_key(spelling, keys)) is None:
            raise UserError(_describe_unknown_key(str(spelling), value, keys))
        if key in resolved:
            raise UserError(f"{spelling!r} is a second value for `{key}`")
        if value is not None:
            resolved[key] = value
    return resolved


def _describe_unknown_key(spelling: str, value: Any, keys: Mapping[str, Sequence[str]]) -> str:
    # In `{password: a,b}`, the end of the password is parsed as a key without a value.
    if value is None or not re.fullmatch(r"[A-Za-z_][\w -]{0,39}", spelling):
        return "has text that is not a `key: value` line. Put a URL or a password in single quotes."
    names = {name: key for key, aliases in keys.items() for name in (key, *aliases)}
    if matches := difflib.get_close_matches(spelling.lower(), names, 1):
        return f"unknown key {spelling!r}. Did you mean {names[matches[0]]!r}?"
    return f"unknown key {spelling!r}. The keys are {', '.join(keys)}."


def _parse_camera(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the `Camera` fields for `settings`, whose paths are relative to `directory`."""
    name, model = _get_text(settings, "name"), expand_variables(_get_text(settings, "model"))
    if name and name != sanitize_name(name):
        if is_url(name):
            raise UserError("`name` is a URL. Give it as `url`.")
        raise UserError(
            f"the name {name!r} is not a valid directory name on every system. "
            f"Use one such as {sanitize_name(name)!r}."
        )
    if model and os.path.exists(path := _resolve_path(model, directory)):  # noqa: PTH110
        model = path  # otherwise it is a hub name
    with _prefix_errors("ignored_regions"):
        regions = parse_regions(settings.get("ignored_regions", []))
    return {
        "name": name,
        "input": _parse_input(settings, directory),
        "model": model,
        "classes": _parse_classes(settings.get("classes", [])),
        "frame_rate": _parse_frame_rate(_get_text(settings, "frame_rate")),
        "ignored_regions": regions,
    }


def _get_text(settings: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := settings.get(key, ""), str):
        raise UserError(f"`{key}` must be one value. If it has `: ` or brackets, put it in quotes.")
    return value if key == "password" else value.strip()


def _resolve_path(text: str, directory: Path) -> str:
    """Return `text` relative to `directory`. A list from Windows may have backslashes."""
    path = str(directory / os.path.expanduser(text))  # noqa: PTH111 (it never raises)
    return path if os.path.exists(path) else path.replace("\\", "/")  # noqa: PTH110


def _parse_input(settings: Mapping[str, Any], directory: Path) -> str:
    if not (template := _get_text(settings, "url")):
        raise UserError("has no `url`: a stream's URL, a file's path or a webcam's number")
    input = expand_url(template)
    if "://" in input or is_url(input):
        user, password = (expand_variables(_get_text(settings, key)) for key in CREDENTIAL_KEYS)
        # Credentials that are shared by all cameras leave a URL's own unchanged.
        if (user or password) and "@" not in input:
            input = insert_credentials(input, user, password)
    elif not WEBCAM_PATTERN.fullmatch(input):
        input = _resolve_path(input, directory)
        if not any(map(os.path.exists, (input, input.partition("?")[0]))):
            # A variable's value is not shown, nor is text that may be a mistyped URL.
            shown = "`url`" if re.search("[@?=]", template) else _resolve_path(template, directory)
            raise UserError(f"{shown}: no such file, and not an rtsp:// or http:// URL")
    locate_input(input)
    return input


def _parse_classes(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError("`classes` must be a list of names, such as [person, car]")
    return deduplicate_classes(filter(None, map(str.strip, names)))


def _parse_frame_rate(text: str) -> float | None:
    if not text:
        return None
    try:
        numerator, _, denominator = text.lower().removesuffix("fps").partition("/")
        frame_rate = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        frame_rate = math.nan
    if not MIN_FRAME_RATE <= frame_rate < math.inf:
        raise UserError(f"`frame_rate` must be a number above 0, such as 5 or 0.5, not {text!r}")
    return frame_rate


def _parse_boolean(value: Any) -> bool:
    if (text := str(value).lower()) not in ("true", "yes", "on", "false", "no", "off"):
        raise UserError("`enabled` must be true or false")
    return text in ("true", "yes", "on")

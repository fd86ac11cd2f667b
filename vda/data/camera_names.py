"""Names of cameras, which are directory names on every operating system."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from vda.data.frames.opening import locate_input
from vda.data.frames.urls import parse_url
from vda.errors import UserError
from vda.redaction import MASK

MAX_NAME_BYTES = 120
MAX_DERIVED_NAME_BYTES = 110  # leaves space for a suffix that makes the name unique
MAX_PARENT_COUNT = 3  # of the directory names that may distinguish equal stems

# Control characters, undecodable bytes, and the characters that Windows forbids.
_FORBIDDEN_PATTERN = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff<>:"/\\|?*]+')
_WINDOWS_DEVICE_PATTERN = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?= *(\.|$))", re.IGNORECASE)


def sanitize_name(text: str, max_bytes: int = MAX_NAME_BYTES) -> str:
    """Return `text` as a visible, portable directory name of at most `max_bytes` in UTF-8."""
    name = _FORBIDDEN_PATTERN.sub("_", text).encode()[:max_bytes].decode(errors="ignore")
    return _WINDOWS_DEVICE_PATTERN.sub(r"\1_", name.strip(". ")) or "camera"


def assign_camera_names(cameras: Sequence[tuple[str, str]]) -> list[str]:
    """Return a name for each (name, input) of `cameras`, derived from the input if it is "".

    The names are unique ignoring case. They depend on the order of `cameras` only where
    nothing else distinguishes two inputs.

    Raises:
        UserError: If two given names are equal.
    """
    names = [name for name, _ in cameras]
    used_keys: set[str] = set()
    for name in filter(None, names):
        if _normalize_name(name) in used_keys:
            raise UserError(f"Two cameras have the name {name!r}, ignoring case. Rename one.")
        used_keys.add(_normalize_name(name))

    groups: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for index, (name, input) in enumerate(cameras):
        if not name:
            candidates = [
                sanitize_name(text, MAX_DERIVED_NAME_BYTES) for text in _derive_names(input)
            ]
            groups[_normalize_name(candidates[0])][index] = candidates
    # Unique stems are assigned first, so that no longer name takes one.
    for group in sorted(groups.values(), key=len):
        alternatives = list(zip(*group.values(), strict=False))
        best = max(alternatives, key=lambda row: len(set(map(_normalize_name, row)) - used_keys))
        for index, name in zip(group, best, strict=True):
            numbered_names = (f"{name}-{number}" for number in itertools.count(2))
            names[index] = next(
                candidate
                for candidate in itertools.chain([name], numbered_names)
                if _normalize_name(candidate) not in used_keys
            )
            used_keys.add(_normalize_name(names[index]))
    return names


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def _derive_names(input: str) -> list[str]:
    """Return names for `input`, from the preferred one to the most specific."""
    if url := parse_url(input):
        address = url.redacted.partition("://")[2].removeprefix(f"{MASK}@")
        name = "-".join(re.findall(r"[\w.]+", address))
        # The redacted part may be all that distinguishes two cameras.
        return [f"{name}-{url.identity}" if MASK in address else name]
    if (location := locate_input(input)) is None:
        return [f"webcam-{input.removeprefix('/dev/video')}"]
    path = Path(os.path.abspath(location.path))  # noqa: PTH100 (resolve() would follow links)
    stem, extension = (path.name, "") if path.is_dir() else (path.stem, path.suffix[1:])
    parents = path.parent.parts[1:]
    prefixes = [(), *(parents[-count:] for count in range(1, MAX_PARENT_COUNT + 1))]
    return [
        "-".join(filter(None, (*prefix, stem, suffix)))
        for suffix in ("", extension)
        for prefix in prefixes
    ]

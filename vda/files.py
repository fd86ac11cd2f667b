"""Atomic file writes, so that a crash leaves the old file or the new one, and cache paths."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vda.errors import UserError, convert_to_user_error
from vda.outputs import PARTIAL_SUFFIX, register_writes, remove_path


@contextmanager
def write_atomically(path: Path, merge: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    Args:
        path: The destination file or directory. Its parents are created.
        merge: If `path` is an existing directory, move the new files into it one by one, and keep
            its other files.
    """
    absolute_path = path.absolute()
    writer_id = threading.get_native_id()  # unique among the threads of all processes
    temporary_path = absolute_path.with_name(f".{absolute_path.name}.{writer_id}{PARTIAL_SUFFIX}")
    with convert_to_user_error(path, "cannot write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_path(temporary_path)
        try:
            yield temporary_path
            # Reverse name order moves a model's weights before the JSON that refers to them.
            files = sorted(
                filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]), reverse=True
            )
            destinations = [path / file.relative_to(temporary_path) for file in files]
            for file in filter(Path.is_file, [temporary_path, *temporary_path.glob("*")]):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            register_writes(destinations)
            if merge and path.is_dir():
                for file, destination in zip(files, destinations, strict=True):
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(destination)
            else:
                temporary_path.replace(path)
        except UserError as error:
            # Report the destination, since the user does not know the temporary name.
            error.args = (str(error).replace(str(temporary_path), str(path)),)
            raise
        finally:
            remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8. Undecodable file names in it are preserved."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    """Write `content` to `path` atomically, as JSON with `indent`. NaN raises a ValueError."""
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def get_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/vda`, or `~/.cache/vda` if the variable is not set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vda"


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits of a hash of `repr(values)`, for use as a cache key."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

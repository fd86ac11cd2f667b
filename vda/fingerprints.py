"""Digests of content, which decide whether a result or a cache may be reused."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from vda.errors import convert_to_user_error
from vda.files import compute_digest
from vda.redaction import redact_text
from vda.threads import map_in_threads

MODEL_SUFFIXES = {".bin", ".json", ".pth", ".safetensors"}

# Studies hash the same images for every run. Any write to a file changes its ctime.
_digests_by_status: dict[tuple[object, ...], str] = {}
TIMESTAMP_RESOLUTION = 2.0  # seconds, on FAT; a file written more recently is hashed again


def compute_file_digest(path: str | Path) -> str:
    """Return a hexadecimal digest of the bytes of the file at `path`."""
    with convert_to_user_error(path, "cannot read"), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        status = os.fstat(file.fileno())
        key = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if key in _digests_by_status:
            return _digests_by_status[key]
        file_digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if time.time() > status.st_ctime + TIMESTAMP_RESOLUTION:
        _digests_by_status[key] = file_digest
    return file_digest


def compute_file_digests(paths: Iterable[str | Path]) -> list[str]:
    """Return `compute_file_digest` of each of `paths`, computed in threads."""
    return map_in_threads(compute_file_digest, list(paths))


def compute_content_digest(paths: Iterable[str | Path]) -> str:
    """Return one digest of the bytes of `paths`, in order. File names do not affect it."""
    return compute_digest(compute_file_digests(paths))


def list_model_files(name: str | Path) -> list[Path]:
    """Return the files of `name`: a model file, model directory or run. A hub model has none."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (unlike a Path, these never raise)
    if not name or not os.path.isdir(path):  # noqa: PTH112
        return [path] if os.path.isfile(path) else []  # noqa: PTH113
    directory = path / "model" if (path / "model").is_dir() else path
    return sorted(file for file in directory.glob("[!.]*") if file.suffix in MODEL_SUFFIXES)


def compute_model_digest(*names: str | Path) -> str:
    """Return one digest of the models in `names`. A remote model contributes only its name."""
    files_by_name = {str(name): list_model_files(name) for name in names if name}
    return compute_digest(
        [compute_file_digests(files) or redact_text(name) for name, files in files_by_name.items()]
    )

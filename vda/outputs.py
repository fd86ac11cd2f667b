"""The manifest of an output directory: vda removes or replaces only the files that it lists.

While a directory is locked, `vda.files.write_atomically` and `RowWriter` record writes below it.
Any thread may write there.
"""

import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import msgspec
from filelock import FileLock, Timeout

from vda.errors import UserError, convert_to_user_error, refuse_url

MANIFEST_NAME = ".vda-outputs.json"
LOCK_NAME = ".vda.lock"
PARTIAL_SUFFIX = ".vda-partial"
# A signature covers a file's size and this many leading bytes, so huge files are checked quickly.
SIGNATURE_BYTES = 64 * 2**20
# A bzip2 file ends with a checksum of its content, so its signature covers only trailing bytes.
BZIP2_SIGNATURE_BYTES = 64

# Signatures by relative POSIX path. None marks a file that a run may still modify.
Manifest = dict[str, str | None]

_locked_directories: dict[Path, "OutputDirectory"] = {}
# A mutex for each directory's manifest. It is not an attribute, so that directories can be pickled.
_manifest_mutexes: dict[Path, "threading.RLock"] = {}


class OutputDirectory:
    """A directory that may hold the user's files beside a command's outputs.

    An output is a file that the manifest lists and that has not changed since vda wrote it.

    Args:
        path: The directory, which need not exist.
        inputs: Files and directories that the command reads. They are never removed or replaced.
    """

    option_name = "--output"  # the flag or config key that sets `path`, for messages

    def __init__(self, path: str | Path, inputs: Iterable[str | Path] = ()) -> None:
        refuse_url(path, f"a local directory as {self.option_name}")
        self.path = Path(path).expanduser()
        self._absolute_path = _normalize_path(self.path)
        self._inputs = {os.path.realpath(os.path.expanduser(name)) for name in inputs if name}  # noqa: PTH111
        self._locked_manifest: Manifest | None = None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock and record writes. A killed run's partial files are deleted."""
        file_lock = FileLock(self.path / LOCK_NAME, blocking=False, thread_local=False)
        with convert_to_user_error(self.path, "cannot write"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                file_lock.acquire()
            except Timeout:
                raise UserError(f"{self.path} is in use by another run") from None
        try:
            self._locked_manifest = manifest = self._read_manifest()
            _locked_directories[self._absolute_path] = self
            try:
                for parent in {PurePosixPath(name).parent for name in (MANIFEST_NAME, *manifest)}:
                    for partial_path in (self.path / parent).glob(f".*{PARTIAL_SUFFIX}"):
                        remove_path(partial_path)
                yield
            finally:
                del _locked_directories[self._absolute_path]
                # On a full disk, unsigned entries stay valid.
                with self._get_mutex(), suppress(UserError, OSError):
                    self._sign_outputs()
        finally:
            self._locked_manifest = None
            file_lock.release()

    def open_subdirectory(self, path: Path) -> "OutputDirectory":
        """Return the directory at `path`, which has its own manifest, with the same inputs."""
        directory = OutputDirectory(path)
        directory._inputs = self._inputs
        return directory

    def list_outputs(self, *paths: Path) -> list[Path]:
        """Return the outputs at or below any of `paths`."""
        prefixes = {self._get_relative_name(path) for path in paths}
        return [
            self.path / name
            for name, signature in self._read_manifest().copy().items()
            if not prefixes.isdisjoint(_list_ancestors(name))
            and _has_signature(self.path / name, signature)
        ]

    def check_writable(self, *files: Path) -> None:
        """Raise a UserError if writing any of `files` would replace an input or a user's file."""
        with self._get_mutex():
            manifest = self._read_manifest().copy()
            existing_files = list(filter(os.path.lexists, files))
        for file in existing_files:
            self._check_not_input(file)
            name = self._get_relative_name(file)
            if name not in manifest:
                cause = "vda has no record of writing it"
            elif not _has_signature(file, manifest[name]):
                cause = "it has changed since vda wrote it"
            else:
                continue
            raise UserError(
                f"{file} already exists and {cause}, so even --overwrite does not replace it. "
                f"Move or delete it, or choose another {self.option_name}."
            )

    def check_removable(self, *paths: Path) -> None:
        """Raise a UserError if an output at or below any of `paths` is also an input."""
        for file in self.list_outputs(*paths):
            self._check_not_input(file)

    def check_replaceable(
        self, files: Sequence[Path], overwrite: bool, stale_paths: Sequence[Path] = ()
    ) -> None:
        """Check that a command may write `files` and remove the outputs in `stale_paths`.

        Without `overwrite`, any earlier output in either is refused.
        """
        self.check_writable(*files)
        self.check_removable(*stale_paths)
        if not overwrite and (earlier_outputs := self.list_outputs(*files, *stale_paths)):
            raise UserError(
                f"{earlier_outputs[0]} already exists. "
                f"Choose another {self.option_name}, or pass --overwrite."
            )

    def remove(self, *paths: Path) -> None:
        """Delete the outputs at or below `paths`, and the directories that this leaves empty."""
        with self._get_mutex():
            self._remove_files(self.list_outputs(*paths))

    def _remove_files(self, files: Sequence[Path]) -> None:
        for file in files:
            self._check_not_input(file)
        manifest = self._read_manifest()
        with convert_to_user_error(self.path, "cannot remove an earlier result"):
            for file in files:
                file.unlink()
                name = self._get_relative_name(file)
                del manifest[name]
                with suppress(OSError):  # raised by the first directory that is not empty
                    for parent in PurePosixPath(name).parents[:-1]:
                        (self.path / parent).rmdir()
        if files:
            self._write_manifest(manifest)

    def delete(self) -> None:
        """Remove every output, and then the directory itself unless other files remain in it."""
        if not self.path.is_dir():
            return
        with self.lock():
            self.remove(self.path)
        for name in MANIFEST_NAME, LOCK_NAME:
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def record(self, *files: Path) -> None:
        """Add `files` to the manifest unconditionally. Signatures are computed on unlocking."""
        names = [self._get_relative_name(file) for file in files]
        with self._get_mutex():
            manifest = self._read_manifest()
            if any(manifest.get(name, "") is not None for name in names):
                self._write_manifest(manifest | dict.fromkeys(names))
                manifest.update(dict.fromkeys(names))

    def is_recorded(self, file: Path) -> bool:
        """Return whether vda wrote `file`, even if it has changed since."""
        return self._get_relative_name(file) in self._read_manifest()

    def infer_manifest(self) -> Manifest:
        """Return the manifest of a directory that has no manifest file."""
        return {}

    def _get_mutex(self) -> "threading.RLock":
        return _manifest_mutexes.setdefault(self._absolute_path, threading.RLock())

    def _get_relative_name(self, path: Path) -> str:
        return _normalize_path(path).relative_to(self._absolute_path).as_posix()

    def _check_not_input(self, file: Path) -> None:
        # An input directory protects the files in it, unless it contains the whole output.
        names = PurePosixPath(self._get_relative_name(file))
        for name in (names, *names.parents[:-1]) if self._inputs else ():
            if os.path.realpath(self.path / name) in self._inputs:
                raise UserError(
                    f"This run would replace its own input, {self.path / name}. "
                    f"Copy the input elsewhere, or choose another {self.option_name}."
                )

    def _read_manifest(self) -> Manifest:
        if self._locked_manifest is not None:
            return self._locked_manifest
        file = self.path / MANIFEST_NAME
        if not file.is_file():
            return self.infer_manifest()
        with convert_to_user_error(
            file, "cannot read the list of outputs", ValueError, msgspec.ValidationError
        ):
            manifest = msgspec.convert(json.loads(file.read_bytes()), Manifest)
        # An untrusted manifest must not be able to name files outside its directory.
        return {
            name: signature
            for name, signature in manifest.items()
            if _normalize_path(self.path / name).is_relative_to(self._absolute_path)
        }

    def _write_manifest(self, manifest: Manifest) -> None:
        partial_path = self.path / f"{MANIFEST_NAME}{PARTIAL_SUFFIX}"
        with convert_to_user_error(self.path, "cannot write"):
            try:
                with partial_path.open("w", encoding="ascii") as file:
                    file.write(json.dumps(manifest, separators=(",\n", ": "), sort_keys=True))
                    file.flush()
                    os.fsync(file.fileno())
                partial_path.replace(self.path / MANIFEST_NAME)
            finally:
                partial_path.unlink(missing_ok=True)

    def _sign_outputs(self) -> None:
        manifest = self._read_manifest()
        if None in manifest.values():
            files = {name: self.path / name for name in manifest}
            self._write_manifest(
                {
                    name: manifest[name] or _compute_signature(file)
                    for name, file in files.items()
                    if file.is_file()
                }
            )


def find_locked_directory(path: Path) -> OutputDirectory | None:
    """Return the innermost ancestor of `path` that this process has locked, if any."""
    return next(filter(None, map(_locked_directories.get, _normalize_path(path).parents)), None)


def register_writes(files: Sequence[Path]) -> None:
    """Check and record `files` just before they are written, if they are in a locked directory."""
    if files and (directory := find_locked_directory(files[0])):
        with directory._get_mutex():
            directory.check_writable(*files)
            directory.record(*files)


def remove_outputs(files: Sequence[Path]) -> None:
    """Delete `files`. In a locked directory, raise a UserError unless all are its outputs."""
    if files and (directory := find_locked_directory(files[0])):
        directory.check_writable(*files)
        directory.remove(*files)
        return
    for file in files:
        with convert_to_user_error(file, "cannot remove"):
            file.unlink(missing_ok=True)


def check_output_file(file: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Check a `file` that the user names as the output: `overwrite` replaces any but an input."""
    refuse_url(file, "a local file as --output")
    if not file.exists():
        return
    for name in filter(os.path.exists, map(os.path.expanduser, inputs)):
        if file.samefile(name):
            raise UserError(f"{file} is an input, so it is not replaced. Choose another --output.")
    if not overwrite:
        raise UserError(f"{file} already exists. Choose another --output, or pass --overwrite.")


def remove_path(path: Path) -> None:
    """Delete the temporary file or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _normalize_path(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links)


def _list_ancestors(name: str) -> list[str]:
    """Return the relative POSIX path `name`, each of its parents, and "."."""
    parts = name.split("/")
    return [".", *("/".join(parts[: count + 1]) for count in range(len(parts)))]


def _has_signature(file: Path, signature: str | None) -> bool:
    return file.is_file() and (signature is None or signature == _compute_signature(file))


def _compute_signature(file: Path) -> str:
    with convert_to_user_error(file, "cannot read"), file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        if file.suffix == ".bz2":
            stream.seek(max(0, size - BZIP2_SIGNATURE_BYTES))
        return f"{size}:{hashlib.sha256(stream.read(min(size, SIGNATURE_BYTES))).hexdigest()[:16]}"

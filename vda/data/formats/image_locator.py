"""Resolving image paths that were written on another computer to local files."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

from vda.data.formats.discovery import get_split
from vda.data.images import IMAGE_SUFFIXES, find_files
from vda.errors import UserError

# Label Studio prefixes an upload with 8 hexadecimal digits and "-", and a download with 8 and "__".
UPLOAD_PREFIX = re.compile(r"^(?:[0-9a-f]{8}(?:-|__))+")
_LABEL_DIRECTORIES = "annotations", "annotation", "labels", "export", "exports", "json"


def split_path(path: str) -> list[str]:
    """Return the components of a POSIX or Windows `path`, without "." and ".."."""
    return [name for name in path.replace("\\", "/").split("/") if name not in ("", ".", "..")]


def remove_image_suffix(name: str) -> str:
    """Return `name` without its suffix, if that is in IMAGE_SUFFIXES."""
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in IMAGE_SUFFIXES else name


def get_dataset_root(label_directory: Path) -> Path:
    """Return the directory that contains the images of the label files in `label_directory`."""
    directory = label_directory.parent if get_split([label_directory.name]) else label_directory
    return directory.parent if directory.name.lower() in _LABEL_DIRECTORIES else label_directory


class ImageLocator:
    """The images below a directory, indexed by name.

    Args:
        label_directory: the label files' directory. The search covers its dataset's root,
            or else an `images` directory beside that.
        split: the labels' split. Images in another split's directory never match.
        other_subsets: the names of further directories whose images never match.
    """

    def __init__(
        self, label_directory: Path, split: str | None = None, other_subsets: Collection[str] = ()
    ) -> None:
        self.root = get_dataset_root(label_directory)
        self.files = find_files(self.root, IMAGE_SUFFIXES)
        if not self.files and (files := find_files(self.root.parent / "images", IMAGE_SUFFIXES)):
            self.root, self.files = self.root.parent, files
        if not split and self.root != label_directory:
            split = get_split([label_directory.name])
        self._split = get_split([split]) or split.casefold() if split else None
        self._other_subsets = {name.casefold() for name in other_subsets}
        self._prefix_length = len(self.root.as_posix().rstrip("/")) + 1
        self._files_by_key: dict[str, list[str]] = {}
        for file in self.files:
            key = _normalize_name(UPLOAD_PREFIX.sub("", file.rpartition("/")[2]))
            self._files_by_key.setdefault(key, []).append(file)

    def find_image(self, path: str, known_directories: Collection[str] = ()) -> str | None:
        """Return the local file for `path`, or None if there is none.

        Args:
            path: as a label file states it, with or without a suffix.
            known_directories: the directory names that other paths in the label file end in. An
                image in one of those matches only if `path` names that directory too.

        Raises:
            UserError: if several files match equally well.
        """
        *directories, name = split_path(path) or [""]
        candidates = self._files_by_key.get(_normalize_name(UPLOAD_PREFIX.sub("", name)), ())
        ranks = {
            file: rank
            for file in candidates
            if (rank := self._rank_file(file, directories, name, known_directories))
        }
        best_rank = max(ranks.values(), default=None)
        best = [file for file, rank in ranks.items() if rank == best_rank]
        if len(best) > 1:
            raise UserError(f"the image {name!r} is ambiguous: it could be {best[0]} or {best[1]}")
        return best[0] if best else None

    def find_unreferenced(self, referenced: Iterable[str]) -> list[str]:
        """Return the other images in the directories of the `referenced` files."""
        files = set(referenced)
        directories = {file.rpartition("/")[0] for file in files}
        return [
            file
            for file in self.files
            if file not in files and file.rpartition("/")[0] in directories
        ]

    def _rank_file(
        self, file: str, directories: list[str], name: str, known_directories: Collection[str]
    ) -> tuple[int, ...] | None:
        """Return how well `file` matches, higher being better, or None if it is another image."""
        *local_directories, local_name = file[self._prefix_length :].split("/")
        depth = 0
        for local, stated in zip(local_directories[::-1], directories[::-1], strict=False):
            if local.casefold() != stated.casefold():
                break
            depth += 1
        if not depth and local_directories and local_directories[-1] in known_directories:
            return None
        if name != local_name and not _is_same_upload(name, local_name):
            return None
        unmatched = [text.casefold() for text in local_directories[: -depth or None]]
        local_split = get_split(unmatched)
        if self._split and local_split and local_split != self._split:
            return None
        if self._split not in unmatched and self._other_subsets.intersection(unmatched):
            return None
        in_split = bool(self._split) and self._split in (local_split, *unmatched)
        is_standard = all(
            directory in ("images", self._split) or get_split([directory])
            for directory in unmatched
        )
        same_stem = remove_image_suffix(name) == remove_image_suffix(local_name)
        return depth, in_split, same_stem, name == local_name, is_standard


def _is_same_upload(name: str, local_name: str) -> bool:
    """Return whether two names with one index key differ only as Label Studio's copies do."""
    local_key = _normalize_name(re.sub("^[0-9a-f]{8}__", "", local_name))
    return local_key in (_normalize_name(name), _normalize_name(UPLOAD_PREFIX.sub("", name)))


def _normalize_name(name: str) -> str:
    """Label Studio replaces the spaces in an uploaded file's name and removes its punctuation."""
    stem = unicodedata.normalize("NFC", remove_image_suffix(name))
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_")).casefold()

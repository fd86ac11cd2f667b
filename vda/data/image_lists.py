"""List files, such as VOC's ImageSets, whose lines name images by stem, file name or path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.documents import read_nonblank_lines
from vda.data.images import IMAGE_SUFFIXES
from vda.errors import UserError

_SEPARATOR = re.compile(r"[/\\]")


def find_voc_roots(path: Path) -> list[Path]:
    """Return the directories below `path`, such as VOCdevkit/VOC2007, that each hold one year."""
    patterns = "VOC*/", "VOC*/VOC*/", "VOC*/VOCdevkit/VOC*/"
    directories = {directory for pattern in patterns for directory in path.glob(pattern)}
    markers = "Annotations", "JPEGImages"
    return sorted(root for root in directories if any((root / name).is_dir() for name in markers))


class ImageIndex:
    """Looks up list lines among `files`, or among those below `root` if that is given."""

    def __init__(self, files: Sequence[str], root: Path | None = None) -> None:
        prefix = f"{root.as_posix()}/" if root else ""
        self._files = files
        self.indices = [index for index, file in enumerate(files) if file.startswith(prefix)]
        self._indices_by_stem = defaultdict(list)
        for index in self.indices:
            self._indices_by_stem[_split_path(files[index].rpartition("/")[2])[-1]].append(index)

    def match_all(self, path: Path) -> NDArray[np.bool_]:
        """Return a mask over `files` of the images in a list, each line of which must name one."""
        mask = np.zeros(len(self._files), bool)
        for number, line in read_nonblank_lines(path).items():
            if len(indices := self._find_indices(line)) != 1:
                amount = f"{len(indices)} images" if indices else "no image"
                raise UserError(f"{path}:{number}: {line!r} names {amount} of the dataset")
            mask[indices[0]] = True
        return mask

    def match_known(self, path: Path) -> NDArray[np.bool_]:
        """As `match_all`, but a line may name any number of images, and have further fields."""
        mask = np.zeros(len(self._files), bool)
        for line in read_nonblank_lines(path).values():
            for index in self._find_indices(line) or self._find_indices(line.split()[0]):
                mask[index] = True
        return mask

    def _find_indices(self, line: str) -> list[int]:
        components = _split_path(line)
        indices = self._indices_by_stem.get(components[-1], [])
        for depth in range(2, len(components) + 1):  # directories count only for a repeated stem
            if len(indices) > 1:
                tail = components[-depth:]
                indices = [i for i in indices if _split_path(self._files[i])[-depth:] == tail]
        return indices


def _split_path(file: str) -> list[str]:
    stem, dot, suffix = file.rpartition(".")
    return _SEPARATOR.split(stem if (dot + suffix).lower() in IMAGE_SUFFIXES else file)

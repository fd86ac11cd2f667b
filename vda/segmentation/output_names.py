"""The names of the masks that are written for a list of images."""

import os
from collections.abc import Sequence
from pathlib import Path


def list_output_names(files: Sequence[str]) -> list[str]:
    """Return a distinct relative path without a suffix for each of the distinct `files`.

    It is the stem. If stems repeat, it includes the directories below the files' common parent,
    and if those repeat too, the image's suffix.
    """
    paths = [Path(file).absolute() for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    relative_paths = [path.relative_to(root) for path in paths]
    for names in (
        [path.stem for path in paths],
        [path.with_suffix("").as_posix() for path in relative_paths],
    ):
        if len({name.casefold() for name in names}) == len(names):  # a file system may ignore case
            return names
    return [path.as_posix() for path in relative_paths]

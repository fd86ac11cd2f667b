"""Resolution of a command's arguments to local paths, which its outputs must not overwrite."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import parse_qsl

from vda.data.formats.base import get_data_root


def resolve_input_paths(names: Iterable[str | Path]) -> list[Path]:
    """Return every existing path that `names` may refer to, with those in `?key=path` selections.

    Names that are not paths, such as URLs and hub models, contribute nothing.
    """
    paths = []
    for name in map(str, filter(None, names)):
        path_text, _, query = name.partition("?")
        for directory in Path(), get_data_root():
            path = directory / os.path.expanduser(path_text)  # noqa: PTH111 (it never raises)
            paths += [directory / name, path]
            for _, value in parse_qsl(query):
                paths += [Path(value), path / value, path.parent / value]
    return list(filter(os.path.exists, paths))

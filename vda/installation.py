"""The command that installs one of vda's optional extras."""

import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


def format_install_command(extra: str) -> str:
    """Return the pip command for `extra`. It names the project's path, since vda is not on PyPI."""
    source_directory = Path(__file__).parents[1]
    if (source_directory / "pyproject.toml").is_file():
        return f'pip install --editable "{source_directory}[{extra}]"'
    location = "PATH_TO_VDA"
    # pip records the directory or wheel that it installed from.
    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("vda").read_text("direct_url.json") or "")
        if (url := urlsplit(origin["url"])).scheme == "file":
            location = url2pathname(url.path)
    return f'pip install "{location}[{extra}]"'

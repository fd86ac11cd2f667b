"""The location of detections or tracks that a command reads."""

import os
from pathlib import Path

from vda.data.formats import Location, locate_dataset
from vda.data.segments import list_segments


def locate_results(name: str | Path) -> Location:
    """Return the location of detections or tracks, which may consist only of segments."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (it never raises)
    if os.path.isdir(path.parent) and list_segments(path):  # noqa: PTH112
        return Location(path)
    return locate_dataset(name, in_config=False)

"""Write the report.html and metrics.json that summarise a run on several cameras."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from vda.files import write_json
from vda.redaction import redact_values
from vda.reporting.report import write_page


class Column(NamedTuple):
    """A column of the summary's table. It is omitted if no camera has a value for it."""

    title: str
    keys: tuple[str, ...]  # the path to the value in a camera's metrics
    format_spec: str = ""
    scale: float = 1


COLUMNS = (
    Column("state", ("state",)),
    Column("frames", ("frames",), ","),
    Column("dropped", ("dropped",), ","),
    Column("detections", ("detections",), ","),
    Column("frames per second", ("frame_rate",), ".1f"),
    Column("p95 latency, ms", ("latency_p95",), ",.0f", scale=1000),
    Column("agreement, original", ("agreement", "original"), ".1f"),
    Column("agreement, adapted", ("agreement", "adapted"), ".1f"),
    Column("AP50, original", ("labelled", "original", "AP50"), ".1f"),
    Column("AP50, adapted", ("labelled", "adapted", "AP50"), ".1f"),
    Column("score threshold", ("score_threshold",), "g"),
)


def write_summary(
    directory: Path, command: str, cameras: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Write report.html and metrics.json to `directory`, and return the content of the latter.

    Args:
        directory: The run's output directory, which contains `cameras/`.
        command: The name of the command, such as "stream".
        cameras: By name, the content of each camera's metrics.json. Any key may be missing. A
            camera that has failed has an `error`.
    """
    # Names are not redacted, since they are also the names of directories.
    metrics = {
        "command": command,
        "cameras": {name: redact_values(values) for name, values in cameras.items()},
    }
    columns = {
        column.title: {name: _format_cell(values, column) for name, values in cameras.items()}
        for column in COLUMNS
    }
    write_page(
        directory / "report.html",
        "summary.html.jinja",
        metrics=metrics,
        columns={title: cells for title, cells in columns.items() if any(cells.values())},
        links={
            name: f"cameras/{quote(os.fsencode(name), safe='')}/report.html"
            for name in cameras
            if (directory / "cameras" / name / "report.html").is_file()
        },
        settings="",
    )
    write_json(directory / "metrics.json", metrics)
    return metrics


def _format_cell(metrics: Mapping[str, Any], column: Column) -> str:
    """Return the value of `column` in one camera's `metrics` as text, or "" if it has none."""
    value: Any = metrics
    for key in column.keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    if isinstance(value, int | float):
        return format(value * column.scale, column.format_spec)
    return value if isinstance(value, str) else ""

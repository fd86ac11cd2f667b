"""Render self-contained HTML pages from the Jinja templates, and a training run's report."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vda.data.images import ImageArray, encode_jpeg
from vda.evaluation.average_precision import METRICS, build_table_rows
from vda.evaluation.label_free import CONFIDENT_SCORE
from vda.files import write_text
from vda.redaction import redact_text

JPEG_QUALITY = 85


def write_report(
    path: Path,
    metrics: Mapping[str, Any],
    history: list[dict[str, float]],
    images: Mapping[str, Mapping[str, ImageArray]],
    settings: str,
    metric_names: Sequence[str] = ("coco",),
) -> None:
    """Write the report of a detection training or evaluation run.

    Args:
        path: The HTML file to write.
        metrics: The content of metrics.json.
        history: The logged scalars, one dict with a `step` per log entry. It may be empty.
        images: For each test dataset's name, the result of `draw_sample_images`.
        settings: The config, as YAML.
        metric_names: The keys of METRICS that `metrics` was computed with.
    """
    write_page(
        path,
        "report.html.jinja",
        metrics=metrics,
        curves=plot_training_curves(history) if history else None,
        images=images,
        settings=settings,
        metric_descriptions=[METRICS[name].description for name in metric_names],
    )


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render a template to an HTML file, with images embedded and credentials redacted.

    Args:
        path: The HTML file to write.
        template: The file name of a template in this package.
        **values: The template's variables. Every template needs `metrics` and `settings`.
    """
    page = _create_environment().get_template(template)
    write_text(path, page.render(confident_score=CONFIDENT_SCORE, **values))


@cache  # it keeps the compiled templates
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vda.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_redact_expression,
    )
    environment.filters["jpeg"] = _encode_jpeg_url
    environment.filters["svg"] = _encode_svg_url
    environment.filters["file_name"] = lambda file: Path(file).name
    environment.filters["table_rows"] = build_table_rows
    environment.filters["utc"] = lambda seconds: (
        f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
    )
    return environment


def create_subplots(
    titles: Sequence[str], columns: int = 3, size: tuple[float, float] = (4.2, 3)
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of subplots.

    Args:
        titles: The title of each subplot.
        columns: The maximum number of subplots per row.
        size: The width and height of one subplot, in inches.

    Returns:
        The figure, and one Axes per title.
    """
    columns = min(columns, len(titles))
    row_count = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * row_count), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(row_count, columns, number, title=escape_mathtext(title))
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def escape_mathtext(text: str) -> str:
    """Escape the dollar signs in `text`, which matplotlib would parse as TeX delimiters."""
    return text.replace("$", r"\$")


def _redact_expression(value: object) -> object:
    """Redact a template expression before it is escaped. Embedded images are not scanned."""
    if not isinstance(value, str | Path) or str(value).startswith("data:image/"):
        return value
    redacted = redact_text(str(value))
    return value if redacted == str(value) else redacted


def plot_training_curves(history: list[dict[str, float]]) -> Figure:
    """Plot one panel for the supervised losses, one per method's losses and one per statistic."""
    keys_by_panel: dict[str, dict[str, str]] = {}  # title -> curve label -> key in `history`
    for key in dict.fromkeys(key for entry in history for key in entry):
        if key in ("step", "loss/total"):
            continue
        prefix, _, label = key.rpartition("/")
        title = label
        if key.startswith("loss/"):  # loss/NAME or loss/METHOD/NAME
            method_name = prefix.removeprefix("loss").strip("/")
            title = f"{method_name or 'source'} losses"
        keys_by_panel.setdefault(title, {})[label] = key

    figure, subplots = create_subplots([title.replace("_", " ") for title in keys_by_panel])
    _set_fixed_margins(figure)
    for axes, key_by_label in zip(subplots, keys_by_panel.values(), strict=True):
        axes.set_xlabel("step")
        axes.locator_params(nbins=5)  # more labels of five digits would overlap
        for label, key in key_by_label.items():
            points = [(entry["step"], entry[key]) for entry in history if key in entry]
            axes.plot(*zip(*points, strict=True), "." if len(points) == 1 else "-", label=label)
        axes.set_ylim(0, 1.3 * axes.get_ylim()[1])  # headroom for the legend
        if len(key_by_label) > 1:
            axes.legend(frameon=False, ncols=2, loc="upper right")
    return figure


def _set_fixed_margins(figure: Figure) -> None:
    """Replace the constrained layout, which draws the figure twice more to measure its labels."""
    width, height = figure.get_size_inches()
    figure.set_layout_engine(None)
    figure.subplots_adjust(
        0.7 / width, 0.5 / height, 1 - 0.15 / width, 1 - 0.3 / height, wspace=0.22, hspace=0.4
    )


def _encode_jpeg_url(image: ImageArray) -> str:
    return _encode_data_url("jpeg", encode_jpeg(image, JPEG_QUALITY))


def _encode_svg_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return _encode_data_url("svg+xml", buffer.getvalue())


def _encode_data_url(mime_subtype: str, content: bytes) -> str:
    return f"data:image/{mime_subtype};base64,{base64.b64encode(content).decode()}"

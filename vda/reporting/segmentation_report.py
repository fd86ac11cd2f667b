"""The HTML reports of a segmentation run and of a segmentation study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vda.data.images import ImageArray
from vda.data.segmentation.overlays import list_legend_colours
from vda.evaluation.segmentation import build_iou_rows
from vda.reporting.report import create_subplots, escape_mathtext, plot_training_curves, write_page
from vda.reporting.study_report import write_study_page

MAX_ANNOTATED_CLASSES = 20  # a larger confusion matrix has colours but no numbers
MAX_CLASS_NAME_LENGTH = 24  # in a plot
MAX_PANEL_SIDE = 16  # inches


def write_segmentation_report(
    path: Path,
    metrics: Mapping[str, Any],
    history: list[dict[str, float]],
    images: Mapping[str, Mapping[str, Sequence[ImageArray]]],
    settings: str,
) -> None:
    """Write the report of a training or evaluation run.

    Args:
        path: The HTML file to write.
        metrics: The content of metrics.json.
        history: The logged scalars. It may be empty.
        images: By test dataset and then by file, overlays of the labels and of the prediction.
        settings: The config, as YAML.
    """
    tests = {
        name: {
            "rows": build_iou_rows(scores),
            "legend": list_legend_colours([*scores["classes"]]),
            "plot": _plot_confusions({"": scores["confusion"]}, [*scores["classes"]]),
            "images": images[name],
        }
        for name, scores in metrics["test"].items()
    }
    curves = plot_training_curves(history) if history else None
    write_page(
        path,
        "segmentation.html.jinja",
        metrics=metrics,
        tests=tests,
        curves=curves,
        settings=settings,
    )


def write_segmentation_study_report(
    path: Path,
    metrics: Mapping[str, Any],
    images: Mapping[str, Sequence[ImageArray]],
    classes: Sequence[str],
    settings: str,
) -> None:
    """Write a study's report.

    Args:
        path: The HTML file to write.
        metrics: The content of metrics.json.
        images: For each column to show side by side, overlays on the same images. Columns that are
            rows of the study also get a confusion matrix.
        classes: The classes of the overlays and of the confusion matrices.
        settings: The config, as YAML.
    """
    rows, confusion_plot = metrics["rows"], None
    if metrics["test"]:
        confusions = {name: rows[name]["confusion"] for name in images if name in rows}
        confusion_plot = _plot_confusions(confusions, classes)
    write_study_page(
        path,
        "segmentation_study.html.jinja",
        metrics,
        images=images,
        legend=list_legend_colours(classes),
        confusion_plot=confusion_plot,
        settings=settings,
    )


def _plot_confusions(confusions: Mapping[str, Any], classes: Sequence[str]) -> Figure:
    """Plot each (C, C + 1) matrix of `confusions`, by title, in percent of its rows."""
    side = min(MAX_PANEL_SIDE, 2 + 0.28 * len(classes))
    columns = 3 if len(classes) <= MAX_ANNOTATED_CLASSES // 2 else 2
    figure, subplots = create_subplots([*confusions], columns, (side, side))
    names = [escape_mathtext(name[:MAX_CLASS_NAME_LENGTH]) for name in classes]
    for confusion, axes in zip(map(np.array, confusions.values()), subplots, strict=True):
        percentages = 100 * confusion[:, :-1] / confusion.sum(1, keepdims=True).clip(min=1)
        axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted", ylabel="labelled")
        if len(classes) <= MAX_ANNOTATED_CLASSES:
            for row, column in np.argwhere(percentages >= 1):
                value = percentages[row, column]
                colour = "white" if value > 50 else "black"
                axes.text(column, row, f"{value:.0f}", c=colour, size=8, ha="center", va="center")
    return figure

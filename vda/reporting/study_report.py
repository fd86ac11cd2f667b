"""The HTML report of a transfer study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vda.core.subspaces import compute_principal_axes
from vda.data.images import ImageArray
from vda.evaluation.coco_ap import BACKGROUND_IOU, RECALL_THRESHOLDS
from vda.reporting.report import create_subplots, escape_mathtext, write_page
from vda.reporting.study_tables import build_study_notes, build_study_table, get_metric_names

MAX_PLOTTED_CLASSES = 12
# The display name of each key of `count_error_types`. The keys are stored in metrics.json.
ERROR_TYPE_NAMES = {
    "right": "true positive",
    "missed": "missed",
    "twice": "duplicate",
    "wrong class": "classification",
    "badly placed": "localization",
    "nothing": "background",
}


def write_study_report(
    path: Path,
    metrics: Mapping[str, Any],
    features: Mapping[str, Sequence[np.ndarray]],
    images: Mapping[str, Sequence[ImageArray]],
    settings: str,
) -> None:
    """Write a detection study's HTML report.

    Args:
        path: The HTML file to write.
        metrics: The content of metrics.json.
        features: For each row's name, its box features (N, D) on the source and on the target.
        images: For each row to show side by side, its detections drawn on the same images.
        settings: The config, as YAML.
    """
    rows = metrics["rows"]
    write_study_page(
        path,
        "detection_study.html.jinja",
        metrics,
        precision_recall_plot=_plot_precision_recall(rows) if metrics["test"] else None,
        feature_plot=_plot_features(features),
        error_type_names=ERROR_TYPE_NAMES,
        background_iou=BACKGROUND_IOU,
        images=images,
        settings=settings,
    )


def write_study_page(path: Path, template: str, metrics: Mapping[str, Any], **values: Any) -> None:
    """Render `template`, which extends study.html.jinja, with `metrics` and further `values`."""
    metric_name = get_metric_names(metrics)[0]
    write_page(
        path,
        template,
        metrics=metrics,
        table=build_study_table(metrics),
        notes=build_study_notes(metrics),
        metric_name=metric_name,
        interval_plot=_plot_intervals(metrics["rows"], metric_name) if metrics["test"] else None,
        **values,
    )


def _plot_intervals(rows: Mapping[str, Any], metric_name: str) -> Figure:
    figure = Figure(figsize=(9, 0.8 + 0.35 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"{metric_name}: mean, 95% interval and individual seeds")
    for index, row in enumerate(rows.values()):
        interval, colour = row[metric_name], f"C{index}"
        seed_values = row[f"{metric_name}_by_seed"]
        axes.hlines(index, interval["low"], interval["high"], colour, linewidth=2)
        axes.plot(interval["mean"], index, "o", color=colour)
        axes.plot(seed_values, [index] * len(seed_values), "k|")
        if row["kind"] in ("baseline", "oracle"):
            axes.axvline(interval["mean"], color="grey", linestyle=":")
    axes.set_yticks(range(len(rows)), [*map(escape_mathtext, rows)])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_precision_recall(rows: Mapping[str, Any]) -> Figure:
    """Plot one panel per class. Rows that were trained with real labels are dashed."""
    first_row = next(iter(rows.values()))
    class_names = list(first_row["precision_by_recall"])[:MAX_PLOTTED_CLASSES]
    figure, subplots = create_subplots(class_names, size=(5, 3.6))
    for class_name, axes in zip(class_names, subplots, strict=True):
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        for row in rows.values():
            line_style = "-" if row["kind"] in ("baseline", "method") else "--"
            axes.plot(RECALL_THRESHOLDS, row["precision_by_recall"][class_name], line_style)
    figure.set_figwidth(figure.get_figwidth() + 2.5)  # inches for the legend
    figure.legend(
        subplots[0].lines, [*map(escape_mathtext, rows)], loc="outside right upper", frameon=False
    )
    return figure


def _plot_features(features: Mapping[str, Sequence[np.ndarray]]) -> Figure:
    """Plot each model's source and target features on their first two principal components."""
    figure, subplots = create_subplots(list(features), columns=4, size=(3, 2.6))
    for features_by_domain, axes in zip(features.values(), subplots, strict=True):
        components = compute_principal_axes(np.vstack(features_by_domain), 2)[1]
        for domain_features in features_by_domain:
            x, y = domain_features @ components[:, 0], domain_features @ components[:, -1]
            axes.scatter(x, y, s=10, alpha=0.7, linewidths=0)
        axes.set(xticks=[], yticks=[])
    figure.legend(
        subplots[0].collections, ["source", "target"], loc="outside lower center", ncols=2
    )
    return figure

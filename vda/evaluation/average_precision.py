"""Average precision (AP) of detections, with classes and images matched to the labels by name."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vda.data.classes import (
    deduplicate_classes,
    find_class_indices,
    find_missing_classes,
    format_comma_hint,
    format_names,
    map_class_names,
    rename_classes,
    require_classes,
)
from vda.data.dataset import NO_LEVEL, Dataset
from vda.data.formats import TEST_SPLITS, read_labelled
from vda.data.frames import ALL_FRAMES
from vda.errors import UserError
from vda.evaluation.coco_ap import compute_coco_ap
from vda.evaluation.detections import align_detections, read_selected_detections
from vda.evaluation.kitti_ap import compute_kitti_ap
from vda.evaluation.voc_ap import compute_voc07_ap, compute_voc_ap

log = logging.getLogger(__name__)

Metrics = dict[str, Any]

MEAN_ROW_NAME = "(mean)"
MIN_COLUMN_WIDTH = 7  # "100.0" and two spaces


class Metric(NamedTuple):
    """An AP protocol.

    Attributes:
        compute: Maps (ground truth, detections, class name) to named values from 0 to 1. A value
            is None if it is undefined for that class.
        description: A sentence for reports.
    """

    compute: Callable[[Dataset, Dataset, str], dict[str, float | None]]
    description: str


METRICS = {
    "coco": Metric(
        compute_coco_ap,
        "AP50, AP75 and AP follow COCO: AP50 and AP75 match boxes at an IoU of 0.5 and 0.75, and "
        "AP is the mean over IoU thresholds from 0.5 to 0.95.",
    ),
    "voc": Metric(compute_voc_ap, "VOC_AP50 follows Pascal VOC, with all-point interpolation."),
    "voc07": Metric(
        compute_voc07_ap, "VOC07_AP50 follows Pascal VOC 2007, with 11-point interpolation."
    ),
    "kitti": Metric(
        compute_kitti_ap, "KITTI_AP40 needs an IoU of 0.7 for vehicles and 0.5 for other classes."
    ),
}


def evaluate(
    labels: str | Path,
    detections: str | Path,
    class_map: Mapping[str, str] | None = None,
    metrics: Sequence[str] = ("coco",),
    classes: Sequence[str] = (),
    frames: Container[int] = ALL_FRAMES,
) -> Metrics:
    """Compute the AP of a detections file against a labelled dataset.

    Args:
        labels: The ground truth, in any supported dataset format.
        detections: A dataset with scores, a COCO results list, or MOTChallenge rows.
        class_map: New names for classes, applied to both sides.
        metrics: Keys of METRICS.
        classes: The classes to evaluate; by default, all that `detections` lists. For MOTChallenge
            rows, they are also the names of classes 1, 2, ...
        frames: The frame numbers to evaluate, from 1.

    Returns:
        The result of `compute_average_precision`, in percent.
    """
    metrics, class_map = parse_metric_names(metrics), class_map or {}
    ground_truth = rename_classes(read_labelled(labels, TEST_SPLITS), class_map)
    ground_truth.require_pixels()
    unknown_classes = find_missing_classes(classes, ground_truth.classes)
    unselected_classes = find_missing_classes(ground_truth.classes, classes)
    if hint := format_comma_hint(unknown_classes, unselected_classes):
        raise UserError(f"{labels} has no class {format_names(unknown_classes)}.{hint}")
    predictions, image_mask = read_selected_detections(detections, ground_truth, classes, frames)
    predictions = rename_classes(predictions, class_map)
    predictions.require_pixels()
    classes = deduplicate_classes(map_class_names(classes, class_map))
    require_classes(classes, predictions.classes, detections)
    ground_truth = ground_truth.select_images(image_mask)
    return compute_average_precision(ground_truth, predictions, metrics, classes)


def parse_metric_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return `names`, one or several keys of METRICS, in lower case, or raise a UserError."""
    names = tuple(name.lower() for name in ([names] if isinstance(names, str) else names))
    if not names or not METRICS.keys() >= set(names):
        raise UserError(
            f"expected metrics among {format_names(METRICS)}, not {format_names(names)}"
        )
    return names


def find_shared_classes(ground_truth: Dataset, classes: Sequence[str]) -> list[str]:
    """Return the `classes` that have boxes in `ground_truth`, or raise a UserError if none has."""
    labelled_classes = [name for name, n in ground_truth.count_boxes_by_class().items() if n]
    indices = find_class_indices(classes, labelled_classes)
    shared_classes = [name for name, index in zip(classes, indices, strict=True) if index >= 0]
    if not shared_classes:
        raise UserError(
            f"{ground_truth.source} has no boxes of {format_names(classes)}. "
            f"It has {format_names(labelled_classes)}. "
            "If the names differ only in spelling, give a class map."
        )
    return shared_classes


def compute_average_precision(
    ground_truth: Dataset,
    detections: Dataset,
    metrics: Sequence[str] = ("coco",),
    classes: Sequence[str] = (),
) -> Metrics:
    """Compute AP per class and its mean over classes.

    Args:
        ground_truth: The labels.
        detections: Predicted boxes with scores. Images are matched to `ground_truth` by name.
        metrics: Keys of METRICS.
        classes: The classes to evaluate; by default, those of `detections`. Classes without
            ground-truth boxes are skipped with a warning.

    Returns:
        The means in percent, under keys such as "AP50"; "images", the image count; and "classes",
        which maps each class name to the same AP keys and to "boxes", its ground-truth count.
    """
    source = ground_truth.source
    requested_classes = classes or detections.classes
    classes = find_shared_classes(ground_truth, requested_classes)
    if skipped := [name for name in requested_classes if name not in classes]:
        log.warning("%s has no boxes of %s, so AP leaves them out", source, format_names(skipped))
    if "kitti" in metrics and (ground_truth.levels == NO_LEVEL).all():
        log.warning("%s records no occlusion, so KITTI difficulty depends on height only", source)
    detections = align_detections(detections, ground_truth)

    box_counts = list(ground_truth.count_boxes_by_class().values())
    class_results, metrics_by_class = [], {}
    for name, label in zip(classes, find_class_indices(classes, ground_truth.classes), strict=True):
        result: dict[str, float | None] = {}
        for metric in metrics:
            result |= METRICS[metric].compute(ground_truth, detections, name)
        class_results.append(result)
        metrics_by_class[name] = {**_average_as_percent([result]), "boxes": box_counts[label]}
    means = _average_as_percent(class_results)
    return {**means, "images": len(ground_truth), "classes": metrics_by_class}


def build_table_rows(metrics: Metrics) -> list[list[str]]:
    """Return table cells for `metrics`: a header, a row per class and, for several, their mean."""
    keys = [key for key in metrics if key not in ("images", "classes")]
    rows = list(metrics["classes"].items())
    if len(rows) > 1:
        rows.append((MEAN_ROW_NAME, metrics))
    return [["class", *keys]] + [
        [name, *("-" if row[key] is None else f"{row[key]:.1f}" for key in keys)]
        for name, row in rows
    ]


def format_metrics_table(metrics: Metrics) -> str:
    """Return `metrics`, a result of `compute_average_precision`, as a text table."""
    return format_table(build_table_rows(metrics))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows`, header first, as text: the first column left-aligned, the others right."""
    name_width = max(len(MEAN_ROW_NAME), *(len(row[0]) for row in rows))
    widths = [max(MIN_COLUMN_WIDTH, len(heading) + 2) for heading in rows[0][1:]]
    return "\n".join(
        name.ljust(name_width) + "".join(map(str.rjust, cells, widths)) for name, *cells in rows
    )


def _average_as_percent(results: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Average each key over the `results` in which it is not None."""
    means: dict[str, float | None] = {}
    for key in results[0]:
        values = [value for result in results if (value := result[key]) is not None]
        means[key] = round(100 * float(np.mean(values)), 2) if values else None
    return means

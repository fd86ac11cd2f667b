"""Intersection over union (IoU) of class masks, as cityscapesScripts defines it."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import (
    deduplicate_classes,
    find_class_indices,
    find_missing_classes,
    format_names,
    map_class_names,
    normalize_class_name,
    require_classes,
)
from vda.data.formats import TEST_SPLITS, locate_dataset
from vda.data.segmentation.dataset import MaskDataset, read_mask_dataset, strip_role
from vda.data.segmentation.encoding import LabelMap
from vda.data.segmentation.label_sets import CITYSCAPES_13, CITYSCAPES_16, expand_class_sets
from vda.errors import UserError
from vda.evaluation.average_precision import MEAN_ROW_NAME, format_table
from vda.threads import map_in_threads

log = logging.getLogger(__name__)


def evaluate_masks(
    labels: str | Path,
    predictions: str | Path,
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
) -> dict[str, Any]:
    """Score predicted masks against a dataset's.

    Args:
        labels: A dataset of masks. Its images need not exist.
        predictions: The output directory of `vda segment`, or any other dataset of masks.
        class_map: New names for the classes of both.
        classes: The classes to score. The default is those that both have.

    Returns:
        The result of `summarize_confusions`.
    """
    ground_truth = read_mask_dataset(labels, TEST_SPLITS, class_map or {})
    predicted = read_mask_dataset(predictions, TEST_SPLITS, class_map or {})
    names = deduplicate_classes(map_class_names(expand_class_sets(classes), class_map or {}))
    require_classes(names, ground_truth.list_classes(), ground_truth.source)
    names = names or find_scored_classes(ground_truth, predicted.list_classes())
    ground_truth = ground_truth.select_classes(names)
    predicted = _align_predictions(predicted, ground_truth).select_classes(names)

    def compare_masks(index: int) -> NDArray[np.int64]:
        expected, actual = ground_truth.read_labels(index), predicted.read_labels(index)
        if expected.shape != actual.shape:
            raise UserError(
                f"{predicted.items[index].mask} is {actual.shape[1]}x{len(actual)}, but "
                f"{ground_truth.items[index].mask} is {expected.shape[1]}x{len(expected)}"
            )
        return compute_confusion(expected, actual, len(names))

    confusions = np.array(map_in_threads(compare_masks, range(len(ground_truth))))
    return summarize_confusions(confusions, names)


def has_predicted_masks(predictions: str | Path) -> bool:
    """Return whether `predictions` is a directory of masks, rather than a file of detections."""
    with suppress(UserError):
        path = locate_dataset(predictions, in_config=False).path
        return (path / "masks").is_dir() or (path.is_dir() and path.name == "masks")
    return False


def find_scored_classes(ground_truth: MaskDataset, model_classes: Sequence[str]) -> tuple[str, ...]:
    """Return the default classes of `ground_truth` that are in `model_classes`."""
    available = ground_truth.list_classes(defaults_only=True)
    missing = find_missing_classes(available, model_classes)
    if len(missing) == len(available):
        raise UserError(
            f"{ground_truth.source} has none of the classes {format_names(model_classes)}. It has "
            f"{format_names(available)}. Rename them with a class map."
        )
    if missing:
        log.warning("Not scoring %s, which the model does not predict", format_names(missing))
    return tuple(find_missing_classes(available, missing))


def compute_confusion(expected: LabelMap, actual: LabelMap, class_count: int) -> NDArray[np.int64]:
    """Return (C, C + 1) pixel counts by `expected` and `actual` label, for `class_count` C.

    A pixel whose expected label is C or more is ignored. The last column counts predictions of C
    or more, which are misses but no class's false positives.
    """
    side = class_count + 1
    rows = np.minimum(expected, class_count).astype(np.intp)
    cells = rows * side + np.minimum(actual, class_count)
    return np.bincount(cells.ravel(), minlength=side**2).reshape(side, side)[:-1]


def compute_iou(confusions: NDArray[Any]) -> NDArray[np.float64]:
    """Return the (..., C) IoU in percent of (..., C, C + 1) `confusions`.

    It is NaN for a class that is neither labelled nor predicted.
    """
    intersections = np.diagonal(confusions, axis1=-2, axis2=-1)
    unions = confusions.sum(-1) + confusions.sum(-2)[..., :-1] - intersections
    return 100 * intersections / np.where(unions > 0, unions, np.nan)


def compute_mean_iou(confusions: NDArray[Any]) -> Any:
    """Return the (...) mean of `compute_iou(confusions)` over the classes that have one."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(compute_iou(confusions), -1)


def summarize_confusions(confusions: NDArray[np.int64], classes: Sequence[str]) -> dict[str, Any]:
    """Return the metrics, in percent, of the (images, C, C + 1) `confusions` of C `classes`."""
    total = confusions.sum(0)
    if not total.any():
        raise UserError(f"The labels have no pixels of {format_names(classes)}")
    ious = compute_iou(total)
    metrics = {
        "images": len(confusions),
        "mIoU": round(float(np.nanmean(ious)), 2),
        "pixel_accuracy": round(float(100 * total.trace() / total.sum()), 2),
        "classes": {
            name: {"IoU": None if np.isnan(iou) else round(iou, 2), "pixels": pixel_count}
            for name, iou, pixel_count in zip(
                classes, ious.tolist(), total.sum(1).tolist(), strict=True
            )
        },
        "confusion": total.tolist(),
    }
    if set(map(normalize_class_name, classes)) == set(CITYSCAPES_16):
        subset = ious[find_class_indices(CITYSCAPES_13, classes)]
        if not np.isnan(subset).all():
            metrics["mIoU_13"] = round(float(np.nanmean(subset)), 2)
    return metrics


def build_iou_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Return the header and the rows of a table for `metrics` from `summarize_confusions`."""
    ious = [(name, values["IoU"]) for name, values in metrics["classes"].items()]
    ious.append((MEAN_ROW_NAME, metrics["mIoU"]))
    if "mIoU_13" in metrics:
        ious.append(("(mean of 13)", metrics["mIoU_13"]))
    return [["class", "IoU"], *([name, "-" if iou is None else f"{iou:.1f}"] for name, iou in ious)]


def format_iou_table(metrics: Mapping[str, Any]) -> str:
    """Return `metrics` from `summarize_confusions` as a text table."""
    return format_table(build_iou_rows(metrics))


def _align_predictions(predicted: MaskDataset, ground_truth: MaskDataset) -> MaskDataset:
    """Return the item of `predicted` for each image of `ground_truth`.

    Files match by stem, and also by their directories if several have that stem.
    """

    def split_path(file: str) -> list[str]:
        """Return the stem without its role, followed by the directories from the innermost."""
        return strip_role(str(PurePosixPath(file).with_suffix(""))).split("/")[::-1]

    def count_common_parts(first: str, second: str) -> int:
        are_equal = [a == b for a, b in zip(split_path(first), split_path(second), strict=False)]
        return [*are_equal, False].index(False)

    candidates_by_stem = defaultdict(list)
    for item in predicted.items:
        candidates_by_stem[split_path(item.mask)[0]].append(item)
    matches = {}
    for image, _, _ in ground_truth.items:
        candidates = candidates_by_stem[split_path(image)[0]]
        scores = [count_common_parts(image, candidate.mask) for candidate in candidates]
        best = [
            item for item, score in zip(candidates, scores, strict=True) if score == max(scores)
        ]
        if len(best) != 1 or best[0].mask in matches:
            raise UserError(
                f"{predicted.source}: has {'no' if len(best) < 2 else 'more than one'} mask for "
                f"{image}. To score some of the images, select them, as in LABELS?list=FILE."
            )
        matches[best[0].mask] = best[0]
    return replace(predicted, items=tuple(matches.values()))

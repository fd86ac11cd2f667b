"""Compare training runs on one test set, with a paired bootstrap over images and seeds."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import Dataset
from vda.evaluation.coco_ap import (
    AP50_INDEX,
    AREA_RANGES,
    IOU_THRESHOLDS,
    MatchResults,
    count_error_types,
    match_detections,
)
from vda.evaluation.segmentation import compute_iou, compute_mean_iou

BOOTSTRAP_SAMPLE_COUNT = 400  # empirical; leaves 10 samples in each tail of the interval
INTERVAL_PERCENTILES = 2.5, 97.5
GAIN_DECIMALS = 1  # as displayed in the study's table


def compare_runs(
    ground_truth: Dataset,
    detections: Mapping[str, Sequence[Dataset]],
    classes: list[str],
    baseline: str,
    oracle: str,
) -> dict[str, dict[str, Any]]:
    """Compute each configuration's AP and its gain over a baseline, with 95% intervals.

    All configurations use the same bootstrap samples, so the interval of a gain is paired.

    Args:
        ground_truth: The test set.
        detections: For each configuration's name, one dataset of detections per seed. All have
            the images of `ground_truth`, in the same order.
        classes: The classes to evaluate.
        baseline: The name of the source-only configuration.
        oracle: The name of the configuration trained on target labels. It may be absent.

    Returns:
        For each name, its entry under "rows" in a study's metrics.json. AP is in percent.
    """
    rng = np.random.default_rng(0)
    seed_count = len(detections[baseline])
    image_weights = _sample_bootstrap_weights(rng, len(ground_truth))
    seed_weights = _sample_bootstrap_weights(rng, seed_count)
    rows, ap50_samples = {}, {}
    for name, runs in detections.items():
        matches = [
            [match_detections(ground_truth, run, class_name) for class_name in classes]
            for run in runs
        ]
        # (seeds, classes, samples, 2). Sample 0 is the original data; the last axis is AP50, AP.
        class_aps = np.array(
            [[_bootstrap_ap(result, image_weights) for result in run] for run in matches]
        )
        seed_aps = _compute_nanmean(class_aps, 1)  # (seeds, samples, 2)
        mean_aps = (seed_aps * seed_weights.T[..., None]).sum(0) / seed_count  # (samples, 2)
        ap50_samples[name] = mean_aps[:, 0]
        ap50_by_class = class_aps[..., 0, 0].mean(0)
        error_counts = [count_error_types(ground_truth, run, classes) for run in runs]
        precisions = np.mean(
            [[result.compute_precisions()[AP50_INDEX] for result in run] for run in matches], 0
        )
        rows[name] = {
            "AP50": _summarize_samples(mean_aps[:, 0]),
            "AP": _summarize_samples(mean_aps[:, 1]),
            "AP50_by_seed": seed_aps[:, 0, 0].round(2).tolist(),
            "AP50_by_class": dict(zip(classes, map(_round_metric, ap50_by_class), strict=True)),
            "AP50_by_size": {
                size: _compute_ap50_in_area_range(ground_truth, runs, classes, area_range)
                for size, area_range in AREA_RANGES.items()
            },
            "errors": {
                error_type: _round_metric(np.mean([counts[error_type] for counts in error_counts]))
                for error_type in error_counts[0]
            },
            "precision_by_recall": dict(zip(classes, precisions.round(4).tolist(), strict=True)),
        }

    _add_gains(rows, ap50_samples, baseline, oracle)
    return rows


def compare_segmentation_runs(
    confusions: Mapping[str, NDArray[np.int64]], classes: Sequence[str], baseline: str, oracle: str
) -> dict[str, dict[str, Any]]:
    """Compute each configuration's mIoU and its gain, with intervals as in `compare_runs`.

    Args:
        confusions: For each configuration's name, (seeds, images, C, C + 1) confusion matrices.
        classes: The C class names.
        baseline: The name of the source-only configuration.
        oracle: The name of the configuration trained on target labels. It may be absent.
    """
    rng = np.random.default_rng(0)
    seed_count, image_count = confusions[baseline].shape[:2]
    image_weights = _sample_bootstrap_weights(rng, image_count).astype(float)
    seed_weights = _sample_bootstrap_weights(rng, seed_count)
    rows, samples = {}, {}
    for name, runs in confusions.items():
        # (seeds, samples). Sample 0 is the original data.
        seed_mious = np.array(
            [compute_mean_iou(np.tensordot(image_weights, run, 1)) for run in runs]
        )
        samples[name] = (seed_mious * seed_weights.T).sum(0) / seed_count
        class_ious = _compute_nanmean(compute_iou(runs.sum(1)), 0)
        rows[name] = {
            "mIoU": _summarize_samples(samples[name]),
            "mIoU_by_seed": seed_mious[:, 0].round(2).tolist(),
            "IoU_by_class": dict(zip(classes, map(_round_metric, class_ious), strict=True)),
            "confusion": runs.sum((0, 1)).tolist(),
        }
    _add_gains(rows, samples, baseline, oracle)
    return rows


def _add_gains(
    rows: Mapping[str, dict[str, Any]],
    samples: Mapping[str, NDArray[np.float64]],
    baseline: str,
    oracle: str,
) -> None:
    """Add "gain", "verdict" and "gap_closed" to `rows`, from their paired bootstrap `samples`."""
    gaps = samples[oracle] - samples[baseline] if oracle in rows else np.zeros(1)
    # The closed fraction of the gap is undefined unless the gap's interval is above zero.
    is_gap_significant = np.nanpercentile(gaps, INTERVAL_PERCENTILES[0]) > 0
    for name in rows.keys() - {baseline}:
        gains = samples[name] - samples[baseline]
        rows[name]["gain"] = _summarize_samples(gains)
        rows[name]["verdict"] = classify_gain(rows[name]["gain"])
        closed_percent = 100 * gains / np.where(gaps > 0, gaps, np.nan)
        rows[name]["gap_closed"] = (
            _summarize_samples(closed_percent) if is_gap_significant else None
        )


def classify_gain(gain: Mapping[str, Any]) -> str:
    """Return the verdict on `gain`, a dict with "mean", "low" and "high".

    It is "helps" or "hurts" only if the interval excludes zero after rounding for display.
    Otherwise it is "may help", "may hurt" or "no change", by the sign of the rounded mean.
    """
    mean, low, high = (round(gain[key], GAIN_DECIMALS) for key in ("mean", "low", "high"))
    if low > 0:
        return "helps"
    if high < 0:
        return "hurts"
    if mean == 0:
        return "no change"
    return "may help" if mean > 0 else "may hurt"


def _sample_bootstrap_weights(rng: np.random.Generator, item_count: int) -> NDArray[np.int64]:
    """Return how often each item is drawn, (1 + samples, items). Row 0 is all ones."""
    probabilities = np.full(item_count, 1 / item_count)
    weights = rng.multinomial(item_count, probabilities, BOOTSTRAP_SAMPLE_COUNT)
    return np.vstack([np.ones(item_count, int), weights])


def _bootstrap_ap(matches: MatchResults, image_weights: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return AP50 and AP in percent, (samples, 2), for `image_weights` (samples, images)."""
    ap_by_iou = 100 * np.array([matches.compute_precisions(row).mean(1) for row in image_weights])
    return np.stack([ap_by_iou[:, AP50_INDEX], ap_by_iou.mean(1)], 1)


def _compute_ap50_in_area_range(
    ground_truth: Dataset,
    runs: Sequence[Dataset],
    classes: list[str],
    area_range: tuple[float, float],
) -> float | None:
    matches = (
        match_detections(ground_truth, run, class_name, IOU_THRESHOLDS[:1], area_range)
        for run in runs
        for class_name in classes
    )
    ap50s = np.array([result.compute_precisions().mean() for result in matches])
    return _round_metric(100 * _compute_nanmean(ap50s, 0))


def _compute_nanmean(values: NDArray[np.float64], axis: int) -> Any:
    """`np.nanmean` without its warning about all-NaN slices, which are expected."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(values, axis)


def _summarize_samples(samples: NDArray[np.float64]) -> dict[str, float | None]:
    """Return the point estimate `samples[0]`, and the interval of the other `samples`."""
    low, high = np.nanpercentile(samples[1:], INTERVAL_PERCENTILES)
    return {
        "mean": _round_metric(samples[0]),
        "low": _round_metric(low),
        "high": _round_metric(high),
    }


def _round_metric(value: float | np.floating[Any]) -> float | None:
    """Round `value` for JSON. NaN becomes None, and adding 0.0 turns -0.0 into 0.0."""
    return None if np.isnan(value) else round(float(value), 2) + 0.0

"""The outputs of a pose regression run: predictions.csv, metrics.json and report.html."""

import csv
import io
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vda.classification.results import ClassificationRunDirectory, escape_formula, list_problems
from vda.core.subspaces import FeatureMatrix
from vda.data.samples.poses import PoseDataset
from vda.files import write_text
from vda.pose.model import PoseRegressor
from vda.reporting.report import write_page

log = logging.getLogger(__name__)


def write_results(
    run_directory: ClassificationRunDirectory,
    model: PoseRegressor,
    test_sets: Mapping[str, PoseDataset],
    summary: Mapping[str, Any],
    config_text: str,
) -> dict[str, Any]:
    """Evaluate `model` on `test_sets`, write the results, and return the content of metrics.json.

    predictions.csv is of the first test set. `summary` holds further entries of metrics.json, and
    `config_text` is shown in the report.
    """
    test_metrics: dict[str, Any] = {}
    for name, dataset in test_sets.items():
        predictions = model.predict(dataset.samples)
        if not test_metrics:
            _write_predictions(run_directory.predictions, dataset, predictions)
        test_metrics[name] = {
            "samples": len(predictions),
            "labelled": int(dataset.has_pose.sum()),
            "mean_absolute_error": _compute_errors(dataset, predictions),
            "constant_prediction_error": _compute_errors(dataset, model.mean),
        }
        for column, error in test_metrics[name]["mean_absolute_error"].items():
            log.info("%s: mean absolute error of %s %.4g", name, column, error)
    problems = list_problems(dataset.samples for dataset in test_sets.values())
    problems = list(dict.fromkeys([*summary.get("data_problems", ()), *problems]))
    metrics = {**summary, "test": test_metrics, "data_problems": problems}
    write_page(run_directory.report, "pose.html.jinja", metrics=metrics, settings=config_text)
    run_directory.write_metrics(metrics)
    log.info("Wrote %s", run_directory.report)
    return metrics


def _compute_errors(dataset: PoseDataset, predictions: FeatureMatrix) -> dict[str, float]:
    """Return each column's mean absolute error, or {} if `dataset` has no poses."""
    errors = np.abs(predictions - dataset.poses)[dataset.has_pose]
    return dict(zip(dataset.names, errors.mean(0).tolist(), strict=True)) if len(errors) else {}


def _write_predictions(path: Path, dataset: PoseDataset, predictions: FeatureMatrix) -> None:
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["sample", *map(escape_formula, dataset.names)])
    for name, pose in zip(dataset.samples.names, predictions.tolist(), strict=True):
        writer.writerow([escape_formula(name), *(f"{value:.10g}" for value in pose)])
    write_text(path, table.getvalue())

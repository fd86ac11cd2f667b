"""Evaluating a run's model and writing its detections, metrics and report."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vda.data.classes import select_classes
from vda.data.dataset import Dataset
from vda.data.formats import coco
from vda.detection.config import TrainConfig
from vda.detection.detect import detect_in_images
from vda.detection.detectors.base import Detector
from vda.engine.config import format_config
from vda.engine.metric_logger import MetricHistory
from vda.engine.run_directory import RunDirectory
from vda.evaluation.average_precision import compute_average_precision, format_metrics_table
from vda.reporting.drawing import draw_sample_images
from vda.reporting.report import write_report

log = logging.getLogger(__name__)


def write_results(
    run_directory: RunDirectory,
    detector: Detector,
    classes: Sequence[str],
    tests: Mapping[str, Dataset],
    config: TrainConfig,
    summary: Mapping[str, Any],
    history: MetricHistory,
) -> dict[str, Any]:
    """Evaluate `detector` and write detections.json, report.html and metrics.json.

    Args:
        run_directory: The locked output directory.
        detector: The model to evaluate.
        classes: The class names to evaluate.
        tests: The test datasets by name. Only the first one's detections are saved.
        config: The run's settings.
        summary: Further entries for metrics.json.
        history: The logged losses, for the report's curves.

    Returns:
        The content of metrics.json.
    """
    metric_names = config.datasets.test_metrics
    test_metrics: dict[str, Any] = {}
    sample_images = {}
    for index, (name, test) in enumerate(tests.items()):
        detections = select_classes(detect_in_images(detector, test), classes)
        if index == 0:
            coco.write_dataset(detections, run_directory.detections)
        sample_images[name] = draw_sample_images(detections, test)
        if test.classes:
            test_metrics[name] = compute_average_precision(test, detections, metric_names)
            table = format_metrics_table(test_metrics[name])
            log.info("%s, %d images:\n%s", name, len(test), table)
        else:
            test_metrics[name] = None
            log.info("AP is unavailable for %s: it has no labels", name)
    if not tests:
        log.info("AP is unavailable: DATASETS.TEST is empty")
    metrics = {
        **summary,
        "classes": list(classes),
        "image_size": detector.preprocessing.resize.model_dump(),
        "test": test_metrics,
    }
    config_text = format_config(config)
    write_report(run_directory.report, metrics, history, sample_images, config_text, metric_names)
    run_directory.write_metrics(metrics)
    log.info("Wrote %s", run_directory.report)
    return metrics

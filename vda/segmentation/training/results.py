"""Evaluating a run's model, and writing its confusion matrices, metrics and report."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_uniform_indices
from vda.data.classes import find_class_indices, map_class_names
from vda.data.images import ImageArray, read_image
from vda.data.segmentation.dataset import MaskDataset
from vda.data.segmentation.encoding import IGNORE_INDEX, LabelMap
from vda.data.segmentation.overlays import draw_thumbnail
from vda.engine.config import format_config
from vda.engine.device import Runtime
from vda.engine.metric_logger import MetricHistory
from vda.engine.run_directory import RunDirectory
from vda.errors import convert_to_user_error
from vda.evaluation.segmentation import compute_confusion, format_iou_table, summarize_confusions
from vda.files import write_atomically
from vda.logs import create_progress_bar
from vda.reporting.segmentation_report import write_segmentation_report
from vda.segmentation.config import TrainConfig
from vda.segmentation.models.base import Encoder, Segmenter
from vda.segmentation.training.build import create_encoder

log = logging.getLogger(__name__)

SAMPLE_IMAGE_COUNT = 4


def write_results(
    run_directory: RunDirectory,
    model: Segmenter,
    tests: Mapping[str, MaskDataset],
    config: TrainConfig,
    summary: Mapping[str, Any],
    history: MetricHistory,
) -> dict[str, Any]:
    """Evaluate `model` and write confusions.npy, report.html and metrics.json.

    Args:
        run_directory: The locked output directory.
        model: The model to evaluate.
        tests: The test datasets by name. Only the first one's confusion matrices are saved.
        config: The run's settings.
        summary: Further entries for metrics.json.
        history: The logged losses, for the report's curves.

    Returns:
        The content of metrics.json.
    """
    runtime = Runtime.choose(config.model.device, config.solver.precision)
    encoder = create_encoder(config, model, runtime)
    test_metrics: dict[str, Any] = {}
    sample_images = {}
    for name, test in tests.items():
        confusions, sample_images[name] = _evaluate_model(model, test, encoder)
        if not test_metrics:
            with write_atomically(run_directory.confusions) as path, path.open("wb") as file:
                np.save(file, confusions)
        test_metrics[name] = summarize_confusions(confusions, test.classes)
        log.info("%s, %d images:\n%s", name, len(test), format_iou_table(test_metrics[name]))
    if not tests:
        log.info("mIoU is unavailable: DATASETS.TEST is empty")
    metrics = {
        **summary,
        "task": config.task,
        "classes": list(model.classes),
        "image_size": model.preprocessing.resize.model_dump(),
        "test": test_metrics,
    }
    settings = format_config(config)
    write_segmentation_report(run_directory.report, metrics, history, sample_images, settings)
    run_directory.write_metrics(metrics)
    log.info("Wrote %s", run_directory.report)
    return metrics


def read_confusions(run_directory: RunDirectory) -> NDArray[np.int64]:
    """Return the (images, C, C + 1) confusion matrices of the run's first test dataset."""
    with convert_to_user_error(run_directory.confusions, "cannot read", ValueError, EOFError):
        return np.load(run_directory.confusions)


def convert_labels(labels: LabelMap, model: Segmenter, test: MaskDataset) -> LabelMap:
    """Return `labels`, which index the classes of `model`, as indices into those of `test`."""
    indices = np.array(find_class_indices(model.classes, test.classes))
    renamed = find_class_indices(map_class_names(model.classes, test.class_map), test.classes)
    indices = np.where(indices < 0, renamed, indices)  # a trained model's names are mapped already
    return np.where(indices < 0, IGNORE_INDEX, indices).astype(np.uint8)[labels]


def _evaluate_model(
    model: Segmenter, test: MaskDataset, encoder: Encoder | None
) -> tuple[NDArray[np.int64], dict[str, list[ImageArray]]]:
    """Return each image's confusion matrix, and overlays of some labels and predictions by file."""
    sample_indices = get_uniform_indices(len(test), SAMPLE_IMAGE_COUNT)
    confusions, overlays = [], {}
    with create_progress_bar("evaluating", "image", len(test)) as progress_bar:
        for index, item in enumerate(test.items):
            image, expected = read_image(Path(item.image)), test.read_labels(index)
            actual = convert_labels(model.predict(image, encoder), model, test)
            confusions.append(compute_confusion(expected, actual, len(test.classes)))
            if index in sample_indices:
                overlays[item.image] = [
                    draw_thumbnail(image, labels, test.classes) for labels in (expected, actual)
                ]
            progress_bar.update()
    return np.array(confusions), overlays

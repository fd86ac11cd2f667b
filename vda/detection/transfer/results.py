"""Comparing the finished runs of a detection study, and writing its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_uniform_indices
from vda.data.dataset import Dataset, concat_datasets
from vda.data.formats import read_labelled
from vda.data.images import ImageArray, read_image
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.detection.methods.box_features import BOX_CLASSIFIER_KEY
from vda.detection.pseudo_labels.target_views import (
    VIEW_IMAGE_COUNT,
    TargetPredictions,
    predict_target_views,
)
from vda.detection.transfer.config import StudyConfig
from vda.detection.transfer.label_free_score import compute_label_free_scores
from vda.detection.transfer.plan import StudyDatasets
from vda.engine.config import format_config
from vda.engine.run_directory import RunDirectory
from vda.evaluation.average_precision import find_shared_classes
from vda.evaluation.comparison import compare_runs
from vda.evaluation.detections import align_detections
from vda.logs import create_progress_bar
from vda.reporting.drawing import draw_detections, draw_sample_images
from vda.reporting.study_report import write_study_report
from vda.study.config import ORACLE, SOURCE_ONLY
from vda.study.directory import StudyDirectory
from vda.study.results import StudyResults

# Sample sizes, all empirical.
FEATURE_PLOT_IMAGE_COUNT = 40  # per domain
FEATURE_PLOT_OBJECTS_PER_IMAGE = 2
SAMPLE_IMAGE_COUNT = 4  # per row shown in the report

RunsByRow = Mapping[str, Sequence[RunDirectory]]  # one run per seed
RowMetrics = dict[str, dict[str, Any]]  # the "rows" entry of metrics.json, by row name


def write_study(
    directory: StudyDirectory,
    config: StudyConfig,
    datasets: StudyDatasets,
    data_problems: Sequence[str],
) -> None:
    """Compare the finished runs of a study and write the results.

    Args:
        directory: The locked directory that holds the runs and receives the results.
        config: The study's settings.
        datasets: The study's datasets. AP is computed on the first test set, if it is labelled.
        data_problems: The result of `datasets.report_problems`.
    """
    classes = datasets.classes
    results = StudyResults(directory, config, classes, data_problems)
    runs, rows, metrics = results.runs, results.rows, results.metrics
    for name, row_runs in runs.items():
        rows[name] |= _summarize_outcomes(row_runs)
    target = datasets.target.subsample(VIEW_IMAGE_COUNT)
    predictions, features = _run_models(config, runs, concat_datasets(datasets.sources), target)
    ensemble_names = results.list_unsupervised_rows()
    results.add_label_free_scores(
        compute_label_free_scores(predictions, ensemble_names, target, classes)
    )

    displayed_names = results.list_displayed_rows()
    test_name, ground_truth = next(iter(datasets.tests.items()), (None, None))
    if ground_truth is not None and ground_truth.classes:
        detections = {
            name: [_read_detections(run, ground_truth) for run in row_runs]
            for name, row_runs in runs.items()
        }
        _add_test_metrics(rows, runs, detections, ground_truth, classes)
        results.add_test(str(test_name), len(ground_truth))
        sample_images = {
            name: list(
                draw_sample_images(detections[name][0], ground_truth, SAMPLE_IMAGE_COUNT).values()
            )
            for name in displayed_names
        }
    else:
        sample_images = {
            name: _draw_target_images(target, predictions[name][0], classes)
            for name in displayed_names
        }
    write_study_report(directory.report, metrics, features, sample_images, format_config(config))
    results.write()


def _summarize_outcomes(runs: Sequence[RunDirectory]) -> dict[str, Any]:
    """Count the collapsed and skipped adaptations among one row's `runs`."""
    run_metrics = [run.read_metrics() for run in runs]
    class_outcomes = [
        item for metrics in run_metrics for item in metrics.get(BOX_CLASSIFIER_KEY, {}).items()
    ]
    skipped_classes = [name for name, outcome in class_outcomes if not outcome["adapted"]]
    return {
        "collapsed": sum(metrics["adaptation_collapsed"] for metrics in run_metrics),
        "skipped": 0 < len(skipped_classes) == len(class_outcomes),
        "skipped_classes": sorted(set(skipped_classes)),
    }


def _run_models(
    config: StudyConfig, runs: RunsByRow, source: Dataset, target: Dataset
) -> tuple[dict[str, list[TargetPredictions]], dict[str, list[np.ndarray]]]:
    """Load every run's model once and run it without labels.

    Returns:
        By row name, every seed's predictions on `target`; and by row name, the first seed's object
        features of `source` and of `target`.
    """
    domains = [
        dataset.subsample(FEATURE_PLOT_IMAGE_COUNT)
        for dataset in (source.select_images_with_objects(), target)
    ]
    predictions: dict[str, list[TargetPredictions]] = {name: [] for name in runs}
    features = {}
    with create_progress_bar("comparing", "run", sum(map(len, runs.values()))) as progress_bar:
        for name, row_runs in runs.items():
            for run in row_runs:
                detector = load_detector(run.model, config.model.device, config.solver.precision)
                detector.set_active_classes(source.classes)
                predictions[name].append(predict_target_views(detector, target))
                if name not in features:
                    features[name] = [
                        _extract_object_features(detector, dataset) for dataset in domains
                    ]
                progress_bar.update()
    return predictions, features


def _extract_object_features(detector: Detector, dataset: Dataset) -> NDArray[np.float64]:
    """Return the (images * FEATURE_PLOT_OBJECTS_PER_IMAGE, D) features of the top proposals."""
    vectors_per_image = []
    for index in range(len(dataset)):
        with detector.prepare_inference_batch(read_image(dataset[index].path)) as batch:
            features = detector.encode(batch)
            vectors = detector.object_features(features, FEATURE_PLOT_OBJECTS_PER_IMAGE)
        vectors_per_image.append(vectors[0].float().cpu().numpy())
    return np.concatenate(vectors_per_image).astype(float)


def _read_detections(run: RunDirectory, ground_truth: Dataset) -> Dataset:
    return align_detections(read_labelled(run.detections, quiet=True), ground_truth)


def _add_test_metrics(
    rows: RowMetrics,
    runs: RunsByRow,
    detections: Mapping[str, Sequence[Dataset]],
    ground_truth: Dataset,
    classes: Sequence[str],
) -> None:
    """Add AP, confidence intervals and a verdict to `rows`, from every seed's `detections`."""
    test_classes = find_shared_classes(ground_truth, classes)
    comparison = compare_runs(ground_truth, detections, test_classes, SOURCE_ONLY, ORACLE)
    for name, test_metrics in comparison.items():
        rows[name] |= test_metrics
        # A row whose only method adapted no class has the baseline's model.
        if rows[name]["skipped"] and len(runs[name][0].read_metrics()["methods"]) == 1:
            rows[name]["verdict"] = "skipped"


def _draw_target_images(
    target: Dataset, predictions: TargetPredictions, classes: Sequence[str]
) -> list[ImageArray]:
    return [
        draw_detections(read_image(target[index].path), predictions.original[index], classes)
        for index in get_uniform_indices(len(target), SAMPLE_IMAGE_COUNT)
    ]

"""Comparing the finished runs of a segmentation study, and writing its results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from vda.core.subsampling import get_uniform_indices, subsample_by_stride
from vda.data.images import ImageArray, read_image
from vda.data.segmentation.dataset import MaskDataset
from vda.data.segmentation.encoding import LabelMap
from vda.data.segmentation.overlays import draw_thumbnail
from vda.engine.config import format_config
from vda.engine.device import Runtime
from vda.engine.run_directory import RunDirectory
from vda.evaluation.comparison import compare_segmentation_runs
from vda.evaluation.segmentation import compute_confusion, compute_mean_iou
from vda.logs import create_progress_bar
from vda.reporting.segmentation_report import write_segmentation_study_report
from vda.segmentation.models import load_segmenter
from vda.segmentation.training.build import create_encoder
from vda.segmentation.training.datasets import RunDatasets
from vda.segmentation.training.results import SAMPLE_IMAGE_COUNT, convert_labels, read_confusions
from vda.segmentation.transfer.config import StudyConfig
from vda.study.config import ORACLE, SOURCE_ONLY
from vda.study.directory import StudyDirectory
from vda.study.results import StudyResults

CONSENSUS_IMAGE_COUNT = 24  # target images for the label-free score; empirical
CONSENSUS_SIZE = 256, 192  # the width and height at which their labels are compared
LABELS_HEADING = "ground truth"


class RunPredictions(NamedTuple):
    """One model's predictions for the comparison."""

    original: LabelMap  # (images, H, W), on the target images
    flipped: LabelMap  # on their mirror images, flipped back
    overlays: list[ImageArray]  # on the sample images


def write_study(
    directory: StudyDirectory,
    config: StudyConfig,
    datasets: RunDatasets,
    data_problems: Sequence[str],
) -> None:
    """Compare the finished runs in the locked `directory` on the first test of `datasets`."""
    results = StudyResults(directory, config, datasets.classes, data_problems)
    test_name, test = next(iter(datasets.tests.items()), ("", None))
    files = [item.image for item in test.items] if test else datasets.target_files
    sample_indices = get_uniform_indices(len(files), SAMPLE_IMAGE_COUNT)
    sample_images = [read_image(Path(files[index])) for index in sample_indices]
    target_files = subsample_by_stride(datasets.target_files, CONSENSUS_IMAGE_COUNT)
    target_images = [read_image(Path(file)) for file in target_files]

    predictions: dict[str, list[RunPredictions]] = {name: [] for name in results.runs}
    run_count = sum(map(len, results.runs.values()))
    with create_progress_bar("comparing", "run", run_count) as progress_bar:
        for name, runs in results.runs.items():
            for run in runs:
                samples = [] if predictions[name] else sample_images  # for the first seed only
                predictions[name].append(_run_model(run, config, target_images, samples, test))
                progress_bar.update()
    ensemble_names, class_count = results.list_unsupervised_rows(), len(datasets.classes)
    results.add_label_free_scores(
        compute_consensus_scores(predictions, ensemble_names, class_count)
    )

    images = {name: predictions[name][0].overlays for name in results.list_displayed_rows()}
    if test:
        confusions = {
            name: np.array([*map(read_confusions, runs)]) for name, runs in results.runs.items()
        }
        comparison = compare_segmentation_runs(confusions, test.classes, SOURCE_ONLY, ORACLE)
        for name, test_metrics in comparison.items():
            results.rows[name] |= test_metrics
        results.add_test(test_name, len(test))
        images.setdefault(
            LABELS_HEADING,
            [
                draw_thumbnail(image, test.read_labels(index), test.classes)
                for image, index in zip(sample_images, sample_indices, strict=True)
            ],
        )
    classes, settings = (test or datasets).classes, format_config(config)
    write_segmentation_study_report(directory.report, results.metrics, images, classes, settings)
    results.write()


def compute_consensus_scores(
    predictions: Mapping[str, Sequence[RunPredictions]],
    ensemble_names: Sequence[str],
    class_count: int,
) -> dict[str, list[float] | None]:
    """Return, by row and seed, the mIoU of `predictions` against the ensemble's majority vote.

    The runs of the rows in `ensemble_names` vote with their flipped views.
    """
    votes = np.array([run.flipped for name in ensemble_names for run in predictions[name]])
    vote_counts = [(votes == label).sum(0, dtype=np.uint16) for label in range(class_count)]
    consensus = np.argmax(vote_counts, 0).astype(np.uint8)
    return {
        name: [
            round(
                float(compute_mean_iou(compute_confusion(consensus, run.original, class_count))), 2
            )
            for run in runs
        ]
        for name, runs in predictions.items()
    }


def _run_model(
    run: RunDirectory,
    config: StudyConfig,
    target_images: Sequence[ImageArray],
    sample_images: Sequence[ImageArray],
    test: MaskDataset | None,
) -> RunPredictions:
    model = load_segmenter(run.model, config.model.device, config.solver.precision)
    runtime = Runtime.choose(config.model.device, config.solver.precision)
    encoder = create_encoder(config, model, runtime)

    def predict_target(step: int) -> LabelMap:
        """Return the labels of `target_images`, which a `step` of -1 flips for the model."""
        maps = (model.predict(image[:, ::step], encoder)[:, ::step] for image in target_images)
        return np.array(
            [cv2.resize(labels, CONSENSUS_SIZE, interpolation=cv2.INTER_NEAREST) for labels in maps]
        )

    overlays = []
    for image in sample_images:
        labels = model.predict(image, encoder)
        labels = convert_labels(labels, model, test) if test else labels
        overlays.append(draw_thumbnail(image, labels, (test or model).classes))
    return RunPredictions(predict_target(1), predict_target(-1), overlays)

"""The datasets of a run that an earlier invocation of a study started."""

import numpy as np

from vda.data.dataset import Dataset
from vda.detection.training.datasets import open_labelled
from vda.detection.transfer.plan import StudyDatasets
from vda.errors import UserError
from vda.study.base import RESTART_ADVICE, PlannedRun

BOX_TOLERANCE = 0.01  # pixels, for the rounding of boxes that were written as COCO


def open_run_sources(run: PlannedRun, datasets: StudyDatasets) -> list[Dataset]:
    """Return the run's DATASETS.TRAIN, after checking any selection against the oracle."""
    if datasets.oracle is None:
        return datasets.sources
    if run.row.kind == "oracle":
        return [datasets.oracle]
    if run.selection_file is None:
        return datasets.sources
    dataset_options = run.config.datasets
    selection = open_labelled(dataset_options.train[-1], dataset_options, datasets.classes)
    if not _is_subset(selection, datasets.oracle):
        raise UserError(
            f"{run.directory.path} was run before STUDY.ORACLE changed. {RESTART_ADVICE}"
        )
    return [*datasets.sources, selection]


def _is_subset(selection: Dataset, oracle: Dataset) -> bool:
    """Return whether `oracle` contains the images of `selection`, with the same boxes."""
    expected = oracle.select_images(np.isin(oracle.files.tolist(), selection.files.tolist()))
    return (
        len(expected) == len(selection)
        and np.array_equal(expected.labels, selection.labels)
        and np.allclose(expected.boxes, selection.boxes, atol=BOX_TOLERANCE)
    )

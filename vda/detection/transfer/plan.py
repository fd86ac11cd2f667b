"""Opening the datasets of a detection study, and deriving its common settings from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vda.data.classes import format_names, invert_class_map
from vda.data.dataset import Dataset, concat_datasets
from vda.detection.methods.options import AdaptOptions
from vda.detection.training.build import build_detector
from vda.detection.training.datasets import (
    open_labelled,
    open_sources,
    open_target_images,
    open_tests,
    report_data_problems,
)
from vda.detection.transfer.config import StudyConfig
from vda.errors import UserError


@dataclass(frozen=True)
class StudyDatasets:
    """The opened datasets of DATASETS.TRAIN, UNLABELED and TEST, and of STUDY.ORACLE."""

    sources: list[Dataset]
    targets: list[Dataset]
    tests: dict[str, Dataset]
    oracle: Dataset | None

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that every run trains."""
        return self.sources[0].classes

    @cached_property
    def target(self) -> Dataset:
        """The concatenation of `targets`."""
        return concat_datasets(self.targets)

    def report_problems(self) -> list[str]:
        """Warn about overlapping splits, and return the `data_problems` of metrics.json."""
        test_split = {"DATASETS.TEST": list(self.tests.values())}
        problems = report_data_problems(
            {"DATASETS.TRAIN": self.sources, "DATASETS.UNLABELED": self.targets, **test_split}
        )
        # The oracle is expected to overlap DATASETS.UNLABELED, so it is checked separately.
        if self.oracle is not None:
            problems += report_data_problems({"STUDY.ORACLE": [self.oracle], **test_split})
        return list(dict.fromkeys(problems))


def open_study_datasets(config: StudyConfig, frame_directory: Path) -> StudyDatasets:
    """Open and validate the datasets of `config`. Video frames are written to `frame_directory`."""
    sources = open_sources(config.datasets)
    classes = sources[0].classes
    return StudyDatasets(
        sources,
        open_target_images(config.datasets, frame_directory),
        open_tests(config.datasets, classes),
        _open_oracle(config, classes),
    )


def pin_common_settings(config: StudyConfig, datasets: StudyDatasets) -> StudyConfig:
    """Return `config` with explicit classes and image size, both derived from `datasets.sources`.

    Otherwise a row that trains on other labels, such as the oracle, would derive different ones.
    """
    classes = invert_class_map(datasets.classes, config.datasets.class_map)
    dataset_options = config.datasets.model_copy(update={"classes": classes})
    config = config.model_copy(update={"datasets": dataset_options})
    if config.input.min_size or config.input.max_size:
        return config
    baseline_config = config.model_copy(update={"adapt": AdaptOptions()})
    detector = build_detector(baseline_config, datasets.classes, datasets.sources)
    resize = detector.preprocessing.resize
    sizes = {"min_size": resize.min_size or None, "max_size": resize.max_size}
    return config.model_copy(update={"input": config.input.model_copy(update=sizes)})


def _open_oracle(config: StudyConfig, classes: Sequence[str]) -> Dataset | None:
    if not config.study.oracle:
        return None
    oracle = open_labelled(config.study.oracle, config.datasets, classes)
    box_counts = oracle.count_boxes_by_class()
    if missing_classes := [name for name, count in box_counts.items() if not count]:
        raise UserError(
            f"{oracle.source}: STUDY.ORACLE has no boxes of {format_names(missing_classes)}. List "
            "the classes that it has in common with the source in DATASETS.CLASSES."
        )
    required_count = max(row.labelled_images for row in config.list_rows())
    if required_count > len(oracle):
        raise UserError(
            f"{oracle.source}: has {len(oracle)} images, but LABELLED_IMAGES is {required_count}"
        )
    return oracle

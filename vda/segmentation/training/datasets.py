"""Opening and validating the datasets that a segmentation config names."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vda.data.classes import (
    deduplicate_classes,
    find_missing_classes,
    format_names,
    map_class_names,
    require_classes,
)
from vda.data.dataset import Dataset
from vda.data.fingerprints import compute_dataset_digest
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS, locate_dataset
from vda.data.input_paths import resolve_input_paths
from vda.data.segmentation.dataset import MaskDataset, read_mask_dataset
from vda.data.segmentation.label_sets import expand_class_sets
from vda.data.segmentation.validation import CheckedDataset, check_mask_dataset
from vda.detection.training.datasets import open_target_images, report_data_problems
from vda.engine.run_config import BaseDatasetOptions
from vda.errors import UserError
from vda.files import compute_digest
from vda.fingerprints import compute_model_digest
from vda.segmentation.config import TrainConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunDatasets:
    """The datasets of DATASETS.TRAIN, ADAPT.REAL_LABELS, DATASETS.UNLABELED and DATASETS.TEST."""

    sources: list[CheckedDataset]
    real_labels: CheckedDataset | None
    targets: list[Dataset]
    tests: dict[str, MaskDataset]

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes to train."""
        return self.sources[0].dataset.classes

    @property
    def target_files(self) -> list[str]:
        """The images of all `targets`."""
        return [file for target in self.targets for file in target.files.tolist()]

    def report_problems(self, real_labels_key: str = "ADAPT.REAL_LABELS") -> list[str]:
        """Warn about overlapping splits, and return the `data_problems` of metrics.json.

        `real_labels_key` is the name of `real_labels` in the messages.
        """
        sources = {"DATASETS.TRAIN": [source.dataset.get_images() for source in self.sources]}
        tests = {"DATASETS.TEST": [test.get_images() for test in self.tests.values()]}
        problems = report_data_problems({**sources, "DATASETS.UNLABELED": self.targets, **tests})
        if self.real_labels:  # they are expected to overlap DATASETS.UNLABELED
            real_labels = {real_labels_key: [self.real_labels.dataset.get_images()]}
            problems += report_data_problems({**real_labels, **tests})
        return list(dict.fromkeys(problems))

    def compute_fingerprints(self, config: TrainConfig) -> dict[str, str]:
        """Return a digest of the content of every input of the run with `config`, by key."""
        labeller, real_labels = config.adapt.labeller, self.real_labels
        return {
            "DATASETS.TRAIN": compute_digest([data.compute_digest() for data, _ in self.sources]),
            "DATASETS.UNLABELED": compute_dataset_digest(*self.targets),
            "DATASETS.TEST": compute_digest(
                [test.compute_digest() for test in self.tests.values()]
            ),
            "MODEL.WEIGHTS": compute_model_digest(
                config.model.weights or config.model.backbone.name
            ),
            "ADAPT.LABELLER": compute_model_digest(labeller.backbone if labeller else ""),
            "ADAPT.REAL_LABELS": real_labels.dataset.compute_digest() if real_labels else "",
        }


def open_run_datasets(config: TrainConfig, frame_directory: Path) -> RunDatasets:
    """Open the datasets of `config`. A target video's frames are written to `frame_directory`."""
    options, adapt = config.datasets, config.adapt
    sources = open_sources(options)
    classes = sources[0].dataset.classes
    if adapt.needs_target and not options.unlabeled:
        name = next(iter(adapt.methods)).upper()
        raise UserError(f"ADAPT.{name} needs target images in DATASETS.UNLABELED")
    if options.unlabeled and not adapt.needs_target:
        log.warning("DATASETS.UNLABELED is ignored: no enabled ADAPT method uses it")
    real_labels = open_real_labels(config, classes)
    targets = open_target_images(options, frame_directory) if adapt.needs_target else []
    return RunDatasets(sources, real_labels, targets, open_tests(options, classes))


def open_sources(options: BaseDatasetOptions) -> list[CheckedDataset]:
    """Return the datasets of `options.train`, all with the same classes in the same order."""
    if not options.train:
        raise UserError("DATASETS.TRAIN is empty: name a dataset of masks to train on")
    datasets = [
        read_mask_dataset(locate_dataset(name), TRAINING_SPLITS, options.class_map)
        for name in options.train
    ]
    requested_classes = get_requested_classes(options)
    available_classes = [name for dataset in datasets for name in dataset.list_classes()]
    owner = ", ".join(dataset.source for dataset in datasets)
    require_classes(requested_classes, deduplicate_classes(available_classes), owner)
    classes = requested_classes or deduplicate_classes(
        name for dataset in datasets for name in dataset.classes
    )
    sources = [_check_dataset(dataset, classes) for dataset in datasets]
    pixel_counts = np.concatenate([source.pixel_counts for source in sources]).sum(0)
    if absent := [name for name, count in zip(classes, pixel_counts, strict=True) if not count]:
        log.warning("%s: no pixels of %s, which cannot be learned", owner, format_names(absent))
    if len(classes) - len(absent) < 2:
        raise UserError(
            f"{owner}: segmentation needs pixels of at least two classes. A mask value of 255 is "
            "ignored, unless the class file has a line such as `255 road`."
        )
    for dataset, _ in sources:
        log.info("Source %s: %d images, %d classes", dataset.source, len(dataset), len(classes))
    return sources


def open_real_labels(config: TrainConfig, classes: Sequence[str]) -> CheckedDataset | None:
    """Return the dataset of ADAPT.REAL_LABELS in `config` with `classes`, if it is enabled."""
    if options := config.adapt.real_labels:
        return open_labelled(options.dataset, config.datasets, classes, options.images)
    return None


def open_labelled(
    name: str, options: BaseDatasetOptions, classes: Sequence[str], image_count: int | None = None
) -> CheckedDataset:
    """Open the training dataset `name` with `classes`, or `image_count` evenly spaced images."""
    dataset = read_mask_dataset(locate_dataset(name), TRAINING_SPLITS, options.class_map)
    if image_count and image_count > len(dataset):
        raise UserError(f"{dataset.source}: has {len(dataset)} images, not {image_count}")
    return _check_dataset(dataset.subsample(image_count or len(dataset)), classes)


def open_tests(options: BaseDatasetOptions, classes: Sequence[str]) -> dict[str, MaskDataset]:
    """Return the datasets of `options.test` by name, each with those of `classes` that it has."""
    tests = {}
    for name in options.test:
        test = read_mask_dataset(locate_dataset(name), TEST_SPLITS, options.class_map)
        missing_classes = find_missing_classes(classes, test.list_classes())
        if len(missing_classes) == len(classes):
            require_classes(classes, test.list_classes(), test.source)
        if missing_classes:
            log.warning("%s: not scoring %s, which it lacks", name, format_names(missing_classes))
        scored_classes = find_missing_classes(classes, missing_classes)
        tests[name] = _check_dataset(test, scored_classes).dataset
    return tests


def get_requested_classes(options: BaseDatasetOptions) -> tuple[str, ...]:
    """Return DATASETS.CLASSES, after expanding sets such as cityscapes19 and the class map."""
    return deduplicate_classes(
        map_class_names(expand_class_sets(options.classes), options.class_map)
    )


def list_input_paths(config: TrainConfig) -> list[Path]:
    """Return the local files and directories that `config` names as datasets or models."""
    datasets, adapt = config.datasets, config.adapt
    names = [*datasets.train, *datasets.unlabeled, *datasets.test]
    names += [config.model.weights, config.model.backbone.name]
    names += [adapt.labeller.backbone] if adapt.labeller else []
    names += [adapt.real_labels.dataset] if adapt.real_labels else []
    return resolve_input_paths(names)


def _check_dataset(dataset: MaskDataset, classes: Sequence[str]) -> CheckedDataset:
    checked = check_mask_dataset(dataset.select_classes(classes))
    if not checked.pixel_counts.any():
        raise UserError(
            f"{dataset.source}: has no pixels of {format_names(classes)}. Its classes are "
            f"{format_names(dataset.list_classes())}. Rename them in DATASETS.CLASS_MAP."
        )
    return checked

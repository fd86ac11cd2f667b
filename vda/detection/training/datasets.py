"""Opening and validating the datasets that a training config names, before the first step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from vda.data.classes import (
    deduplicate_classes,
    find_missing_classes,
    format_names,
    map_class_names,
    rename_classes,
    select_classes,
)
from vda.data.dataset import Dataset
from vda.data.formats import (
    TEST_SPLITS,
    TRAINING_SPLITS,
    locate_dataset,
    read_dataset,
    read_labelled,
    read_unlabelled,
)
from vda.data.frames import extract_stills, is_video
from vda.data.overlaps import VIDEO_FORMAT, describe_overlaps
from vda.data.validation import drop_unreadable_images
from vda.detection.config import DatasetOptions, TrainConfig
from vda.engine.run_config import BaseDatasetOptions
from vda.errors import UserError
from vda.evaluation.average_precision import find_shared_classes

log = logging.getLogger(__name__)


def open_sources(options: DatasetOptions) -> list[Dataset]:
    """Return the datasets of `options.train`, all with the same classes in the same order."""
    if not options.train:
        raise UserError("DATASETS.TRAIN is empty: name a labelled dataset to train on")
    sources = [_read_training_dataset(name, options) for name in options.train]
    classes = _choose_classes(sources, options)
    for source in sources:
        if source.ignored.all():
            log.warning("%s has no objects, so it provides only background samples", source.source)
        else:
            find_shared_classes(source, classes)  # raises UserError if there are none
    sources = [select_classes(source, classes) for source in sources]
    for source in sources:
        box_counts = source.count_boxes_by_class()
        description = ", ".join(f"{count} {name}" for name, count in box_counts.items())
        log.info("Source %s: %d images, %s", source.source, len(source), description)
    return sources


def open_labelled(name: str, options: DatasetOptions, classes: Sequence[str]) -> Dataset:
    """Open a further labelled training dataset.

    Args:
        name: The dataset's path or name.
        options: Provides the class map.
        classes: The classes of the result. The dataset needs boxes of at least one.
    """
    dataset = _read_training_dataset(name, options)
    find_shared_classes(dataset, classes)  # raises UserError if there are none
    return select_classes(dataset, classes)


def open_method_datasets(config: TrainConfig, classes: Sequence[str]) -> dict[str, Dataset]:
    """Return the labelled datasets that the methods of `config` read, with `classes`, by key."""
    return {
        key: open_labelled(name, config.datasets, classes)
        for key, name in config.adapt.input_datasets.items()
    }


def open_targets(config: TrainConfig, frame_directory: Path) -> list[Dataset]:
    """Return `open_target_images` if a method of `config` needs target images, or else []."""
    if not config.adapt.needs_target:
        if config.datasets.unlabeled:
            log.warning("DATASETS.UNLABELED is ignored: no enabled ADAPT method uses it")
        return []
    if not config.datasets.unlabeled:
        methods = config.adapt.enabled_methods
        name = next(name for name, options in methods.items() if options.needs_target)
        raise UserError(f"ADAPT.{name.upper()} needs target images in DATASETS.UNLABELED")
    return open_target_images(config.datasets, frame_directory)


def open_target_images(options: BaseDatasetOptions, frame_directory: Path) -> list[Dataset]:
    """Open `options.unlabeled` without labels, extracting videos' frames to `frame_directory`."""
    targets = []
    for index, name in enumerate(options.unlabeled):
        location = locate_dataset(name)
        image_location = location
        if is_video(location.path):
            video_directory = frame_directory / str(index) / location.path.name
            video_directory.mkdir(parents=True)
            extract_stills(location.path, video_directory)
            image_location = location._replace(path=video_directory)
        target = drop_unreadable_images(read_unlabelled(image_location, TRAINING_SPLITS))
        log.info("Target %s: %d images", location, len(target))
        targets.append(replace(target, format=VIDEO_FORMAT) if is_video(location.path) else target)
    return targets


def open_tests(options: DatasetOptions, classes: Sequence[str]) -> dict[str, Dataset]:
    """Return the datasets of `options.test` by name.

    An unlabelled one has no classes. A labelled one must have boxes of at least one of `classes`.
    """
    tests = {}
    for name in options.test:
        location = locate_dataset(name)
        if is_video(location.path):
            raise UserError(
                f"{location}: DATASETS.TEST takes images. For a video, use vda detect and evaluate."
            )
        test = _clean_dataset(read_dataset(location, TEST_SPLITS), options)
        if test.classes:
            find_shared_classes(test, classes)  # raises UserError if there are none
        tests[name] = test
    return tests


def report_data_problems(splits: Mapping[str, Sequence[Dataset]]) -> list[str]:
    """Warn about images that occur in more than one split.

    Args:
        splits: The datasets of each role in a run, by the config key that names them.

    Returns:
        Those warnings, followed by what was skipped or repaired while reading each dataset.
    """
    overlaps = describe_overlaps(splits)
    for overlap in overlaps:
        log.warning("%s", overlap)
    datasets = chain.from_iterable(splits.values())
    problems = [f"{dataset.source}: {text}." for dataset in datasets for text in dataset.problems]
    return overlaps + list(dict.fromkeys(problems))


def _choose_classes(sources: Sequence[Dataset], options: DatasetOptions) -> tuple[str, ...]:
    """Return DATASETS.CLASSES after the class map, or else every class with a box in `sources`."""
    box_counts = chain.from_iterable(source.count_boxes_by_class().items() for source in sources)
    labelled_classes = deduplicate_classes(
        sorted((name for name, count in box_counts if count), key=str.casefold)
    )
    requested_classes = deduplicate_classes(map_class_names(options.classes, options.class_map))
    classes = requested_classes or labelled_classes
    missing_classes = find_missing_classes(classes, labelled_classes)
    if missing_classes or not classes:
        raise UserError(
            f"{', '.join(str(source.source) for source in sources)}: no boxes of "
            f"{format_names(missing_classes) if missing_classes else 'any class'}. "
            f"Found {format_names(labelled_classes)}. "
            "Check DATASETS.CLASSES, or rename classes in DATASETS.CLASS_MAP."
        )
    return classes


def _read_training_dataset(name: str, options: DatasetOptions) -> Dataset:
    return _clean_dataset(read_labelled(locate_dataset(name), TRAINING_SPLITS), options)


def _clean_dataset(dataset: Dataset, options: DatasetOptions) -> Dataset:
    """Drop unreadable images and apply DATASETS.CLASS_MAP."""
    return rename_classes(drop_unreadable_images(dataset), options.class_map)

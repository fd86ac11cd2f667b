"""Building the initial detector of a training run and setting its image size."""

import logging
from collections.abc import Sequence
from typing import TypeVar

from vda.data.batches import SIZE_MULTIPLE
from vda.data.classes import find_missing_classes, format_names
from vda.data.dataset import Dataset
from vda.detection.config import ModelOptions, TrainConfig
from vda.detection.detectors import has_class_names, open_detector
from vda.detection.detectors.base import Detector
from vda.detection.detectors.torchvision import loading as torchvision
from vda.detection.image_size import choose_resize
from vda.engine.run_directory import RunDirectory
from vda.errors import UserError

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=TrainConfig)


def build_detector(
    config: TrainConfig, classes: Sequence[str], sources: Sequence[Dataset] = ()
) -> Detector:
    """Load the model that `config` names, or create one from its architecture keys.

    Args:
        config: The run's settings.
        classes: The class names to train.
        sources: Labelled datasets whose box sizes determine the image size, unless
            INPUT.MIN_SIZE or INPUT.MAX_SIZE is set.
    """
    model_options, input_options = config.model, config.input
    if any(model_options.initial_model):
        detector = _load_pretrained_detector(model_options, classes)
    else:
        if model_options.class_names:
            log.warning(
                "MODEL.CLASS_NAMES applies only to a weights file. Use DATASETS.CLASSES to select "
                "classes."
            )
        detector = torchvision.create_detector(model_options, classes)
    detector.freeze_stages(model_options.backbone.freeze_at)
    detector.precision = config.solver.precision
    if input_options.default_size:
        set_image_size(detector, *input_options.default_size)
    if input_options.min_size or input_options.max_size:
        set_image_size(detector, input_options.min_size, input_options.max_size)
    elif sources and needs_training_steps(config, detector):
        resize = choose_resize(detector.preprocessing.resize, sources, input_options.crop)
        set_image_size(detector, resize.min_size, resize.max_size)
    return detector


def needs_training_steps(config: TrainConfig, detector: Detector) -> bool:
    """Return False if `detector` is trained and the methods of `config` act only after training."""
    is_trained = detector.has_trained_heads and not detector.has_new_classes
    return not is_trained or not config.adapt.enabled_methods or config.adapt.changes_training


def migrate_image_size(config: Config, run_directory: RunDirectory) -> Config:
    """Return `config` with explicit image sizes if `run_directory` is of format version 1.

    That version's configs gave as MIN_SIZE and MAX_SIZE what is now DEFAULT_SIZE, so its runs
    would otherwise not resume.
    """
    input_options = config.input
    if not (input_options.default_size and run_directory.has_run_config()):
        return config
    if run_directory.read_config(type(config)).input.default_size:
        return config
    default_min_size, default_max_size = input_options.default_size
    explicit_sizes = {
        "min_size": input_options.min_size or default_min_size,
        "max_size": input_options.max_size or default_max_size,
        "default_size": None,
    }
    return config.model_copy(update={"input": input_options.model_copy(update=explicit_sizes)})


def set_image_size(detector: Detector, min_size: int | None, max_size: int | None) -> None:
    """Set the `min_size` and `max_size` to which `detector` resizes images. None keeps a value."""
    old_resize = detector.preprocessing.resize
    sizes = {
        "min_size": min_size or old_resize.min_size,
        "max_size": max_size or old_resize.max_size,
    }
    resize = old_resize.model_copy(update=sizes)
    is_aligned = all(size % SIZE_MULTIPLE == 0 for size in sizes.values())
    if resize != old_resize and resize.rule == "stretch" and not is_aligned:
        raise UserError(
            "This model stretches every image to a height of INPUT.MIN_SIZE and a width of "
            f"INPUT.MAX_SIZE. Both must be multiples of {SIZE_MULTIPLE}, but they are "
            f"{resize.min_size} and {resize.max_size}."
        )
    detector.preprocessing = detector.preprocessing.model_copy(update={"resize": resize})


def _load_pretrained_detector(options: ModelOptions, classes: Sequence[str]) -> Detector:
    """Load `options.initial_model` and give it an output for each of `classes`."""
    detector = open_detector(*options.initial_model, options.class_names)
    model_name = " with ".join(filter(None, options.initial_model))
    log.info("Starting from %s", model_name)
    detector.score_threshold = None  # training changes the scores
    if not detector.has_trained_heads:
        detector.set_classes(classes)
        return detector
    if not has_class_names(detector):
        raise UserError(
            f"{model_name} has no class names to match to the dataset's. List all "
            f"{len(detector.classes)} in MODEL.CLASS_NAMES, in the order that it was trained with."
        )
    if new_classes := find_missing_classes(classes, detector.classes):
        log.warning(
            "%s has no class %s, which starts untrained", model_name, format_names(new_classes)
        )
    keep_classes = options.keep_classes
    if keep_classes is None:
        keep_classes = detector.keeps_other_classes
    if not keep_classes and (other_classes := find_missing_classes(detector.classes, classes)):
        log.info("Dropping its %d other classes; MODEL.KEEP_CLASSES keeps them", len(other_classes))
    detector.set_classes(classes, keep_classes)
    return detector

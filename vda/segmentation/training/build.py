"""Building the initial model, the samplers and the trainer of a segmentation run."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vda.data.classes import find_missing_classes, format_names, require_classes
from vda.data.images import read_image_size
from vda.data.segmentation.dataset import MaskDataset
from vda.data.segmentation.validation import CheckedDataset
from vda.engine import distributed
from vda.engine.adaptation import BatchSchedule
from vda.engine.device import Runtime
from vda.engine.trainer import Trainer
from vda.errors import UserError
from vda.segmentation.config import DEFAULT_HOLES, InputOptions, TrainConfig
from vda.segmentation.models import open_segmenter
from vda.segmentation.models.backbones import create_backbone
from vda.segmentation.models.base import Segmenter
from vda.segmentation.models.decoder import BackboneSegmenter
from vda.segmentation.models.feature_cache import FeatureCache
from vda.segmentation.training.datasets import RunDatasets
from vda.segmentation.training.objective import SegmentationBatchLoader, SegmentationObjective
from vda.segmentation.training.sampling import CropSampler, SamplerMixture

log = logging.getLogger(__name__)

FREQUENCY_SAMPLE_COUNT = 200  # crops on which the class frequencies are measured
MIN_CLASS_FREQUENCY = 1e-3  # bounds the weight of a rare class
# Appended to the run's seed, to make the samplers independent.
_TARGET_SEED_KEY, _REAL_LABELS_SEED_KEY, _FIRST_SOURCE_SEED_KEY = range(3)


def build_segmenter(config: TrainConfig, classes: Sequence[str]) -> Segmenter:
    """Load MODEL.WEIGHTS or create a model from the architecture keys, to predict `classes`."""
    options = config.model
    if options.weights:
        log.info("Starting from %s", options.weights)
        model = open_segmenter(options.weights)
        if new_classes := find_missing_classes(classes, model.classes):
            log.info("%s start untrained", format_names(new_classes))
        model.set_classes(classes)
    else:
        backbone = create_backbone(options.backbone.name, options.backbone.pretrained)
        if not (options.backbone.pretrained or options.backbone.lr_multiplier):
            log.warning("The backbone is random and frozen. Set MODEL.BACKBONE.LR_MULTIPLIER to 1.")
        model = BackboneSegmenter(backbone, classes, options.decoder)
    if not options.backbone.lr_multiplier:
        model.get_backbone().requires_grad_(False)
    model.set_image_size(config.input.min_size, config.input.max_size)
    model.precision = config.solver.precision
    return model


def build_trainer(
    config: TrainConfig, datasets: RunDatasets, single_process: bool = False
) -> Trainer:
    """Return this process's trainer for `config` and `datasets`.

    With `single_process`, the other processes of a distributed run take no part in it.
    """
    solver = config.solver
    rank, world_size = (
        (0, 1) if single_process else (distributed.get_rank(), distributed.get_world_size())
    )
    burn_in_passes = config.burn_in_steps * solver.accumulate
    schedule = BatchSchedule(
        solver.get_images_per_pass(world_size), burn_in_passes, rank, world_size
    )
    runtime = Runtime.choose(config.model.device, solver.precision)
    for name, covered_names in (config.input.fill_holes or {}).items():
        if covered_names != DEFAULT_HOLES.get(name):  # the default skips classes that are absent
            subject = "For INPUT.FILL_HOLES, the model"
            require_classes([name, *covered_names], datasets.classes, subject)
    torch.manual_seed(config.seed)
    model = build_segmenter(config, datasets.classes)
    if model.round_side(config.input.crop) < 2 * model.size_multiple:
        raise UserError(f"INPUT.CROP must be at least {2 * model.size_multiple} for this model")
    tests = [test.items[0].image for test in datasets.tests.values()]
    image_files = [*datasets.target_files, *tests, datasets.sources[0].dataset.items[0].image]
    model.image_size = read_image_size(image_files[0])

    source = _build_source_sampler(config, datasets, model)
    target = (
        build_target_sampler(config, model, datasets.target_files) if datasets.targets else None
    )
    frequencies = _measure_class_frequencies(source, len(datasets.classes))
    encoder = create_encoder(config, model, runtime)
    objective = SegmentationObjective(model, config, frequencies, encoder)
    objective.is_distributed = not single_process
    batches = SegmentationBatchLoader(source, target, schedule)
    worker_count = config.dataloader.get_worker_count(runtime)
    return Trainer(objective, batches, solver, runtime, config.seed, worker_count, single_process)


def create_encoder(config: TrainConfig, model: Segmenter, runtime: Runtime) -> FeatureCache | None:
    """Return a cache of the features of `model`, if its backbone is frozen and crops recur."""
    is_frozen = model.has_frozen_backbone and not config.model.backbone.lr_multiplier
    return FeatureCache(model, runtime) if is_frozen and config.input.views else None


def build_target_sampler(
    config: TrainConfig,
    model: Segmenter,
    files: Sequence[str],
    pseudo_labels: MaskDataset | None = None,
) -> SamplerMixture:
    """Return the sampler of the target images `files`, with their `pseudo_labels` if any."""
    sampler = CropSampler(
        files,
        pseudo_labels,
        None,
        get_target_input_options(config.input),
        model.preprocessing.resize,
        model.round_side(config.input.crop),
        (config.seed, _TARGET_SEED_KEY),
    )
    return SamplerMixture([sampler], [1])


def get_target_input_options(options: InputOptions) -> InputOptions:
    """Return `options` without the settings that make the source resemble the target."""
    return options.model_copy(update={"zoom": options.target_zoom, "fill_holes": None})


def _build_source_sampler(
    config: TrainConfig, datasets: RunDatasets, model: Segmenter
) -> SamplerMixture:
    def build_sampler(data: CheckedDataset, options: InputOptions, seed_key: int) -> CropSampler:
        files = [item.image for item in data.dataset.items]
        resize, size = model.preprocessing.resize, model.round_side(options.crop)
        return CropSampler(files, *data, options, resize, size, (config.seed, seed_key))

    samplers = [
        build_sampler(source, config.input, seed_key)
        for seed_key, source in enumerate(datasets.sources, _FIRST_SOURCE_SEED_KEY)
    ]
    weights = [*(config.datasets.train_weights or (len(sampler.files) for sampler in samplers))]
    if datasets.real_labels and config.adapt.real_labels:
        options = get_target_input_options(config.input)
        samplers.append(build_sampler(datasets.real_labels, options, _REAL_LABELS_SEED_KEY))
        fraction = config.adapt.real_labels.fraction
        weights.append(sum(weights) * fraction / (1 - fraction))
    return SamplerMixture(samplers, weights)


def _measure_class_frequencies(source: SamplerMixture, class_count: int) -> Tensor:
    """Return the (`class_count`,) fraction of each class among the pixels of `source`'s crops."""
    counts = np.zeros(class_count)
    view_count = source.samplers[0].options.views or FREQUENCY_SAMPLE_COUNT
    for index in range(min(view_count, FREQUENCY_SAMPLE_COUNT)):
        labels = source.choose_sampler(index).get_view(index)[1].numpy()
        counts += np.bincount(labels.ravel(), minlength=class_count)[:class_count]
    frequencies = np.maximum(counts / max(1, counts.sum()), MIN_CLASS_FREQUENCY)
    return torch.from_numpy(frequencies / frequencies.sum()).float()

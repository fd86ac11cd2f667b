"""Training and evaluating a segmentation model from a config: the functions behind `vda train`."""

import logging
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from vda.data.classes import deduplicate_classes, map_class_names, require_classes
from vda.detection.training.datasets import report_data_problems
from vda.engine import distributed
from vda.engine.distributed import Cluster
from vda.engine.run_directory import RunDirectory
from vda.engine.shared_burn_in import BURN_IN_INDEPENDENT_FIELDS, run_shared_burn_in
from vda.engine.trainer import Trainer
from vda.errors import UserError
from vda.files import compute_digest
from vda.outputs import OutputDirectory
from vda.segmentation.config import TrainConfig
from vda.segmentation.models import load_segmenter
from vda.segmentation.models.backbones import create_backbone
from vda.segmentation.training.build import build_target_sampler, build_trainer
from vda.segmentation.training.datasets import (
    RunDatasets,
    get_requested_classes,
    list_input_paths,
    open_run_datasets,
    open_tests,
)
from vda.segmentation.training.labeller import label_target
from vda.segmentation.training.objective import SegmentationBatchLoader, SegmentationObjective
from vda.segmentation.training.results import write_results

log = logging.getLogger(__name__)

# The inputs that affect the weights during burn-in.
BURN_IN_INPUT_KEYS = "DATASETS.TRAIN", "MODEL.WEIGHTS", "ADAPT.REAL_LABELS"


def train(
    config: TrainConfig,
    resume: bool = False,
    overwrite: bool = False,
    cluster: Cluster = Cluster(),  # noqa: B008 (it is frozen)
    shared_directory: Path | None = None,
) -> dict[str, Any]:
    """Train a segmentation model, then save and evaluate it in `config.output_dir`.

    The arguments and the result are those of `vda.detection.train.train`.
    """
    run_process = partial(_run_process, config, resume, overwrite, shared_directory)
    has_results = distributed.launch(run_process, config.model.device, cluster)
    return _get_run_directory(config).read_metrics() if has_results else {}


def evaluate_only(
    config: TrainConfig, resume: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Evaluate a model on DATASETS.TEST, as `vda.detection.train.evaluate_only` does."""
    if distributed.is_secondary_torchrun_process():
        return {}
    if not config.datasets.test:
        raise UserError("--eval-only needs a dataset in DATASETS.TEST")
    run_directory = _get_run_directory(config)
    model_name = (not resume and config.model.weights) or str(run_directory.model)
    model = load_segmenter(model_name, config.model.device, config.solver.precision)
    model.set_image_size(config.input.min_size, config.input.max_size)
    renamed_classes = map_class_names(model.classes, config.datasets.class_map)
    classes = get_requested_classes(config.datasets)
    require_classes(classes, deduplicate_classes([*model.classes, *renamed_classes]), model_name)
    tests = open_tests(config.datasets, classes or deduplicate_classes(renamed_classes))
    with run_directory.start_evaluation(overwrite) as destination:
        log.info("Evaluating %s", model_name)
        images = [test.get_images() for test in tests.values()]
        data_problems = report_data_problems({"DATASETS.TEST": images})
        summary = {"model": model_name, "data_problems": data_problems}
        return write_results(destination, model, tests, config, summary, [])


def build_checked_trainer(config: TrainConfig, datasets: RunDatasets) -> Trainer:
    """Return `build_trainer(config, datasets)`, after checking that any labeller loads."""
    if config.adapt.labeller and distributed.get_rank() == 0:
        create_backbone(config.adapt.labeller.backbone, pretrained=True)
    return build_trainer(config, datasets)


def _get_run_directory(config: TrainConfig) -> RunDirectory:
    run_directory = RunDirectory(config.output_dir, list_input_paths(config))
    if config.datasets.test:
        run_directory.result_files.append(run_directory.confusions)
    return run_directory


def _run_process(
    config: TrainConfig, resume: bool, overwrite: bool, shared_directory: Path | None
) -> None:
    """Run one process of `train`. Only the first process writes files."""
    run_directory = _get_run_directory(config)
    is_main_process = distributed.get_rank() == 0
    if is_main_process:
        run_directory.check_starting_model(config.model.weights)
        run_directory.check_available(config, resume, overwrite)
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vda-")))
        datasets = open_run_datasets(config, temporary_directory)
        trainer = build_checked_trainer(config, datasets)
        fingerprints = distributed.broadcast_object(
            is_main_process and datasets.compute_fingerprints(config)
        )
        if is_main_process:
            data_problems = datasets.report_problems()
            stack.enter_context(run_directory.start_run(config, resume, overwrite, fingerprints))
            if shared_directory:
                stack.enter_context(OutputDirectory(shared_directory).lock())

        method_names = list(config.adapt.enabled_methods)
        description = " + ".join(method_names) or "no adaptation"
        log.info("Training on %s with %s", trainer.runtime, description)
        trainer.resume(run_directory)
        if shared_directory:
            key = compute_digest(
                config.model_dump_json(exclude=BURN_IN_INDEPENDENT_FIELDS),
                config.adapt.real_labels,
                [fingerprints[key] for key in BURN_IN_INPUT_KEYS],
            )
            run_shared_burn_in(trainer, run_directory, shared_directory, key, config)
        if config.adapt.labeller and trainer.global_step < config.solver.max_iter:
            trainer.fit(run_directory, config.burn_in_steps)
            _use_labeller(trainer, config, datasets, run_directory.labels, temporary_directory)
        trainer.fit(run_directory)
        if not is_main_process:
            return

        model = cast(SegmentationObjective, trainer.objective).average.model
        # If a finished run was extended, these results describe its earlier model.
        run_directory.remove(
            *run_directory.result_files, run_directory.confusions, run_directory.evaluation
        )
        model.save(run_directory.model, replace=True)
        log.info("Saved %s", run_directory.model)
        summary = {
            "model": str(run_directory.model),
            "methods": method_names,
            "steps": trainer.global_step,
            "training_seconds": round(trainer.seconds, 1),
            "runtime": str(trainer.runtime),
            "data_problems": data_problems,
        }
        write_results(run_directory, model, datasets.tests, config, summary, trainer.history)


def _use_labeller(
    trainer: Trainer,
    config: TrainConfig,
    datasets: RunDatasets,
    directory: Path,
    temporary_directory: Path,
) -> None:
    """Make `trainer` sample the target images that the labeller labels in `directory`."""
    start_time = time.perf_counter()
    student = cast(SegmentationObjective, trainer.objective).student
    pseudo_labels = label_target(config, datasets, student, directory, temporary_directory)
    files = [item.image for item in pseudo_labels.items]
    target = build_target_sampler(config, student, files, pseudo_labels)
    trainer.batches = replace(cast(SegmentationBatchLoader, trainer.batches), target=target)
    trainer.seconds += time.perf_counter() - start_time

"""Training and evaluation of a pose regressor, from a config to a saved model and metrics."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from vda.classification.deep.network import Network
from vda.classification.results import ClassificationRunDirectory, list_problems
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS
from vda.data.input_paths import resolve_input_paths
from vda.data.samples.overlaps import compute_sample_digests, report_overlaps
from vda.data.samples.poses import PoseDataset, attach_poses, read_images, read_training_set
from vda.engine import distributed
from vda.engine.config import format_config
from vda.engine.device import Runtime
from vda.engine.distributed import Cluster
from vda.engine.trainer import Trainer
from vda.errors import UserError
from vda.files import compute_digest
from vda.pose.config import TrainConfig
from vda.pose.model import PoseRegressor, load_pose_regressor
from vda.pose.objective import PoseBatchLoader, PoseObjective
from vda.pose.results import write_results

log = logging.getLogger(__name__)

MIN_IMAGES_PER_PASS = 4  # A target dataset fills a quarter of a batch.


def train(
    config: TrainConfig,
    resume: bool = False,
    overwrite: bool = False,
    cluster: Cluster = Cluster(),  # noqa: B008 (it is frozen)
) -> dict[str, Any]:
    """Train, save and evaluate a pose regressor, as `vda.classification.deep.train.train` does."""
    if not config.datasets.train:
        raise UserError("DATASETS.TRAIN is empty: expected images with poses to train on")
    worker = partial(_run_training_process, config, resume, overwrite)
    if not distributed.launch(worker, config.model.device, cluster):
        return {}
    return _open_run_directory(config).read_metrics()


def evaluate_only(
    config: TrainConfig, resume: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Run the model in `config.output_dir` on DATASETS.TEST, and write to its `evaluation/`.

    `resume` and `overwrite` are ignored: an earlier evaluation is always replaced.
    """
    if distributed.is_secondary_torchrun_process():
        return {}
    if not config.datasets.test:
        raise UserError("--eval-only needs a dataset in DATASETS.TEST")
    run_directory = _open_run_directory(config)
    model = load_pose_regressor(run_directory.model, config.model.device)
    test_sets = _read_test_sets(config, model.names)
    destination = ClassificationRunDirectory(run_directory.evaluation)
    with run_directory.lock():
        run_directory.check_replaceable(destination.result_files, True)
        run_directory.remove(*destination.result_files)
        return write_results(destination, model, test_sets, {}, format_config(config))


def _open_run_directory(config: TrainConfig) -> ClassificationRunDirectory:
    datasets = config.datasets
    names = datasets.train, datasets.labeled, datasets.unlabeled, *datasets.test
    return ClassificationRunDirectory(config.output_dir, resolve_input_paths(names))


def _read_test_sets(config: TrainConfig, names: Sequence[str]) -> dict[str, PoseDataset]:
    paths = config.datasets.test
    return {path: attach_poses(read_images(path, TEST_SPLITS), names) for path in paths}


def _run_training_process(config: TrainConfig, resume: bool, overwrite: bool) -> None:
    """Run one rank of the training job. Only rank 0 writes to the run directory."""
    run_directory, rank = _open_run_directory(config), distributed.get_rank()
    if rank == 0:
        run_directory.check_available(config, resume, overwrite)
    batch_size = config.solver.get_images_per_pass(distributed.get_world_size())
    if batch_size < MIN_IMAGES_PER_PASS:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH gives {batch_size} images per forward pass; "
            f"expected at least {MIN_IMAGES_PER_PASS}"
        )
    datasets, method = config.datasets, config.adapt.method
    source, labelled, unlabelled = read_training_set(datasets.train), None, None
    if datasets.labeled and method != "source_only":
        labelled = read_training_set(datasets.labeled, source.names)
    if datasets.unlabeled and config.adapt.uses_confusion:
        unlabelled = read_images(datasets.unlabeled, TRAINING_SPLITS)
    test_sets = _read_test_sets(config, source.names)

    mean = source.poses.mean(0)
    deviation = np.where(np.ptp(source.poses, axis=0) > 0, source.poses.std(0), 1)

    def standardize_poses(dataset: PoseDataset) -> PoseDataset:
        return dataset._replace(poses=(dataset.poses - mean) / deviation)

    runtime = Runtime.choose(config.model.device, config.solver.precision)
    torch.manual_seed(config.seed)
    objective = PoseObjective(Network(config.model, len(source.names)), config)
    batches = PoseBatchLoader(
        standardize_poses(source),
        standardize_poses(labelled) if labelled else None,
        unlabelled,
        config,
        batch_size,
        rank,
    )
    worker_count = config.dataloader.get_worker_count(runtime)
    trainer = Trainer(objective, batches, config.solver, runtime, config.seed, worker_count)
    if rank:
        trainer.fit(run_directory)
        return

    supervised = {"DATASETS.TRAIN": source} | ({"DATASETS.LABELED": labelled} if labelled else {})
    fingerprints = {
        key: compute_digest(compute_sample_digests(dataset.samples), dataset.poses.tolist())
        for key, dataset in supervised.items()
    }
    samples_by_key = {key: [dataset.samples] for key, dataset in supervised.items()}
    problems = list_problems(dataset.samples for dataset in supervised.values())
    if unlabelled:
        fingerprints["DATASETS.UNLABELED"] = compute_digest(compute_sample_digests(unlabelled))
        problems += list_problems([unlabelled])
    samples_by_key["DATASETS.TEST"] = [dataset.samples for dataset in test_sets.values()]
    problems += report_overlaps(samples_by_key)
    with run_directory.start_run(config, resume, overwrite, fingerprints):
        log.info("Training on %s with %s", runtime, method)
        trainer.fit(run_directory)
        model = PoseRegressor(objective.average.model, source.names, mean, deviation, runtime)
        # If a finished run was extended, these files describe its earlier model.
        run_directory.remove(*run_directory.result_files, run_directory.evaluation)
        model.save(run_directory.model)
        summary = {
            "method": method,
            "seconds": round(trainer.seconds, 1),
            "data_problems": problems,
        }
        write_results(run_directory, model, test_sets, summary, format_config(config))

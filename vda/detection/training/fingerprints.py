"""The inputs of a training run: their paths, to protect them, and digests of their content."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vda.data.dataset import Dataset
from vda.data.fingerprints import compute_dataset_digest
from vda.data.input_paths import resolve_input_paths
from vda.detection.config import TrainConfig
from vda.fingerprints import compute_model_digest


def list_input_paths(config: TrainConfig) -> list[Path]:
    """Return the local files and directories that `config` names as datasets or models."""
    datasets, adapt = config.datasets, config.adapt
    names = [*datasets.train, *datasets.unlabeled, *datasets.test, *config.model.initial_model]
    names += [*adapt.input_models.values(), *adapt.input_datasets.values()]
    return resolve_input_paths(names)


def compute_fingerprints(
    config: TrainConfig,
    sources: Sequence[Dataset],
    targets: Sequence[Dataset],
    tests: Mapping[str, Dataset],
    method_datasets: Mapping[str, Dataset],
) -> dict[str, str]:
    """Return a digest of the content of every input of a run, by config key.

    Args:
        config: The run's settings, which name its models.
        sources: The datasets of DATASETS.TRAIN.
        targets: The datasets of DATASETS.UNLABELED.
        tests: The datasets of DATASETS.TEST, by name.
        method_datasets: The result of `open_method_datasets`.
    """
    return {
        "DATASETS.TRAIN": compute_dataset_digest(*sources),
        "DATASETS.UNLABELED": compute_dataset_digest(*targets),
        "DATASETS.TEST": compute_dataset_digest(*tests.values()),
        "MODEL.WEIGHTS": compute_model_digest(*config.model.initial_model),
        **{key: compute_model_digest(name) for key, name in config.adapt.input_models.items()},
        **{key: compute_dataset_digest(dataset) for key, dataset in method_datasets.items()},
    }

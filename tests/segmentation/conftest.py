import pytest

from tests.helpers.mask_datasets import write_shapes
from vda.segmentation.config import TrainConfig
from vda.segmentation.train import train

CONFIG_FILE = "configs/segmentation/own_data/source_only.yaml"


@pytest.fixture(scope="package", autouse=True)
def cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        directory = tmp_path_factory.mktemp("cache")
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
        yield directory


@pytest.fixture(scope="package")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for seed, (name, haze) in enumerate([("source", 0), ("target", 0.3), ("test", 0)]):
        write_shapes(root / name, seed=seed, haze=haze)
    return root


@pytest.fixture(scope="package")
def list_settings(shapes, tiny_dino):
    """Returns KEY VALUE pairs for a run of a few steps in `output`, updated by `overrides`."""

    def list_pairs(output, overrides=None):
        settings = {
            "DATASETS.TRAIN": shapes / "source",
            "DATASETS.UNLABELED": shapes / "target/images",
            "MODEL.BACKBONE.NAME": tiny_dino,
            "MODEL.DECODER": "{CHANNELS: 8, DETAIL_CHANNELS: 8, DROPOUT: 0.1}",
            "MODEL.DEVICE": "cpu",
            "INPUT": "{MIN_SIZE: 56, CROP: 42, VIEWS: 8}",
            "SOLVER": "{MAX_ITER: 4, IMS_PER_BATCH: 4, PRECISION: float32}",
            "OUTPUT_DIR": output,
        }
        return [
            str(item) for pair in [*settings.items(), *(overrides or {}).items()] for item in pair
        ]

    return list_pairs


@pytest.fixture(scope="package")
def make_config(list_settings):
    return lambda *arguments: TrainConfig.load(CONFIG_FILE, list_settings(*arguments))


@pytest.fixture(scope="package")
def segmentation_run(make_config, shapes, tmp_path_factory):
    """The directory of a run that has learned the shapes."""
    directory = tmp_path_factory.mktemp("segmentation") / "run"
    settings = {"SOLVER.MAX_ITER": 50, "SOLVER.BASE_LR": 0.02, "DATASETS.TEST": shapes / "test"}
    train(make_config(directory, settings))
    return directory

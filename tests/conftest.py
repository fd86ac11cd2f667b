import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from tests.helpers.support import SHARED, toy_config
from tests.helpers.zoo import create_zoo
from vda.cli import main
from vda.data.toy import generate
from vda.detection.train import train

# For Ultralytics as the tests' reference, here and in subprocesses.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        gpu_items = [item for item in items if item.get_closest_marker("cuda")]
        config.hook.pytest_deselected(items=gpu_items)
        items[:] = [item for item in items if item not in gpu_items]


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # these run before `seed_torch`, after any other test
        torch.manual_seed(1)  # not the tests' seed, so that their random weights differ


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


def get_shared_directory(tmp_path_factory, name, make):
    """Return a directory that `make` fills once, for all parallel workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with FileLock(root / f"{name}.lock"):
        if not (root / name).exists():
            make(root / name)
    return root / name


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def run_cli(capsys):
    """Run the command line in this process; return its exit code or message, and its output."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED / "data"


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A toy dataset of 12 frames per video, for runs that need not converge."""
    directory = tmp_path_factory.mktemp("world")
    generate(directory, frames=12)
    return directory


@pytest.fixture(scope="session")
def large_toy_data(tmp_path_factory):
    return get_shared_directory(
        tmp_path_factory, "large world", lambda directory: generate(directory, frames=192)
    )


@pytest.fixture(scope="session")
def trained_run(large_toy_data, tmp_path_factory) -> Path:
    """The run directory of a detector trained on the clear toy dataset."""

    def make(directory):
        test = large_toy_data / "clear/val/labels.json"
        settings = {"SOLVER.MAX_ITER": 300, "SOLVER.IMS_PER_BATCH": 8, "DATASETS.TEST": test}
        train(toy_config(large_toy_data, directory, settings))

    return get_shared_directory(tmp_path_factory, "trained", make)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return create_zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    """A DINOv2 with random weights."""
    from transformers import Dinov2Config, Dinov2Model

    directory = tmp_path_factory.mktemp("dino")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(directory)
    return directory

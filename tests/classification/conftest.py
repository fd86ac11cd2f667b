"""Fixtures of the classification tests."""

import numpy as np
import pytest

from tests.classification.datasets import CLEAN_IMAGES, LABELS, NOISY_IMAGES, SOURCE, TARGET


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """A directory with the test datasets as .npz files."""
    directory = tmp_path_factory.mktemp("samples")
    np.savez(directory / "source.npz", X=SOURCE, y=LABELS)
    np.savez(directory / "target.npz", X=TARGET, y=LABELS)
    np.savez(directory / "labelled.npz", X=TARGET[:6] + 0.01, y=LABELS[:6])
    np.savez(directory / "clean.npz", images=CLEAN_IMAGES, labels=LABELS)
    np.savez(directory / "noisy.npz", images=NOISY_IMAGES, labels=LABELS)
    np.savez(directory / "mislabelled.npz", images=NOISY_IMAGES, labels=LABELS[::-1])
    return directory


@pytest.fixture
def source_path(data_directory):
    return data_directory / "source.npz"


@pytest.fixture
def target_path(data_directory):
    return data_directory / "target.npz"


@pytest.fixture(autouse=True)
def temporary_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def small_embedding_plot(monkeypatch):
    """Keep t-SNE fast."""
    monkeypatch.setattr("vda.classification.embedding_plot.MAX_POINTS_PER_DOMAIN", 6)

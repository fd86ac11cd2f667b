import pytest

pytest.register_assert_rewrite("tests.data.formats.utilities")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """An empty cache for the boxes of masks. It is hidden, so format detection skips it."""
    directory = tmp_path / ".cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


@pytest.fixture
def root(tmp_path):
    """A dataset root with non-ASCII and glob characters, nested since readers search parents."""
    return tmp_path / "sets/a/données [1]"


@pytest.fixture
def coco_file(toy_data):
    return toy_data / "clear/val/labels.json"

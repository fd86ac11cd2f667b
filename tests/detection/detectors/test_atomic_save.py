"""Replacing a saved model is atomic."""

from pathlib import Path

import pytest

from tests.helpers.support import same_weights, tiny_detector
from vda.detection.detectors import load_detector, saved


@pytest.mark.parametrize("rename_count", range(5))
def test_interrupted_replacement_leaves_loadable_model(rename_count, tmp_path, monkeypatch):
    old_model, new_model = tiny_detector(), tiny_detector(classes=["dog"])
    old_model.save(tmp_path / "model")
    rename, renamed_paths = Path.replace, []

    def rename_or_interrupt(path, target):
        if len(renamed_paths) == rename_count:
            raise KeyboardInterrupt
        renamed_paths.append(rename(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_or_interrupt)
        new_model.save(tmp_path / "model", replace=True)
        raise KeyboardInterrupt
    expected = new_model if rename_count >= 2 else old_model
    assert same_weights(
        load_detector(tmp_path / "model", "cpu").state_dict(), expected.state_dict()
    )
    old_model.save(tmp_path / "model", replace=True)
    assert saved.read_metadata(tmp_path / "model").weights == saved.WEIGHTS_FILE_NAME

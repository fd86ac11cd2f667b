"""Writing and loading checkpoint files."""

import resource

import pytest
import torch

from vda.engine.checkpoint import load_checkpoint, save_checkpoint
from vda.errors import UserError


def test_failed_write_reports_cause_and_keeps_previous_checkpoint(tmp_path):
    path = tmp_path / "checkpoint.pt"
    save_checkpoint(path, {"weight": torch.ones(3)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(UserError, match=r"checkpoint\.pt: cannot write: File too large"):
            save_checkpoint(path, {"weight": torch.zeros(10**7)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_checkpoint(path)["weight"].tolist() == [1, 1, 1]
    assert list(tmp_path.iterdir()) == [path]


def test_load_rejects_corrupt_or_executable_checkpoint(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    path = tmp_path / "checkpoint.pt"
    torch.save({"format_version": 1, "objective": Payload()}, path)
    for content in path.read_bytes(), path.read_bytes()[:200], b"":
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"checkpoint\.pt: "):
            load_checkpoint(path)
    assert not (tmp_path / "executed").exists()

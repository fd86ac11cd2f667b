"""Launch checks and backend selection. test_resume.py runs several processes."""

import pytest
import torch

from vda.engine import distributed
from vda.engine.device import Runtime
from vda.engine.distributed import Cluster, choose_backend, launch
from vda.errors import UserError


def test_launch_rejects_more_torchrun_processes_than_gpus(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(distributed, "log_to_console", lambda quiet: None)
    monkeypatch.setattr(Runtime, "choose", lambda name: Runtime(torch.device(name), torch.float32))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="more processes than the 1 GPUs"):
        launch(print, "cuda", Cluster())


def test_launch_rejects_indexed_device_with_several_processes():
    with pytest.raises(UserError, match="would put every process on one GPU"):
        launch(print, "cpu:0", Cluster(2))


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_backend_is_nccl_only_if_available(monkeypatch, has_nccl, expected):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert (choose_backend("cuda"), choose_backend("cpu")) == (expected, "gloo")

"""Training and inference use only what torch implements for Apple's MPS.

The meta device substitutes for it: neither is a CPU or CUDA device, so both take the same branches.
"""

import re
from contextlib import nullcontext
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers.support import ALL_METHODS, METHODS, tiny_detector, toy_config
from vda.data.augmentation.photometric import AffineAugmentation
from vda.data.resize import Resize
from vda.detection.train import build_trainer
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine.device import Runtime
from vda.engine.distributed import Cluster, launch
from vda.engine.run_directory import RunDirectory
from vda.engine.trainer import Trainer
from vda.errors import UserError

aten = torch.ops.aten
META = torch.device("meta")


@cache
def read_missing_operators():
    """Return the ATen operators that have no MPS kernel in the installed torch's own table."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = re.sub(r"#.*", "", table).split("\n- func: ")[1:]
    entries = {entry.partition("(")[0]: entry for entry in entries}

    def has_kernel(entry):
        if re.search(r"^ +[\w, ]*\b(MPS|Composite\w+Autograd\w*)\b[\w, ]*:", entry, re.MULTILINE):
            return True
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return has_kernel(entries[delegate[1]])
        return "dispatch:" not in entry

    return {f"aten::{name}" for name, entry in entries.items() if not has_kernel(entry)}


class MpsAudit(TorchDispatchMode):
    """Collects the operations that MPS does not support. Every value read from the device is 1."""

    def __init__(self):
        super().__init__()
        self.operators, self.problems = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        result = self.run_operator(operator, arguments, keywords)
        leaves = tree_leaves((arguments, keywords, result))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        if any(tensor.is_meta for tensor in tensors):
            name = operator.name()
            self.operators.add(name)
            checks = {
                "no kernel": name in read_missing_operators(),
                "float64": any(
                    tensor.is_meta and tensor.dtype == torch.float64 for tensor in tensors
                ),
                "asynchronous copy": keywords.get("non_blocking"),
                "no gradient scaling": name.startswith("aten::_fused_"),
                "border padding": name == "aten::grid_sampler_2d" and arguments[3] == 1,
                "uint8": "upsample" in name and tensors[0].dtype == torch.uint8,
            }
            self.problems |= {f"{name}: {problem}" for problem, failed in checks.items() if failed}
        return result

    def run_operator(self, operator, arguments, keywords):
        first_argument = arguments[0] if arguments else None
        if torch.is_tensor(first_argument) and first_argument.is_meta:
            if operator is aten._to_copy.default and keywords.get("device", META).type == "cpu":
                return torch.ones(
                    first_argument.shape, dtype=keywords.get("dtype", first_argument.dtype)
                )
            if operator is aten._local_scalar_dense.default:
                return torch.ones((), dtype=first_argument.dtype).item()
            if operator.name() == "torchvision::nms":
                return torch.arange(len(first_argument), device=META)
        return operator(*arguments, **keywords)


@pytest.fixture
def audit(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # no meta support
    return MpsAudit()


def build_cpu_trainer(toy_data, directory, settings):
    config = toy_config(toy_data, directory, {"SOLVER.IMS_PER_BATCH": 2} | settings)
    return build_trainer(config, open_sources(config.datasets), open_targets(config, directory))


def move_to_meta(trainer):
    runtime = Runtime(META, torch.float32)
    return Trainer(trainer.objective, trainer.batches, trainer.solver, runtime, trainer.seed)


def test_audit_reports_unsupported_operations(audit):
    with audit:
        torch.ones(2, 2).to(META, non_blocking=True).double()
        torch.linalg.eig(torch.ones(2, 2, device=META))
    assert audit.problems == {
        "aten::_to_copy: asynchronous copy",
        "aten::_to_copy: float64",
        "aten::linalg_eig: no kernel",
    }


@pytest.mark.parametrize(
    "settings",
    [ALL_METHODS, METHODS["soft_teacher"] | METHODS["coral"] | {"SOLVER.OPTIMIZER": "sgd"}],
)
def test_training_step_uses_only_mps_operations(toy_data, tmp_path, audit, settings):
    trainer = move_to_meta(build_cpu_trainer(toy_data, tmp_path, settings | {"ADAPT.BURN_IN": 0}))
    with audit:
        next(trainer.iterate_steps())
    assert {"aten::convolution_backward", "aten::_foreach_lerp_.Scalar"} <= audit.operators
    assert audit.problems == set()


def test_inference_uses_only_mps_operations(audit, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: META)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    detector, image = tiny_detector().to(META).eval(), np.zeros((400, 600, 3), np.uint8)
    with audit:
        list(detector.predict([image]))
        for rule in "torchvision", "detectron2", "transformers":
            for min_size in 64, 256:
                Resize(min_size=min_size, rule=rule)(image, META)
        AffineAugmentation().apply(torch.ones(2, 3, 8, 8, device=META))
    assert {"torchvision::nms", "aten::grid_sampler_2d"} <= audit.operators
    assert audit.problems == set()


def test_resuming_cpu_checkpoint_disables_fused_optimizer(toy_data, tmp_path):
    trainer, run_directory = build_cpu_trainer(toy_data, tmp_path, {}), RunDirectory(tmp_path)
    trainer.fit(run_directory, until=1)
    resumed = move_to_meta(trainer)
    with pytest.warns(UserWarning, match="meta"):
        resumed.resume(run_directory)
    assert resumed.global_step == 1
    assert {group["fused"] for group in resumed.optimizer.param_groups} == {False}


def test_affine_augmentation_matches_border_padding(monkeypatch):
    pixels, grid = torch.rand(4, 3, 16, 16), torch.rand(4, 16, 16, 2) * 3 - 1.5
    expected = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    monkeypatch.setattr(F, "affine_grid", lambda *_, **__: grid)
    torch.testing.assert_close(AffineAugmentation().apply(pixels), expected)


def test_mps_is_opt_in_and_single_process(monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: mps)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert Runtime.choose().device.type == "cpu"
    assert Runtime.choose("mps") == Runtime(mps, torch.float32)
    with pytest.raises(UserError, match="one process only"):
        launch(print, "mps", Cluster(2))

"""Device and precision selection, and host synchronization during a training step."""

import warnings
from functools import partial

import pytest
import torch

from tests.helpers.support import ALL_METHODS, METHODS, toy_config
from vda.detection.ops import boxes
from vda.detection.train import build_trainer, train
from vda.detection.training.datasets import open_sources, open_targets
from vda.engine.device import Runtime
from vda.errors import UserError


def build_toy_trainer(toy_data, tmp_path, settings):
    config = toy_config(toy_data, tmp_path, {"ADAPT.BURN_IN": 0} | settings)
    return build_trainer(config, open_sources(config.datasets), open_targets(config, tmp_path))


@pytest.mark.parametrize("methods", [ALL_METHODS, METHODS["soft_teacher"] | METHODS["coral"]])
def test_step_reads_no_device_value_except_in_nms(toy_data, tmp_path, monkeypatch, methods):
    """Meta tensors have no data, so reading a value or mixing in a CPU tensor raises."""
    nms_device_types = []

    def keep_all_boxes(corners, scores, groups, iou_threshold):
        nms_device_types.append(corners.device.type)
        return torch.arange(len(corners), device=corners.device)

    monkeypatch.setattr(boxes, "batched_nms", keep_all_boxes)
    autocast = torch.autocast  # autocast does not support the meta device
    monkeypatch.setattr(torch, "autocast", lambda _, enabled: autocast("cpu", enabled=enabled))
    trainer = build_toy_trainer(toy_data, tmp_path, methods)
    objective = trainer.objective.to("meta")
    sum(objective(trainer.batches(0), 0).values()).backward()
    objective.after_step(0)
    assert all(value.is_meta for value in objective.get_statistics().values())
    assert set(nms_device_types) == {"meta"} and len(nms_device_types) <= 5


@pytest.mark.cuda
def test_cuda_step_synchronizes_only_in_nms(toy_data, tmp_path):
    steps = build_toy_trainer(
        toy_data, tmp_path, ALL_METHODS | {"MODEL.DEVICE": "cuda"}
    ).iterate_steps()
    next(steps)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    synchronizing_files = {
        warning.filename for warning in caught if "synchronizing" in str(warning.message)
    }
    assert all(file.endswith("_ops.py") or "torchvision" in file for file in synchronizing_files), (
        synchronizing_files
    )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_cuda_training_reaches_minimum_ap50(large_toy_data, tmp_path, precision):
    test_labels = large_toy_data / "clear/val/labels.json"
    settings = {"MODEL.DEVICE": "cuda", "SOLVER.PRECISION": precision, "SOLVER.MAX_ITER": 400}
    metrics = train(
        toy_config(
            large_toy_data, tmp_path, settings | ALL_METHODS | {"DATASETS.TEST": test_labels}
        )
    )
    assert metrics["test"][str(test_labels)]["AP50"] > 30


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_every_method_trains_in_reduced_precision(toy_data, tmp_path, precision):
    settings = ALL_METHODS | {
        "SOLVER.PRECISION": precision,
        "SOLVER.MAX_ITER": 2,
        "SOLVER.IMS_PER_BATCH": 2,
    }
    trainer = build_toy_trainer(toy_data, tmp_path, settings)
    assert all(value.isfinite() for values in trainer.iterate_steps() for value in values.values())
    assert all(
        parameter.dtype == torch.float32 and parameter.isfinite().all()
        for parameter in trainer.objective.parameters()
    )


@pytest.mark.parametrize("methods", [ALL_METHODS, METHODS["soft_teacher"]])
def test_autocast_preserves_gradient_paths(toy_data, tmp_path, methods):
    """Autocast's cache would reuse a cast of a weight that was first made without gradients."""

    def list_gradient_paths(precision):
        settings = {"SOLVER.PRECISION": precision, "SOLVER.IMS_PER_BATCH": 2}
        trainer = build_toy_trainer(toy_data, tmp_path, methods | settings)
        with trainer.runtime.autocast():
            losses = trainer.objective(trainer.batches(0), 0)
        parameters = {
            name: parameter
            for name, parameter in trainer.objective.named_parameters()
            if parameter.requires_grad
        }
        compute_gradients = partial(
            torch.autograd.grad, inputs=[*parameters.values()], retain_graph=True, allow_unused=True
        )
        return {
            (loss, name)
            for loss, value in losses.items()
            for name, gradient in zip(parameters, compute_gradients(value), strict=True)
            if gradient is not None
        }

    assert list_gradient_paths("bfloat16") == list_gradient_paths("float32") != set()


@pytest.mark.parametrize(
    ("is_native", "expected"), [(True, torch.bfloat16), (False, torch.float32)]
)
def test_cpu_uses_bfloat16_only_with_native_support(monkeypatch, is_native, expected):
    monkeypatch.setattr("vda.engine.device.has_native_cpu_bfloat16", lambda: is_native)
    assert Runtime.choose("cpu").dtype == expected


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_unavailable_device_error_names_device(name):
    with pytest.raises(UserError, match=name):
        Runtime.choose(name)

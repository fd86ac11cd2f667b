"""Time a segmentation training step against the same model and step in plain torch.

    python tools/benchmarks/segmentation_step.py [--device cuda] [--steps N]

It needs no network and no dataset: the weights and the images are random. Both sides start from
the same weights, get the same batches, and update an EMA. The script stops if their losses differ.
On a GPU, both use autocast.
"""

import argparse
import copy
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import Dinov2Config, Dinov2Model

from vda.engine.acceleration.layers import FastConv2d, OneDnnLinear
from vda.engine.device import Runtime
from vda.engine.trainer import Trainer
from vda.segmentation.config import TrainConfig
from vda.segmentation.models.backbones import Backbone, Dinov2Backbone, TimmBackbone
from vda.segmentation.models.decoder import BackboneSegmenter
from vda.segmentation.training.build import create_encoder
from vda.segmentation.training.objective import LoadedBatch, SegmentationObjective
from vda.segmentation.training.sampling import Crops

CONFIG_FILE = "configs/carla_to_camvid/source_only.yaml"
# The same images for both sides, and a step that is a function of the weights alone.
DETERMINISTIC_SETTINGS = "INPUT", "{COLOUR: 0, GREY: 0, BLUR: 0}", "MODEL.DECODER.DROPOUT", 0
DINOV2_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
CLASS_COUNT = 10
LABEL_BLOCK_SIZE = 18  # pixels of one random class
WARMUP_STEPS = 2
LOSS_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2, torch.float16: 1e-2}  # relative


class Case(NamedTuple):
    """A model, and whether plain torch also gets the backbone's features for free."""

    name: str
    is_dinov2: bool
    plain_has_features: bool = False


CASES = (
    Case("frozen DINOv2-small, as in carla_to_camvid", is_dinov2=True),
    Case("its decoder alone, on features in memory", is_dinov2=True, plain_has_features=True),
    Case("ResNet-18, fine-tuned", is_dinov2=False),
)


def compare_segmentation_steps(device: str = "auto", step_count: int = 5) -> dict[str, float]:
    """Print the median time of `step_count` steps of each side on `device`.

    Returns:
        For each case's name, the time of plain torch divided by vda's.
    """
    runtime, speedups = Runtime.choose(device), {}
    for case in CASES:
        with (
            tempfile.TemporaryDirectory() as cache_directory,
            mock.patch.dict(os.environ, XDG_CACHE_HOME=cache_directory),
        ):
            vda_seconds, plain_seconds = _time_case(case, runtime, step_count)
        speedups[case.name] = plain_seconds / vda_seconds
        print(
            f"{case.name}, on {runtime}: vda {1000 * vda_seconds:.0f} ms, plain torch "
            f"{1000 * plain_seconds:.0f} ms, {speedups[case.name]:.2f} times as fast"
        )
    return speedups


def _time_case(case: Case, runtime: Runtime, step_count: int) -> tuple[float, float]:
    """Return the median seconds of vda's step and of plain torch's, which alternate."""
    torch.manual_seed(0)
    settings = [*DETERMINISTIC_SETTINGS, "MODEL.BACKBONE.LR_MULTIPLIER", int(not case.is_dinov2)]
    config = TrainConfig.load(CONFIG_FILE, [*settings, "SOLVER.BASE_LR", 1e-4])
    backbone: Backbone
    if case.is_dinov2:
        backbone = Dinov2Backbone(Dinov2Model(Dinov2Config.from_dict(DINOV2_SMALL))).requires_grad_(
            False
        )
    else:
        backbone = TimmBackbone("resnet18", download=False, frozen_norms=True)
    model = BackboneSegmenter(backbone, [*map(str, range(CLASS_COUNT))], config.model.decoder)
    size, batch_size = model.round_side(config.input.crop), config.solver.ims_per_batch
    blocks = torch.randint(CLASS_COUNT, (batch_size, 1, *[size // LABEL_BLOCK_SIZE] * 2)).byte()
    crops = Crops(
        torch.randint(256, (batch_size, size, size, 3)).byte(), F.interpolate(blocks, size)[:, 0]
    )

    plain_steps = _iterate_plain_steps(_build_plain_model(model), config, crops, runtime, case)
    frequencies = torch.full([CLASS_COUNT], 1 / CLASS_COUNT)
    encoder = create_encoder(config, model, runtime)
    objective = SegmentationObjective(model, config, frequencies, encoder)
    trainer = Trainer(objective, lambda _: LoadedBatch(crops, None), config.solver, runtime, 0)
    vda_steps = (metrics["loss/total"] for metrics in trainer.iterate_steps())

    # With other processes running, only CPU time measures the work of one thread.
    is_single_thread = runtime.device.type == "cpu" and torch.get_num_threads() == 1
    clock: Callable[[], float] = time.process_time if is_single_thread else time.perf_counter
    durations: tuple[list[float], list[float]] = [], []
    for _ in range(WARMUP_STEPS + step_count):
        losses = []
        for steps, side_durations in zip((vda_steps, plain_steps), durations, strict=True):
            start_time = clock()
            losses.append(next(steps).item())  # waits for the device
            side_durations.append(clock() - start_time)
        if abs(losses[0] / losses[1] - 1) > LOSS_TOLERANCE[runtime.dtype]:
            raise SystemExit(f"{case.name}: vda's loss is {losses[0]}, plain torch's {losses[1]}")
    vda_seconds, plain_seconds = (statistics.median(times[WARMUP_STEPS:]) for times in durations)
    return vda_seconds, plain_seconds


def _build_plain_model(model: BackboneSegmenter) -> BackboneSegmenter:
    """Return a copy of `model` with stock layers, in torch's default memory format."""
    plain_model = copy.deepcopy(model)
    if isinstance(model.backbone, TimmBackbone):
        stock_backbone = timm.create_model("resnet18", features_only=True)
        stock_backbone.load_state_dict(model.backbone.model.state_dict(), strict=False)
        for module in stock_backbone.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        plain_model.backbone.model = stock_backbone
    for module in plain_model.modules():
        if isinstance(module, FastConv2d | OneDnnLinear):
            module.__class__ = type(module).__base__  # type: ignore[assignment]
    return plain_model.to(memory_format=torch.contiguous_format)


def _iterate_plain_steps(
    model: BackboneSegmenter, config: TrainConfig, crops: Crops, runtime: Runtime, case: Case
) -> Iterator[Tensor]:
    """Train `model` on `crops` as a torch tutorial would, and yield each step's loss."""
    model.to(runtime.device).train().backbone.eval()
    trained_module = model.decoder if case.is_dinov2 else model
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=config.solver.weight_decay)
    scaler = torch.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
    average = AveragedModel(trained_module, multi_avg_fn=get_ema_multi_avg_fn())
    images, features = crops.images.permute(0, 3, 1, 2).contiguous(), None
    for step in itertools.count():
        optimizer.param_groups[0]["lr"] = config.solver.get_learning_rate(step)
        pixels, labels = images.to(runtime.device) / 255, crops.labels.to(runtime.device).long()
        with runtime.autocast():
            if case.plain_has_features and features is None:
                features = [level.contiguous() for level in model.encode(pixels)]
            logits = F.interpolate(model(pixels, features), labels.shape[1:])
            loss = F.cross_entropy(logits, labels)
            if config.loss.jaccard:
                probabilities = logits.float().softmax(1)
                one_hot = F.one_hot(labels, CLASS_COUNT).permute(0, 3, 1, 2)
                intersections = (probabilities * one_hot).sum((0, 2, 3))
                unions = (probabilities + one_hot).sum((0, 2, 3)) - intersections
                loss = loss + config.loss.jaccard * (1 - intersections / unions).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, config.solver.clip_norm or torch.inf)
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(trained_module)
        yield loss.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    compare_segmentation_steps(arguments.device, arguments.steps)

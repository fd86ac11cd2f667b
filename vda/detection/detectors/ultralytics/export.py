"""Writing a checkpoint that Ultralytics loads, trains and exports without vda."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vda.data.batches import round_up_to_multiple
from vda.detection.detectors.outputs import OutputNames, format_output_names
from vda.detection.detectors.saved import Preprocessing
from vda.detection.detectors.ultralytics import library
from vda.detection.detectors.ultralytics.architecture import Architecture
from vda.detection.detectors.ultralytics.letterbox import IDENTITY_NORMALIZATION
from vda.detection.detectors.ultralytics.network import YoloNetwork
from vda.detection.detectors.weights import StateDict

log = logging.getLogger(__name__)

LICENSE = "AGPL-3.0 (https://ultralytics.com/license)"
POINTWISE_LAYER = [-1, 1, "nn.Conv2d", [3, 3, 1]]  # from, repeats, module and arguments


@torch.no_grad()
def write_checkpoint(
    network: YoloNetwork,
    architecture: Architecture,
    output_names: OutputNames,
    preprocessing: Preprocessing,
    path: Path,
) -> None:
    """Write `network` to `path` in float32, as an unfused `DetectionModel`.

    The normalization of `preprocessing` becomes a new first layer, and its size is `imgsz`.
    """
    state_dict = network.state_dict()
    if (preprocessing.mean, preprocessing.std) != IDENTITY_NORMALIZATION:
        architecture, state_dict = _prepend_normalization(architecture, state_dict, preprocessing)
    model = architecture.build_model(len(output_names))
    model.load_state_dict(model.state_dict() | state_dict)

    resize = preprocessing.resize
    height, width = map(round_up_to_multiple, (resize.min_size, resize.max_size))
    if height % (stride := max(network.strides)) or width % stride:
        log.warning(
            "Ultralytics will round imgsz [%d, %d] up to a multiple of %d, which changes the boxes",
            *(height, width, stride),
        )
    arguments = {"task": "detect", "imgsz": width if height == width else [height, width]}
    model.args = arguments | architecture.loss_gains.model_dump()
    model.names = dict(enumerate(format_output_names(output_names)))
    model.nc = len(output_names)
    checkpoint = {"model": model.eval().requires_grad_(False), "train_args": model.args}
    with path.open("wb") as file:
        torch.save(checkpoint | {"version": library.__version__, "license": LICENSE}, file)


def _prepend_normalization(
    architecture: Architecture, state_dict: StateDict, preprocessing: Preprocessing
) -> tuple[Architecture, StateDict]:
    """Return the model with a 1x1 convolution in front, which applies the mean and std.

    Folding them into the first convolution would turn its zero padding into an extreme value.
    """
    config = architecture.config.copy()
    for section in "backbone", "head":
        config[section] = [[_increment_inputs(inputs), *rest] for inputs, *rest in config[section]]
    config["backbone"].insert(0, POINTWISE_LAYER)
    update = {"config": config, "activations": _increment_paths(architecture.activations)}
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])
    layer = {"model.0.weight": (1 / std).diag()[..., None, None], "model.0.bias": -mean / std}
    return architecture.model_copy(update=update), layer | _increment_paths(state_dict)


def _increment_inputs(inputs: Any) -> Any:
    """Add 1 to the layer index or indices `inputs`, except to negative ones, which are relative."""
    return inputs + (inputs >= 0) if isinstance(inputs, int) else [*map(_increment_inputs, inputs)]


def _increment_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with 1 added to the layer index in each key, a module or tensor path."""
    return {
        re.sub(r"\d+", lambda index: str(int(index[0]) + 1), path, count=1): value
        for path, value in values.items()
    }

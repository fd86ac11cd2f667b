"""Loading a YOLO from an Ultralytics checkpoint or from a saved model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from vda.data.batches import round_up_to_multiple
from vda.data.resize import Resize
from vda.detection.detectors.base import Detector
from vda.detection.detectors.outputs import assign_output_names
from vda.detection.detectors.saved import ModelMetadata, Preprocessing
from vda.detection.detectors.ultralytics.architecture import (
    CONFIG_KEYS,
    DETECTION_HEADS,
    Architecture,
    LossGains,
    describe_activations,
)
from vda.detection.detectors.ultralytics.checkpoint import Checkpoint, read_ultralytics_checkpoint
from vda.detection.detectors.ultralytics.detector import YoloDetector
from vda.detection.detectors.ultralytics.letterbox import IDENTITY_NORMALIZATION
from vda.detection.detectors.weights import StateDict, load_weights
from vda.errors import UserError, convert_to_user_error

log = logging.getLogger(__name__)

DEFAULT_IMAGE_SIZE = 640
# Heads that extend `Detect` with a branch for masks or keypoints.
EXTENDED_HEADS = "Segment", "Segment26", "Pose", "Pose26"
_BUILD_ERRORS = ValueError, LookupError, TypeError, AttributeError, RuntimeError, AssertionError


def open_model(name: str, weights: str, class_names: Sequence[str]) -> Detector:
    """Load the Ultralytics checkpoint at the path `name`.

    `weights` must be empty. `class_names`, if any, replace the checkpoint's.
    """
    if weights:
        raise UserError(f"{name}: an Ultralytics model has its own weights, so give none")
    with _convert_build_errors(name):
        checkpoint = read_ultralytics_checkpoint(Path(name))
        architecture = _read_architecture(checkpoint, name)
        stored_names = checkpoint.modules[""].names
        stored_names = [str(stored_names[index]) for index in range(len(stored_names))]
        output_count = len(checkpoint.state_dict[f"{_get_classifier_path(checkpoint)}.bias"])
        output_names = assign_output_names(class_names or stored_names, output_count, name)

        model = architecture.build_model(output_count)
        activations = _find_changed_activations(checkpoint, model)
        if activations:
            architecture = architecture.model_copy(update={"activations": activations})
            model = architecture.build_model(output_count)
        load_weights(model, _unfuse_norms(checkpoint.state_dict, model), name)
        resize = _read_resize(checkpoint, int(model.stride.max()))
        mean, std = IDENTITY_NORMALIZATION
        preprocessing = Preprocessing(resize=resize, mean=mean, std=std)
        return YoloDetector(model, architecture, output_names, preprocessing)


def restore_model(metadata: ModelMetadata, state_dict: StateDict) -> Detector:
    """Rebuild a saved detector from its `metadata` and `state_dict`."""
    architecture = Architecture.model_validate(metadata.architecture)
    model = architecture.build_model(len(metadata.output_names))
    detector = YoloDetector(model, architecture, metadata.output_names, metadata.preprocessing)
    detector.load_state_dict(state_dict)
    return detector


@contextmanager
def _convert_build_errors(name: str) -> Iterator[None]:
    """Convert the errors that a malformed description causes to a UserError about `name`."""
    with convert_to_user_error(name, "cannot build the Ultralytics model", *_BUILD_ERRORS):
        try:
            yield
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error


def _read_architecture(checkpoint: Checkpoint, source: str) -> Architecture:
    """Return the architecture of the detection part of `checkpoint`, which `source` names."""
    yaml = checkpoint.modules[""].yaml
    config = {key: yaml[key] for key in CONFIG_KEYS if key in yaml}
    *neck, (inputs, _, head_name, _) = config["head"]
    if head_name in EXTENDED_HEADS:
        log.warning("%s: vda uses only the boxes of this %s model", source, head_name)
        config["head"] = [*neck, [inputs, 1, "Detect", ["nc"]]]
    elif head_name not in DETECTION_HEADS:
        raise UserError(
            f"{source}: has the head {head_name}. vda supports Ultralytics' YOLO models for "
            "detection, instance segmentation and pose."
        )
    if (channel_count := yaml.get("channels", 3)) != 3:
        raise UserError(f"{source}: has {channel_count} input channels; vda supports 3")
    classifier_path = _get_classifier_path(checkpoint)
    if classifier_path not in checkpoint.modules:
        raise UserError(
            f"{source}: was saved after fuse() removed its one-to-many head. Use the best.pt that "
            "training wrote."
        )
    if classifier_path.replace("cv3", "one2one_cv3") not in checkpoint.modules:
        config.pop("end2end", None)
    return Architecture(
        config=config,
        class_tower_width=checkpoint.state_dict[f"{classifier_path}.weight"].shape[1],
        loss_gains=LossGains.model_validate(checkpoint.train_arguments),
    )


def _get_classifier_path(checkpoint: Checkpoint) -> str:
    """Return the module path of the classifier on the finest level."""
    return f"model.{len(checkpoint.modules['model']._modules) - 1}.cv3.0.2"


def _find_changed_activations(checkpoint: Checkpoint, model: Any) -> dict[str, Any]:
    """Return the activations of `checkpoint` that differ in the rebuilt `model`.

    A user can replace them without changing the YAML, and the defaults differ between releases.
    """
    rebuilt = describe_activations(dict(model.named_modules(remove_duplicate=False)))
    stored = describe_activations(checkpoint.modules)
    return {path: value for path, value in stored.items() if rebuilt.get(path, value) != value}


def _unfuse_norms(state_dict: StateDict, model: Any) -> StateDict:
    """Return `state_dict` with a batch norm of `model` for each bias that `fuse()` made of one."""
    state_dict = dict(state_dict)
    for path, module in model.named_modules():
        bias = state_dict.get(f"{path}.conv.bias")
        if bias is not None and hasattr(module, "bn") and f"{path}.bn.bias" not in state_dict:
            ones = torch.ones_like(bias)
            norm = {"weight": ones, "bias": bias}
            norm |= {"running_mean": 0 * ones, "running_var": ones - module.bn.eps}
            state_dict |= {f"{path}.bn.{name}": tensor for name, tensor in norm.items()}
    return state_dict


def _read_resize(checkpoint: Checkpoint, stride: int) -> Resize:
    """Return the resizing for the `imgsz` of `checkpoint`, rounded up to the model's `stride`."""
    size = checkpoint.train_arguments.get("imgsz", DEFAULT_IMAGE_SIZE)
    sides = [size] if isinstance(size, int) else size
    height, width = (round_up_to_multiple(side, stride) for side in (sides[0], sides[-1]))
    return Resize(min_size=height, max_size=width, rule="ultralytics")

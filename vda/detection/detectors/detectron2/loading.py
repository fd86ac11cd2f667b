"""Loading a detectron2 detector from a config and weights, or from a saved model."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathManager
from torch import nn

from vda.detection.detectors.base import Detector
from vda.detection.detectors.detectron2.config import (
    CONFIG_FILE_NAME,
    build_config,
    find_config,
    get_head_section,
    get_zoo_checkpoint_url,
    is_retinanet,
    read_config,
)
from vda.detection.detectors.detectron2.detector import Detectron2RCNN, Detectron2RetinaNet
from vda.detection.detectors.outputs import OutputNames, assign_output_names
from vda.detection.detectors.saved import ModelMetadata
from vda.detection.detectors.weights import (
    StateDict,
    extract_state_dict,
    get_class_names,
    load_weights,
    read_checkpoint,
)
from vda.errors import UserError, convert_to_user_error

log = logging.getLogger(__name__)

TIMM_PREFIX = "timm:"
# (pattern, replacement) pairs that convert the keys of a timm ResNet to detectron2's.
_TIMM_KEY_REPLACEMENTS: tuple[tuple[str, Any], ...] = (
    (r"^(conv1|bn1)", r"stem.\1"),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
)
# Keys in detectron2's ImageNet checkpoints that it ignores: the biases of MSRA's convolutions, and
# the classifier of a converted torchvision model.
_IGNORED_IMAGENET_KEY_PATTERN = r"\.(conv\d|shortcut)\.bias$|^stem\.fc\."


def open_model(name: str, weights: str, class_names: Sequence[str]) -> Detector:
    """Load a detectron2 detector.

    Args:
        name: A YAML config, a model zoo name, or a directory with config.yaml.
        weights: A checkpoint's path or URL, or `timm:NAME`. It may hold only a backbone. If empty,
            the model zoo's checkpoint for the config is used, or else the config's MODEL.WEIGHTS.
        class_names: Names that override those of the checkpoint and the dataset, if any.
    """
    config_path = Path(name) / CONFIG_FILE_NAME if Path(name).is_dir() else find_config(name)
    config = read_config(config_path)
    weights = weights or get_zoo_checkpoint_url(config_path) or _find_weights(config, config_path)
    if weights.startswith(TIMM_PREFIX):
        checkpoint = _convert_timm_resnet(weights, config)
    else:
        checkpoint = _fetch_checkpoint(weights)
    state_dict = extract_state_dict(checkpoint)
    if checkpoint.get("matching_heuristics"):
        is_caffe2 = checkpoint.get("__author__") == "Caffe2"
        state_dict = _align_keys(state_dict, _build_model(config, config_path), is_caffe2)

    class_count = _count_classes(state_dict)
    has_heads = class_count > 0
    output_count = class_count if has_heads else 1
    get_head_section(config).NUM_CLASSES = output_count
    model = _build_model(config, config_path)
    _load_state_dict(model, state_dict, weights, backbone_only=not has_heads)
    if not class_names:
        class_names = get_class_names(checkpoint) or _get_dataset_class_names(config, class_count)
    output_names = assign_output_names(class_names if has_heads else (), output_count, weights)
    detector = _wrap_model(model, config, output_names)
    detector.has_trained_heads = has_heads
    return detector


def restore_model(metadata: ModelMetadata, state_dict: StateDict) -> Detector:
    """Rebuild a saved detector from its `metadata` and `state_dict`."""
    config = build_config(metadata.architecture, "the saved model")
    output_names = metadata.output_names[: get_head_section(config).NUM_CLASSES]
    detector = _wrap_model(_build_model(config, "the saved model"), config, output_names)
    detector.load_state_dict(state_dict)
    return detector


def _build_model(config: CfgNode, source: object) -> Any:
    error_types = KeyError, AssertionError, ValueError, TypeError, IndexError, ImportError
    with convert_to_user_error(source, "detectron2 cannot build this model", *error_types):
        return build_model(config)


def _wrap_model(model: Any, config: CfgNode, output_names: OutputNames) -> Detector:
    wrapper = Detectron2RetinaNet if is_retinanet(config) else Detectron2RCNN
    return wrapper(model, config, output_names)


def _find_weights(config: CfgNode, config_path: Path) -> str:
    """Return the path or URL of the weights that belong to `config`, read from `config_path`."""
    # In a run's config.yaml, MODEL.WEIGHTS is the initialization, not the trained model.
    is_run_config = config_path.name == CONFIG_FILE_NAME
    final_path = config_path.with_name("model_final.pth")
    if is_run_config and final_path.is_file():
        log.info("Using %s", final_path)
        return str(final_path)
    if not (weights := config.MODEL.WEIGHTS):
        raise UserError(f"{config_path}: names no MODEL.WEIGHTS. Give a weights file.")
    if not is_run_config and Path(weights).is_absolute() and Path(weights).is_file():
        return weights
    # A run's or an export's directory may have been moved or copied since the path was written.
    file_name = re.split(r"[/\\]", weights)[-1]
    sibling_path = config_path.with_name(file_name or CONFIG_FILE_NAME)
    return str(sibling_path) if sibling_path.is_file() else weights


def _fetch_checkpoint(source: str) -> Mapping[str, Any]:
    """Read the checkpoint at the path or URL `source`, in detectron2's or Caffe2's format."""
    PathManager.set_logging(False)  # disables iopath's telemetry, which prints a traceback
    with convert_to_user_error(source, "cannot get the weights", AssertionError, ValueError):
        path = Path(PathManager.get_local_path(source))
    checkpoint = read_checkpoint(path)
    if path.suffix.lower() == ".pkl" and "model" not in checkpoint:
        blobs = extract_state_dict(checkpoint)
        blobs = {key: value for key, value in blobs.items() if not key.endswith("_momentum")}
        return {"model": blobs, "__author__": "Caffe2", "matching_heuristics": True}
    return checkpoint


def _convert_timm_resnet(source: str, config: CfgNode) -> Mapping[str, Any]:
    """Return the ResNet `timm:NAME` as a checkpoint; set its input and strides in `config`."""
    import timm  # a slow import

    with convert_to_user_error(source, "cannot get the weights", RuntimeError, ValueError):
        resnet: Any = timm.create_model(source.removeprefix(TIMM_PREFIX), pretrained=True)
    config.INPUT.FORMAT = "RGB"
    config.MODEL.RESNETS.STRIDE_IN_1X1 = False
    config.MODEL.PIXEL_MEAN = [255 * value for value in resnet.pretrained_cfg["mean"]]
    config.MODEL.PIXEL_STD = [255 * value for value in resnet.pretrained_cfg["std"]]
    state_dict = {}
    for key, value in resnet.state_dict().items():
        for pattern, replacement in _TIMM_KEY_REPLACEMENTS:
            key = re.sub(pattern, replacement, key)
        state_dict[key] = value
    return {"model": state_dict, "matching_heuristics": True}


def _align_keys(state_dict: StateDict, model: nn.Module, is_caffe2: bool) -> StateDict:
    """Match keys to those of `model` by suffix, as detectron2 does for pretrained backbones."""
    logging.getLogger("detectron2.checkpoint").addHandler(logging.NullHandler())
    with convert_to_user_error(
        "the weights", "their keys match no detectron2 model", AssertionError, ValueError
    ):
        return align_and_update_state_dicts(model.state_dict(), state_dict, c2_conversion=is_caffe2)


def _count_classes(state_dict: StateDict) -> int:
    """Return the class count of the heads in `state_dict`, or 0 if it holds only a backbone."""
    if (bias := state_dict.get("roi_heads.box_predictor.cls_score.bias")) is not None:
        return len(bias) - 1  # without the background
    if (bias := state_dict.get("head.cls_score.bias")) is not None:
        # RetinaNet has A * classes logits and A * 4 deltas per cell.
        return 4 * len(bias) // len(state_dict.get("head.bbox_pred.bias", bias))
    return 0


def _load_state_dict(model: Any, state_dict: StateDict, source: str, backbone_only: bool) -> None:
    """Load `state_dict`. With `backbone_only`, the other layers keep their initial weights."""
    initial_state = model.state_dict()
    if backbone_only:
        backbone_state = {
            key: value
            for key, value in state_dict.items()
            if key in initial_state or not re.search(_IGNORED_IMAGENET_KEY_PATTERN, key)
        }
        head_state = {
            key: value for key, value in initial_state.items() if not _is_imagenet_key(key)
        }
        state_dict = head_state | backbone_state
    # Reject unexpected keys in a stage that the model has, such as the extra blocks of a deeper
    # ResNet. detectron2 would only warn.
    stage_names = set(map(_get_stage_name, initial_state))
    for key in load_weights(model, state_dict, source):
        is_ignorable = key.endswith("num_batches_tracked") or "anchors" in key
        if _get_stage_name(key) in stage_names and not is_ignorable:
            raise UserError(f"{source}: does not fit this config: unexpected key {key}")


def _get_stage_name(key: str) -> str:
    """Return the stage of a state dict `key`, such as "res4" or "box_head"."""
    return re.sub(r"^(backbone|roi_heads)\.(bottom_up\.)?", "", key).partition(".")[0]


def _is_imagenet_key(key: str) -> bool:
    """Return whether an ImageNet ResNet has `key`. Deformable offsets start at zero instead."""
    return bool(re.search(r"\.(stem|res\d)\.", key)) and "conv2_offset" not in key


def _get_dataset_class_names(config: CfgNode, class_count: int) -> list[str]:
    """Return the names of a registered dataset in DATASETS.TRAIN with `class_count` classes."""
    for dataset in config.DATASETS.TRAIN:
        names = MetadataCatalog.get(dataset).get("thing_classes", ())
        if len(names) == class_count:
            return names
    return []

"""Reading and validating detectron2's YAML configs, without executing code from them."""

import json
import re
import warnings
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import detectron2
from detectron2.config import CfgNode, get_cfg
from ruamel.yaml.constructor import ConstructorError, SafeConstructor

from vda.detection.ops.boxes import IOU_LOSSES
from vda.engine.config import (
    SHIPPED_CONFIG_DIRECTORY,
    flatten_settings,
    merge_settings,
    read_config_layers,
)
from vda.errors import UserError, convert_to_user_error

Settings = dict[str, Any]

CONFIG_FILE_NAME = "config.yaml"  # in a run or export directory

_PACKAGE_DIRECTORY = Path(detectron2.__file__).parent
_INSTALLED_ZOO_DIRECTORY = _PACKAGE_DIRECTORY / "model_zoo/configs"
# The model zoo's configs are inside an installed package, and beside it in a source checkout.
ZOO_DIRECTORY = (
    _INSTALLED_ZOO_DIRECTORY
    if _INSTALLED_ZOO_DIRECTORY.is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)

# For each key, a pattern of Adaptive Teacher's class names and the equivalent detectron2 class.
# Its subclasses change only training, so the networks are the same.
CLASS_ALIASES = {
    "MODEL.META_ARCHITECTURE": (r".*PseudoLabGeneralizedRCNN", "GeneralizedRCNN"),
    "MODEL.PROPOSAL_GENERATOR.NAME": (r"PseudoLabRPN", "RPN"),
    "MODEL.ROI_HEADS.NAME": (r"StandardROIHeadsPseudoLab", "StandardROIHeads"),
}
MODEL_OVERRIDES = {"MASK_ON": False, "KEYPOINT_ON": False, "DEVICE": "cpu"}
# The supported values of the keys for which detectron2 allows others too.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "VERSION": (2,),  # version 1 has other key names for anchors and the RPN
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN", "RetinaNet"),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.RPN.HEAD_NAME": ("StandardRPNHead",),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.ROI_HEADS.NAME": ("StandardROIHeads", "Res5ROIHeads"),
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": ("ROIAlignV2", "ROIAlign"),
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "INPUT.FORMAT": ("BGR", "RGB"),
    **{
        f"MODEL.{stage}.IOU_LABELS": ([0, 1], [0, -1, 1])
        for stage in ("RPN", "ROI_HEADS", "RETINANET")
    },
    **{
        f"MODEL.{stage}.BBOX_REG_LOSS_TYPE": ("smooth_l1", *IOU_LOSSES)
        for stage in ("RPN", "ROI_BOX_HEAD", "RETINANET")
    },
}
# RetinaNet's anchor sizes without spaces: three scales per octave of the captured base sizes.
_ANCHOR_SIZES_PATTERN = r"\[\[x,x\*2\*\*\(1\.0/3\),x\*2\*\*\(2\.0/3\)\]forxin(\[[\d.,]+\])\]"


class _ConfigConstructor(SafeConstructor):
    """A safe YAML constructor that also accepts the Python tags in detectron2's configs."""

    def construct_anchor_sizes(self, node: Any) -> list[list[float]]:
        """Compute RetinaNet's anchor sizes, the only `eval` expression in the model zoo."""
        text = "".join(map(str, self.construct_sequence(node))).replace(" ", "")
        if not (match := re.fullmatch(_ANCHOR_SIZES_PATTERN, text)):
            problem = "it would run code; write the values out instead"
            raise ConstructorError(None, None, problem, node.start_mark)
        base_sizes = json.loads(match[1])
        return [[size * 2 ** (step / 3) for step in range(3)] for size in base_sizes]


_ConfigConstructor.add_constructor(
    "tag:yaml.org,2002:python/object/apply:eval", _ConfigConstructor.construct_anchor_sizes
)
_ConfigConstructor.add_constructor(
    "tag:yaml.org,2002:python/tuple", _ConfigConstructor.construct_yaml_seq
)


def find_config(name: str, directory: Path = Path()) -> Path:
    """Find the config `name` in `directory`, among vda's configs, or in the model zoo."""
    requested_path = Path(name.removeprefix("detectron2://")).expanduser()
    for path in (
        directory / requested_path,
        SHIPPED_CONFIG_DIRECTORY.parent / requested_path,
        ZOO_DIRECTORY / requested_path,
        ZOO_DIRECTORY / f"{requested_path}.yaml",
    ):
        if path.is_file() and path.suffix != ".py":
            return path
    if requested_path.suffix == ".py":
        raise UserError(f"{name}: vda reads detectron2's YAML configs, not Python ones")
    raise UserError(
        f"{directory / requested_path}: no such config file, and none in detectron2's model zoo"
    )


def get_zoo_checkpoint_url(path: Path) -> str:
    """Return the URL of the trained weights for the model zoo config `path`, or else ""."""
    if not path.is_relative_to(ZOO_DIRECTORY):
        return ""
    with warnings.catch_warnings(action="ignore"):  # detectron2 imports a deprecated module
        from detectron2.model_zoo import get_checkpoint_url
    try:
        return get_checkpoint_url(path.relative_to(ZOO_DIRECTORY).as_posix())
    except RuntimeError:
        return ""


def read_config(path: Path) -> CfgNode:
    """Read the config `path` with its `_BASE_` files, and validate it with `build_config`."""
    layers = [layer for _, layer in read_config_layers(path, find_config, _ConfigConstructor)]
    settings: Settings = reduce(merge_settings, layers, {})
    is_vda_config = "ADAPT" in settings or "MODEL.CONFIG" in flatten_settings(settings)
    if is_vda_config or "MODEL" not in settings:
        raise UserError(f"{path}: not a detectron2 config")
    return build_config(settings, path)


def build_config(settings: Settings, source: object) -> CfgNode:
    """Merge `settings` into detectron2's defaults, with the mask and keypoint heads disabled.

    Raises:
        UserError: If a value is invalid or unsupported. The message names `source`.
    """
    config = get_cfg()
    config.set_new_allowed(True)  # ALDI's keys, or those of another version of detectron2
    with convert_to_user_error(source, "not a valid detectron2 config", ValueError, AssertionError):
        config.merge_from_other_cfg(CfgNode(merge_settings(settings, {"MODEL": MODEL_OVERRIDES})))
    for key, (pattern, class_name) in CLASS_ALIASES.items():
        if re.fullmatch(pattern, flatten_settings(config)[key]):
            config.merge_from_list([key, class_name])
    values = flatten_settings(config)
    for key, choices in SUPPORTED_VALUES.items():
        if values.get(key, choices[0]) not in choices:
            supported = " and ".join(map(str, choices))
            raise UserError(f"{source}: {key} is {values[key]}; vda supports {supported}")
    return config


def get_changed_settings(config: CfgNode, include_unknown_keys: bool) -> Settings:
    """Return the non-default values of `config` as JSON, which any detectron2 version can read.

    Keys that detectron2 does not define are omitted, unless `include_unknown_keys`.
    """

    def diff_settings(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
        changed = {}
        for key, value in values.items():
            if value != defaults.get(key) and (include_unknown_keys or key in defaults):
                is_section = isinstance(value, Mapping)
                changed[key] = diff_settings(value, defaults.get(key, {})) if is_section else value
        return changed

    # The round trip through JSON makes tuples and lists compare equal.
    values, defaults = (json.loads(json.dumps(node, default=str)) for node in (config, get_cfg()))
    return {"VERSION": config.VERSION, **diff_settings(values, defaults)}


def is_retinanet(config: CfgNode) -> bool:
    """Return whether `config` describes a RetinaNet rather than an R-CNN."""
    return config.MODEL.META_ARCHITECTURE == "RetinaNet"


def get_head_section(config: CfgNode) -> CfgNode:
    """Return the section of `config` that holds the model's NUM_CLASSES."""
    return config.MODEL.RETINANET if is_retinanet(config) else config.MODEL.ROI_HEADS

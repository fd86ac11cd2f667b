"""Creating a torchvision detector, or loading it from COCO weights, a checkpoint or a directory."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torchvision
from pydantic import TypeAdapter

from vda.data.classes import normalize_class_name
from vda.detection.detectors.base import Detector
from vda.detection.detectors.outputs import (
    PLACEHOLDER_NAMES,
    OutputNames,
    assign_output_names,
    make_output_names,
)
from vda.detection.detectors.saved import ModelMetadata, Preprocessing
from vda.detection.detectors.torchvision import hubconf
from vda.detection.detectors.torchvision.architectures import (
    BuiltinArchitecture,
    CompactArchitecture,
    TimmArchitecture,
)
from vda.detection.detectors.torchvision.detector import wrap_model
from vda.detection.detectors.weights import (
    StateDict,
    extract_state_dict,
    get_class_names,
    load_weights,
    read_checkpoint,
)
from vda.errors import UserError, convert_to_user_error

log = logging.getLogger(__name__)

BUILTIN_NAMES = torchvision.models.list_models(include=["fasterrcnn_*", "retinanet_*", "fcos_*"])
RETINANET_ANCHORS_PER_CELL = 9  # 3 scales x 3 aspect ratios
BACKGROUND_NAMES = {*PLACEHOLDER_NAMES, "background"}
_ARCHITECTURE_PARSER: Any = TypeAdapter(
    TimmArchitecture | BuiltinArchitecture | CompactArchitecture
)


def create_detector(
    architecture: TimmArchitecture | CompactArchitecture,
    classes: Sequence[str],
    download: bool = True,
) -> Detector:
    """Create a detector with untrained heads on a timm backbone.

    Args:
        architecture: The settings of a Faster R-CNN, or of the compact FCOS model.
        classes: The class names, without the background.
        download: Whether to load the backbone's pretrained weights, if `architecture` uses them.
    """
    field_names = {*TimmArchitecture.model_fields, *CompactArchitecture.model_fields}
    settings = architecture.model_dump(mode="json", include=field_names)
    subject = f"a detector on MODEL.BACKBONE.NAME {architecture.backbone.name}"
    with convert_to_user_error(
        subject, "cannot build it or get its weights", RuntimeError, ValueError
    ):
        model = hubconf.build_model(settings, len(classes) + 1, download)
    detector = wrap_model(model, settings, (None, *classes))
    detector.has_trained_heads = False
    return detector


def open_model(name: str, weights: str, class_names: Sequence[str]) -> Detector:
    """Load a torchvision detector.

    Args:
        name: One of `BUILTIN_NAMES`, or a directory that `vda export` wrote.
        weights: A checkpoint path. If empty, the COCO weights or the export's are used.
        class_names: Names that override those of the weights, if any.
    """
    if (Path(name) / hubconf.METADATA_FILE_NAME).is_file():
        return _load_export(Path(name), weights, class_names)
    if name not in BUILTIN_NAMES:
        raise UserError(f"torchvision:{name}: choose one of {', '.join(BUILTIN_NAMES)}")
    if weights:
        return _load_checkpoint(name, Path(weights), class_names)
    return _load_coco_model(name, class_names)


def restore_model(metadata: ModelMetadata, state_dict: StateDict) -> Detector:
    """Rebuild a saved detector from its `metadata` and `state_dict`."""
    settings = _ARCHITECTURE_PARSER.validate_python(metadata.architecture).model_dump(mode="json")
    output_names = metadata.output_names
    detector = wrap_model(hubconf.build_model(settings, len(output_names)), settings, output_names)
    detector.load_state_dict(state_dict)
    return detector


def _load_export(directory: Path, weights: str, class_names: Sequence[str]) -> Detector:
    with convert_to_user_error(directory, "cannot build the model", ValueError, LookupError):
        model = hubconf.build_exported_model(directory)
    weights_path = Path(weights or directory / hubconf.WEIGHTS_FILE_NAME)
    load_weights(model, extract_state_dict(read_checkpoint(weights_path)), weights_path)
    output_names = _rename_outputs(make_output_names(model.class_names), class_names, directory)
    detector = wrap_model(model, model.architecture, output_names)
    detector.preprocessing = Preprocessing.model_validate(model.preprocessing)
    return detector


def _load_coco_model(name: str, class_names: Sequence[str]) -> Detector:
    source = f"torchvision:{name}"
    with convert_to_user_error(source, "cannot get the weights", RuntimeError):
        model = torchvision.models.get_model(name, weights="DEFAULT")
    output_names = _rename_outputs(make_output_names(_get_coco_names(name)), class_names, source)
    return wrap_model(model, _get_builtin_settings(name, model), output_names)


def _load_checkpoint(name: str, path: Path, class_names: Sequence[str]) -> Detector:
    """Load the checkpoint `path`, which sets the class count, into the architecture `name`."""
    checkpoint = read_checkpoint(path)
    state_dict = extract_state_dict(checkpoint)
    is_two_stage = name.startswith("fasterrcnn")
    if is_two_stage:
        classifier_key = "roi_heads.box_predictor.cls_score"
    else:
        classifier_key = "head.classification_head.cls_logits"
    if (bias := state_dict.get(f"{classifier_key}.bias")) is None:
        raise UserError(f"{path}: not the weights of a {name}: it has no {classifier_key}")
    output_count = len(bias) // (RETINANET_ANCHORS_PER_CELL if name.startswith("retinanet") else 1)
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=output_count)
    if unexpected_keys := load_weights(model, state_dict, path):
        raise UserError(f"{path}: does not fit {name}: unexpected key {unexpected_keys[0]}")

    class_names = class_names or get_class_names(checkpoint)
    if not class_names and output_count == len(_get_coco_names(name)):
        log.warning(
            "%s names no classes, so its %d outputs are assumed to be COCO's", path, output_count
        )
        class_names = _get_coco_names(name)
    names_all_outputs = len(class_names) == output_count
    if names_all_outputs and normalize_class_name(class_names[0]) in BACKGROUND_NAMES:
        class_names = class_names[1:]
    # A one-stage model may have been trained with a class, not the background, as its label 0.
    if is_two_stage or len(class_names) == output_count - 1 > 0:
        output_names = (None, *assign_output_names(class_names, output_count - 1, path, first_id=1))
    else:
        output_names = assign_output_names(class_names, output_count, path)
    return wrap_model(model, _get_builtin_settings(name, model), output_names)


def _rename_outputs(names: OutputNames, class_names: Sequence[str], source: object) -> OutputNames:
    """Return `names` with the named outputs replaced by `class_names`, unless that is empty."""
    if not class_names:
        return names
    new_names = iter(assign_output_names(class_names, len(names) - names.count(None), source))
    return tuple(name and next(new_names) for name in names)


def _get_coco_names(name: str) -> list[str]:
    return torchvision.models.get_model_weights(name).DEFAULT.meta["categories"]


def _get_builtin_settings(name: str, model: Any) -> dict[str, Any]:
    norm = next(module for module in model.modules() if hasattr(module, "running_var"))
    return BuiltinArchitecture(builtin=name, norm_eps=norm.eps).model_dump(mode="json")

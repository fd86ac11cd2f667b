"""Loading a transformers detector from the hub, a `save_pretrained` directory or a saved model."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoImageProcessor

from vda.detection.detectors.base import Detector
from vda.detection.detectors.outputs import assign_output_names, make_output_names
from vda.detection.detectors.saved import ModelMetadata
from vda.detection.detectors.transformers.detector import (
    TransformersDetector,
    suppress_transformers_logging,
)
from vda.detection.detectors.transformers.families import (
    DEFAULT_PROCESSORS,
    DEFAULT_SIZES,
    TEXT_PROMPTED_TYPES,
    get_model_family,
)
from vda.detection.detectors.transformers.processor import parse_preprocessing
from vda.detection.detectors.weights import StateDict, refuse_lfs_pointer
from vda.errors import UserError, convert_to_user_error

log = logging.getLogger(__name__)

PROCESSOR_FILE_NAMES = "preprocessor_config.json", "processor_config.json"
_LOADING_ERRORS = ValueError, TypeError, RuntimeError, ImportError, UnpicklingError, SafetensorError
_LOADING_PROBLEM = "cannot load the Hugging Face model"


def open_model(name: str, weights: str, class_names: Sequence[str]) -> Detector:
    """Load a transformers detector.

    Args:
        name: A hub name or a `save_pretrained` directory.
        weights: Must be empty.
        class_names: Names that override the config's `id2label`, if any.
    """
    if weights:
        raise UserError(f"{name}: a Hugging Face model has its own weights, so give none")
    config = _read_config(name)
    with _convert_loading_errors(name):
        family = get_model_family(config, name)
        if (channel_count := getattr(config, "num_channels", 3)) != 3:
            raise UserError(f"{name}: has num_channels {channel_count}; vda supports 3")
        processor_settings = _read_processor_settings(name, config)
        parse_preprocessing(processor_settings, name)  # fail before loading the weights
        if class_names:
            assign_output_names(class_names, config.num_labels, name)  # validates the count
            config.id2label = dict(enumerate(class_names))
            config.label2id = {label: index for index, label in enumerate(class_names)}
        model = _load_pretrained(name, config, state_dict=None)
    output_names = make_output_names(
        [config.id2label.get(index, "") for index in range(config.num_labels)]
    )
    if not any(output_names):
        raise UserError(f"{name}: id2label has only placeholders. Give --class-names.")
    return TransformersDetector(model, family, processor_settings, output_names)


def restore_model(metadata: ModelMetadata, state_dict: StateDict) -> Detector:
    """Rebuild a saved detector from its `metadata` and `state_dict`."""
    config: Any = AutoConfig.for_model(**metadata.architecture["config"])
    family = get_model_family(config, "the saved model")
    with suppress_transformers_logging():
        model = _load_pretrained(None, config, state_dict)
    output_names = metadata.output_names
    background_count = 1 if family.uses_softmax else 0
    if len(output_names) != config.num_labels + background_count:
        raise RuntimeError(f"it has {config.num_labels} classes")
    processor_settings = metadata.architecture["processor"]
    return TransformersDetector(
        model, family, processor_settings, output_names[: config.num_labels]
    )


def open_text_prompted_model(name: str) -> tuple[Any, Any]:
    """Return the text-prompted model of the hub name or directory `name`, and its processor."""
    config = _read_config(name)
    if config.model_type not in TEXT_PROMPTED_TYPES:
        raise UserError(f"{name}: is a {config.model_type} model, which takes no text prompts")
    with _convert_loading_errors(name, "cannot load the tokenizer and image processor"):
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    with _convert_loading_errors(name):
        return _load_pretrained(name, config, state_dict=None), processor


@contextmanager
def _convert_loading_errors(name: str, problem: str = _LOADING_PROBLEM) -> Iterator[None]:
    """Hide transformers' logs, and convert its errors to a UserError about the model `name`."""
    with suppress_transformers_logging(), convert_to_user_error(name, problem, *_LOADING_ERRORS):
        yield


def _read_config(name: str) -> Any:
    """Return the config of the hub name or directory `name`."""
    problem = "not a directory with a Hugging Face detector, nor one that the hub serves"
    if Path(name).is_dir():
        problem = _LOADING_PROBLEM
        safetensors_paths = list(Path(name).glob("model*.safetensors"))
        for path in safetensors_paths or Path(name).glob("pytorch*.bin"):
            refuse_lfs_pointer(path)
    with _convert_loading_errors(name, problem):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _load_pretrained(name: str | None, config: Any, state_dict: StateDict | None) -> Any:
    """Build the model of `config`, with the weights of either `name` or `state_dict`."""
    # These keys make inference differ from training: anchor_image_size fixes the anchors for one
    # image size, and eval_size disables the encoder's position embedding.
    for key in {"anchor_image_size", "eval_size"} & config.to_dict().keys():
        setattr(config, key, None)
    model_classes = transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING
    if config.model_type in TEXT_PROMPTED_TYPES:
        model_classes = transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
    model_class: Any = model_classes[type(config)]
    # Without ignore_mismatched_sizes, the error would only refer to a suppressed log message.
    model, loading_info = model_class.from_pretrained(
        name,
        config=config,
        state_dict=state_dict,
        dtype="float32",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if loading_info["mismatched_keys"]:
        key, actual, expected = min(loading_info["mismatched_keys"])
        raise RuntimeError(
            f"{key} has shape {list(actual)} in its weights, but {list(expected)} by its config, "
            f"which has {config.num_labels} classes"
        )
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "num_batches" not in key)
    if missing_keys:
        raise RuntimeError(
            f"its weights lack {len(missing_keys)} tensors, such as {missing_keys[0]}"
        )
    return model


def _read_processor_settings(name: str, config: Any) -> dict[str, Any]:
    """Return the settings of the model's image processor, or of its type's default one."""
    directory = Path(name)
    # transformers' Trainer writes checkpoint-N directories into the one that has the processor.
    search_directories = [directory]
    if re.fullmatch(r"checkpoint-\d+", directory.name):
        search_directories.append(directory.absolute().parent)
    paths = [
        parent / file_name for parent in search_directories for file_name in PROCESSOR_FILE_NAMES
    ]
    file = next(filter(Path.is_file, paths), None)
    if file or not directory.is_dir():
        with convert_to_user_error(
            file or name, "cannot load the image processor", *_LOADING_ERRORS
        ):
            source = str(file.parent) if file else name
            processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        return json.loads(processor.to_json_string())
    size = getattr(config, "eval_size", None) or getattr(config, "anchor_image_size", None)
    size = size or DEFAULT_SIZES.get(config.model_type)
    options = {"size": {"height": size[0], "width": size[1]}} if size else {}
    class_name = DEFAULT_PROCESSORS[config.model_type]
    settings = json.loads(getattr(transformers, class_name)(**options).to_json_string())
    log.warning(
        "%s has no %s, so %s's defaults apply, with size %s. If the model was trained with other "
        "settings, write them there with processor.save_pretrained().",
        *(name, PROCESSOR_FILE_NAMES[0], class_name, settings["size"]),
    )
    return settings

"""Identifying and loading a transformers model that detects the classes named in text prompts."""

import json
from collections.abc import Sequence
from pathlib import Path

from vda.data.classes import deduplicate_classes
from vda.detection.detectors import resolve_framework
from vda.detection.detectors.transformers.families import OWL_TYPES, TEXT_PROMPTED_TYPES
from vda.detection.predictor import Predictor
from vda.detection.predictors.open_vocabulary import GroundingDinoPredictor, OwlPredictor
from vda.engine.device import Precision, Runtime, reuse_freed_memory
from vda.errors import UserError

CONFIG_FILE_NAME = "config.json"


def is_text_prompted(model: str | Path) -> bool:
    """Return whether `model` is the Hugging Face name or directory of a text-prompted model.

    It reads only the config, which it downloads for a Hugging Face name that is not cached. If
    that fails the result is false, and `load_detector` reports the cause.
    """
    try:
        framework, name = resolve_framework(str(model), Path(model).expanduser())
        return framework == "transformers" and _read_model_type(name) in TEXT_PROMPTED_TYPES
    except (UserError, OSError, ValueError):
        return False


def load_text_prompted(
    model: str | Path, prompts: Sequence[str], device: str = "auto", precision: Precision = "auto"
) -> Predictor:
    """Load an OWLv2, OWL-ViT, Grounding DINO or MM Grounding DINO model for inference.

    Args:
        model: A Hugging Face name or a `save_pretrained` directory.
        prompts: The class names to detect. They become the predictor's `classes`, without repeats.
        device: A torch device name, or "auto".
        precision: The precision of `predict`.
    """
    if not prompts:
        raise UserError(
            f"{model}: is a text-prompted model, which has no classes of its own. Name the objects "
            "to detect, as in --classes 'person,traffic light'."
        )
    runtime = Runtime.choose(device, precision)
    reuse_freed_memory()
    # Imported here because transformers is slow to import.
    from vda.detection.detectors.transformers.loading import open_text_prompted_model

    _, name = resolve_framework(str(model), Path(model).expanduser())
    network, processor = open_text_prompted_model(name)
    is_owl = network.config.model_type in OWL_TYPES
    predictor_class = OwlPredictor if is_owl else GroundingDinoPredictor
    return predictor_class(name, network, processor, deduplicate_classes(prompts), runtime)


def _read_model_type(name: str) -> object:
    """Return `model_type` in the config of the directory or hub model `name`, or None."""
    path = Path(name) / CONFIG_FILE_NAME
    if not Path(name).is_dir():
        from huggingface_hub import hf_hub_download, try_to_load_from_cache  # a slow import

        cached_path = try_to_load_from_cache(name, CONFIG_FILE_NAME)
        is_cached = isinstance(cached_path, str)
        path = Path(str(cached_path) if is_cached else hf_hub_download(name, CONFIG_FILE_NAME))
    config = json.loads(path.read_bytes())
    return config.get("model_type") if isinstance(config, dict) else None

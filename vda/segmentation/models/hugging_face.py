"""The semantic-segmentation models of transformers, such as SegFormer, UPerNet and DPT."""

import copy
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSemanticSegmentation
from transformers.image_processing_base import ImageProcessingMixin

from vda.data.classes import find_class_indices
from vda.detection.detectors.saved import Preprocessing
from vda.detection.detectors.transformers.detector import suppress_transformers_logging
from vda.errors import UserError, convert_to_user_error
from vda.segmentation.models.base import (
    DEFAULT_RESIZE,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Features,
    Segmenter,
    copy_class_rows,
    resize_maps,
)

SIZE_MULTIPLE = 32  # the coarsest stride of the convolutional and hierarchical families
# These families' decoders assume a square grid of patches.
SQUARE_MODEL_TYPES = "beit", "data2vec-vision", "dpt"


class TransformersSegmenter(Segmenter):
    """A transformers `model` for semantic segmentation, with its `preprocessing`.

    Attributes:
        has_trained_head: False if the checkpoint had only a backbone, as `nvidia/mit-b0` has.
    """

    kind = "transformers"

    def __init__(self, model: Any, preprocessing: Preprocessing) -> None:
        config = model.config
        classes = [config.id2label[index].strip() for index in range(config.num_labels)]
        super().__init__(classes, preprocessing, SIZE_MULTIPLE)
        self.model = model
        self.has_trained_head = True

    @classmethod
    def load(cls, name: str) -> Self:
        """Return the model with the Hugging Face `name`, or in that directory."""
        with (
            suppress_transformers_logging(),
            convert_to_user_error(name, "cannot load a segmentation model", ValueError),
        ):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if type(config) not in AutoModelForSemanticSegmentation._model_mapping:
                raise UserError(
                    f"{name}: transformers has no semantic-segmentation model of the type "
                    f"{config.model_type}"
                )
            model, loading_info = AutoModelForSemanticSegmentation.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
            segmenter = cls(model, _read_preprocessing(name))
        missing_keys = set(loading_info["missing_keys"])
        segmenter.has_trained_head = missing_keys.isdisjoint(dict(model.named_parameters()))
        return segmenter

    @classmethod
    def restore(cls, architecture: dict[str, Any], preprocessing: Preprocessing) -> Self:
        """Return a model with the result of `describe_architecture`, and random weights."""
        return cls(_build_model(AutoConfig.for_model(**architecture["config"])), preprocessing)

    def describe_architecture(self) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        return {"config": config}

    def get_backbone(self) -> nn.Module:
        return getattr(self.model, "backbone", None) or self.model.base_model

    def list_heads(self) -> list[nn.Module]:
        return [child for child in self.model.children() if child is not self.get_backbone()]

    def forward(self, pixels: Tensor, features: Features | None = None) -> Tensor:
        config = self.model.config
        if config.model_type in SQUARE_MODEL_TYPES and getattr(config, "image_size", None):
            pixels = resize_maps(pixels, (config.image_size, config.image_size))
        return self.model(pixel_values=self.normalize(pixels).contiguous()).logits

    def set_classes(self, classes: Sequence[str]) -> None:
        old_indices = find_class_indices(classes, self.classes if self.has_trained_head else ())
        old_state = self.model.state_dict()
        # The tensors that depend on the classes are those whose shape changes with their number.
        with torch.device("meta"):
            probe_state = self._build_for_classes([*self.classes, "probe"]).state_dict()
        self.model = self._build_for_classes(classes).train(self.training)
        for key, tensor in self.model.state_dict().items():
            if probe_state[key].shape == old_state[key].shape:
                tensor.copy_(old_state[key])
            else:
                copy_class_rows(old_state[key], tensor, old_indices)
        self.classes = tuple(classes)

    def export(self, directory: Path) -> None:
        """Write the files that transformers' `from_pretrained` reads to `directory`."""
        with suppress_transformers_logging():
            self.model.save_pretrained(directory)
        width, height = self.compute_input_size(*self.image_size or (1, 1))
        processor = {
            "image_processor_type": "SegformerImageProcessor",  # resizes and normalizes only
            "size": {"height": height, "width": width},
            "image_mean": self.preprocessing.mean,
            "image_std": self.preprocessing.std,
        }
        if self.model.config.model_type in SQUARE_MODEL_TYPES:
            processor["size"] = dict.fromkeys(("height", "width"), self.model.config.image_size)
        (directory / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))

    def _build_for_classes(self, classes: Sequence[str]) -> Any:
        config = copy.deepcopy(self.model.config)
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
        return _build_model(config)


def _build_model(config: Any) -> Any:
    with suppress_transformers_logging():
        return AutoModelForSemanticSegmentation.from_config(config, trust_remote_code=False)


def _read_preprocessing(name: str) -> Preprocessing:
    """Return the normalization and short side in the model's preprocessor_config.json, if any."""
    settings: dict[str, Any] = {}
    with suppress(OSError):
        settings = ImageProcessingMixin.get_image_processor_dict(name)[0]
    if settings.get("do_flip_channel_order"):
        raise UserError(f"{name}: models with BGR input are not supported")
    size = settings.get("size") or DEFAULT_RESIZE.min_size
    min_size = min(filter(None, size.values())) if isinstance(size, dict) else size
    mean, std = settings.get("image_mean"), settings.get("image_std")
    if settings.get("do_normalize") is False:
        mean, std = (0, 0, 0), (1, 1, 1)
    return Preprocessing(
        resize=DEFAULT_RESIZE.model_copy(update={"min_size": min_size}),
        mean=mean or IMAGENET_MEAN,
        std=std or IMAGENET_STD,
    )

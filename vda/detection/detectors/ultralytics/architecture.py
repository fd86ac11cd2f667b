"""The JSON description of a YOLO, and building Ultralytics' model from it.

Ultralytics' parser evaluates parts of a description as Python, so each is validated first.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any, Self

import torchvision
from pydantic import BaseModel, NonNegativeFloat, PositiveInt, model_validator
from torch import nn

from vda.detection.detectors.outputs import NEW_OUTPUT, ClassLayer
from vda.detection.detectors.ultralytics import library

# The keys of a model's YAML that determine its layers, apart from the number of classes.
CONFIG_KEYS = (
    *("backbone", "head", "activation", "end2end", "reg_max"),
    *("scale", "scales", "depth_multiple", "width_multiple"),
)
DETECTION_HEADS = "Detect", "v10Detect"
ACTIVATION_NAMES = {*nn.modules.activation.__all__, "Identity"} - {"MultiheadAttention"}
ACTIVATION_PATTERN = r"(torch\.)?nn\.(?P<name>\w+)\(((\w+=)?([\d.]+|True|False),? ?)*\)"


class LossGains(BaseModel, frozen=True):
    """The factors on the loss terms, under the names of Ultralytics' training arguments."""

    box: NonNegativeFloat = 7.5
    cls: NonNegativeFloat = 0.5
    dfl: NonNegativeFloat = 1.5


class Architecture(BaseModel, frozen=True):
    """All that is needed to rebuild a YOLO, apart from its classes.

    Attributes:
        config: The `CONFIG_KEYS` of the model's YAML.
        class_tower_width: The input channels of the classifiers. Ultralytics derives it from the
            number of classes, which may have changed since.
        activations: By module path, the class name and arguments of each activation that differs
            from the one that `config` gives.
        loss_gains: Those that the model was trained with.
    """

    config: dict[str, Any]
    class_tower_width: PositiveInt
    activations: dict[str, tuple[str, dict[str, Any]]] = {}
    loss_gains: LossGains = LossGains()

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers = [*self.config["backbone"], *self.config["head"]]
        for _, _, name, arguments in layers:
            _check_layer(name, arguments)
        if (head_name := layers[-1][2]) not in DETECTION_HEADS:
            raise ValueError(f"the head {head_name} is not supported")
        names = [name for name, _ in self.activations.values()]
        if expression := self.config.get("activation"):
            match = re.fullmatch(ACTIVATION_PATTERN, str(expression))
            names.append(match["name"] if match else expression)
        for name in set(names) - ACTIVATION_NAMES:
            raise ValueError(f"the activation {name!r} is not one of torch.nn's")
        return self

    def build_model(self, output_count: int) -> Any:
        """Return Ultralytics' `DetectionModel` with `output_count` classes and random weights."""
        config: dict[str, Any] = copy.deepcopy(self.config) | {"nc": self.class_tower_width}
        for _, _, name, arguments in [*config["backbone"], *config["head"]]:
            if name == "TorchVision":
                arguments[2:3] = [None]  # the pretrained weights, which it would download
        model: Any = library.DetectionModel(config, verbose=False)
        head = model.model[-1]
        for classifier in list_classifiers(head):
            ClassLayer(classifier).remap_outputs([NEW_OUTPUT] * output_count, head.nc)
            classifier.out_channels = output_count
        head.no += output_count - head.nc
        model.yaml["nc"] = head.nc = output_count
        for path, (name, arguments) in self.activations.items():
            model.set_submodule(path, getattr(nn, name)(**arguments))
        return model


def list_classifiers(head: Any) -> list[nn.Conv2d]:
    """Return the last class convolution on each level of each branch of a detection `head`."""
    return [tower[-1] for tower in [*head.cv3, *getattr(head, "one2one_cv3", ())]]


def describe_activations(modules: Mapping[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the class name and arguments of the activations among `modules`, by path."""
    descriptions = {}
    for path, module in modules.items():
        if (name := type(module).__name__) in ACTIVATION_NAMES:
            argument_names = {*getattr(getattr(nn, name), "__constants__", ())} - {"inplace"}
            descriptions[path] = name, {key: getattr(module, key) for key in sorted(argument_names)}
    return descriptions


def _check_layer(name: str, arguments: list[Any]) -> None:
    """Raise a ValueError unless `name` is a layer of Ultralytics or torch.nn."""
    package = nn if name.startswith("nn.") else library.modules
    layer_type = getattr(package, name.removeprefix("nn."), None)
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ValueError(f"the layer {name!r} is not part of Ultralytics {library.__version__}")
    # torchvision's other models download a backbone even without weights.
    if name == "TorchVision" and arguments[1] not in torchvision.models.list_models(
        torchvision.models
    ):
        raise ValueError(f"the backbone {arguments[1]!r} is not one of torchvision's classifiers")

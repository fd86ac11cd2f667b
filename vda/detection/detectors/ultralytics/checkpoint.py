"""Reading an Ultralytics checkpoint, a pickle of a whole module, without executing code from it.

Each class that the pickle names is replaced by an inert record of its attributes.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vda.detection.detectors.weights import StateDict, read_checkpoint, read_pickle_bytes
from vda.errors import UserError

# A pickle's GLOBAL instruction, for layers and for what the trainer leaves on a model: losses,
# arguments and paths. Any other class is refused.
RECORDED_CLASS_PATTERN = rb"c((?:ultralytics|torch\.nn|torchvision|pathlib)(?:\.\w+)*)\n(\w+)\n"
BOUND_METHOD_CONSTRUCTOR = b"builtins", b"getattr"  # for the `forward` of a fused layer


class PickledObject:
    """The attributes of a pickled instance. A subclass has the name of the original class."""

    def __init__(self, *_: object) -> None:
        pass


class Checkpoint(NamedTuple):
    """The content of an Ultralytics checkpoint."""

    modules: dict[str, Any]  # by their path in the model, which is itself at ""
    state_dict: StateDict  # in float32
    train_arguments: Mapping[str, Any]


def read_ultralytics_checkpoint(path: Path) -> Checkpoint:
    """Return the content of the file `path`. The EMA weights take precedence."""
    names = {*re.findall(RECORDED_CLASS_PATTERN, read_pickle_bytes(path)), BOUND_METHOD_CONSTRUCTOR}
    record_types = [
        (type(name.decode(), (PickledObject,), {}), f"{module.decode()}.{name.decode()}")
        for module, name in names
    ]
    with torch.serialization.safe_globals([*record_types]):
        content = read_checkpoint(path)
    model = content.get("ema") or content.get("model")
    with suppress(AttributeError, KeyError):  # a checkpoint from the middle of a distillation run
        model = model._modules["student_model"]  # type: ignore[union-attr]
    if not isinstance(getattr(model, "yaml", None), dict):
        raise UserError(f"{path}: has no Ultralytics model under the key 'ema' or 'model'")
    modules = dict(_iterate_modules(model, ""))
    state_dict = {
        f"{module_path}.{name}": tensor.detach().float()
        for module_path, module in modules.items()
        for name, tensor in (module._parameters | module._buffers).items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }
    return Checkpoint(modules, state_dict, content.get("train_args") or {})


def _iterate_modules(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield what `named_modules` would, including a shared module under each of its paths."""
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _iterate_modules(child, f"{path}.{name}" if path else name)

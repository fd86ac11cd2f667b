"""Reading third-party checkpoints without executing code from them."""

import argparse
import collections
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from vda.data.documents import read_bytes
from vda.errors import UserError, convert_to_user_error

StateDict = dict[str, Tensor]

LFS_SIGNATURE = b"version https://git-lfs"

# (object, qualified name) pairs. NumPy 1 and NumPy 2 pickle arrays under different module names.
_NUMPY_CONSTRUCTORS = [
    (getattr(getattr(np._core, module), name), f"{package}.{module}.{name}")  # type: ignore[attr-defined]
    for package in ("numpy.core", "numpy._core")
    for module, name in (
        ("multiarray", "_reconstruct"),
        ("multiarray", "scalar"),
        ("numeric", "_frombuffer"),
    )
]
# Data types only. Training scripts save their arguments and NumPy metrics beside the weights.
_ALLOWED_GLOBALS: list[tuple[Any, str]] = [
    *_NUMPY_CONSTRUCTORS,
    (np.ndarray, "numpy.ndarray"),
    (np.dtype, "numpy.dtype"),
    (collections.OrderedDict, "collections.OrderedDict"),
    (str.encode, "_codecs.encode"),
    (argparse.Namespace, "argparse.Namespace"),
]
_NUMERIC_DTYPE_CLASSES = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]

# The keys and key prefixes under which trainers store a state dict. EMA weights take precedence.
_STATE_DICT_KEYS = "ema", "model_ema", "model", "state_dict", "model_state_dict", "blobs"
_KEY_PREFIXES = "module.", "modelTeacher.", "model."
_CLASS_NAME_KEYS = "class_names", "classes", "categories"


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only `_ALLOWED_GLOBALS`."""

    def find_class(self, module: str, name: str) -> Any:
        for value, qualified_name in _ALLOWED_GLOBALS:
            if qualified_name == f"{module}.{name}":
                return value
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")


def refuse_lfs_pointer(path: Path) -> None:
    """Raise a UserError if `path` is the stub that a clone without Git LFS has for its weights."""
    with convert_to_user_error(path, "cannot read the weights"):
        if read_bytes(path, len(LFS_SIGNATURE)) == LFS_SIGNATURE:
            raise UserError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")


def read_pickle_bytes(path: Path) -> bytes:
    """Return the pickle inside the torch file `path`, or nothing for any other kind of file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(next(name for name in archive.namelist() if name.endswith(".pkl")))
    except Exception:  # a corrupt archive can raise almost any exception type
        return b""


def is_ultralytics_checkpoint(path: Path) -> bool:
    """Return whether the file `path` is a pickle of an Ultralytics model."""
    return pickle.GLOBAL + b"ultralytics.nn." in read_pickle_bytes(path)


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Return the content of the .pkl, .safetensors or torch file `path`.

    Raises:
        UserError: If the file is corrupt, or holds anything but arrays and primitive values.
    """
    refuse_lfs_pointer(path)
    with convert_to_user_error(path, "cannot read the weights"), path.open("rb") as file:
        try:
            if path.suffix.lower() == ".safetensors":
                content = safetensors.torch.load_file(path)
            elif path.suffix.lower() == ".pkl":
                content = _RestrictedUnpickler(file, encoding="latin1").load()
            else:
                with torch.serialization.safe_globals([*_ALLOWED_GLOBALS, *_NUMERIC_DTYPE_CLASSES]):
                    content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a corrupt pickle can raise almost any exception type
            if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
                _refuse_pickled_yolo(path, match[1])
                raise UserError(
                    f"{path}: refused, because loading it would run code ({match[1]}). If you "
                    "trust it, save its state dict alone: torch.save(model.state_dict(), FILE)."
                ) from error
            if "TorchScript" in str(error):
                raise UserError(
                    f"{path}: is a TorchScript archive, which contains code. If you trust it, "
                    "save its state dict: torch.save(torch.jit.load(FILE).state_dict(), OTHER)."
                ) from error
            raise UserError(f"{path}: not a weights file, or a damaged one") from error
    if not isinstance(content, Mapping):
        raise UserError(f"{path}: holds no named weights")
    return content


def _refuse_pickled_yolo(path: Path, refused_name: str) -> None:
    """Raise a specific UserError if `path`, which names `refused_name`, is a YOLO."""
    if refused_name.startswith("ultralytics."):
        raise UserError(
            f"{path}: is an Ultralytics model, not a weights file. Give it as the model (in "
            "training: as MODEL.WEIGHTS, without MODEL.CONFIG)."
        )
    if is_ultralytics_checkpoint(path):
        raise UserError(
            f"{path}: refused, because loading it would run code ({refused_name}) that is not part "
            "of Ultralytics. Custom layers are not supported."
        )
    if refused_name.startswith("models.yolo."):
        raise UserError(
            f"{path}: comes from the YOLOv5 repository or a fork of it, whose models neither vda "
            "nor the ultralytics package loads."
        )


def extract_state_dict(checkpoint: Mapping[str, Any]) -> StateDict:
    """Return the model's tensors in `checkpoint`, without a trainer's nesting and key prefixes."""
    sections = (checkpoint.get(key) for key in _STATE_DICT_KEYS)
    entries = next(
        (section for section in sections if section and isinstance(section, Mapping)), checkpoint
    )
    state_dict = {
        str(key): value if isinstance(value, Tensor) else torch.tensor(value)
        for key, value in entries.items()
        if isinstance(value, Tensor)
        or (isinstance(value, np.ndarray) and value.dtype.kind in "fiu")
    }
    for prefix in _KEY_PREFIXES:
        unprefixed = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        state_dict = unprefixed or state_dict
    return state_dict


def get_class_names(checkpoint: Mapping[str, Any]) -> list[str]:
    """Return the class names that `checkpoint` stores beside its weights, or an empty list."""
    for names in map(checkpoint.get, _CLASS_NAME_KEYS):
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return list(names)
    return []


def load_weights(model: nn.Module, state_dict: Mapping[str, Tensor], source: object) -> list[str]:
    """Load `state_dict` into `model`, and return its unexpected keys.

    Raises:
        UserError: If a key is missing or a shape differs. The message names `source`.
    """
    try:
        missing_keys, unexpected_keys = model.load_state_dict(dict(state_dict), strict=False)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1].strip()
        raise UserError(f"{source}: does not fit this model: {first_mismatch}") from error
    if missing_keys:
        raise UserError(
            f"{source}: does not fit this model: it lacks {len(missing_keys)} of its tensors, "
            f"such as {missing_keys[0]}"
        )
    return list(unexpected_keys)

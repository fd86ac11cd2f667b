"""Saving and loading checkpoint.pt, the file from which a run resumes."""

import pickle
from pathlib import Path
from typing import Any

import torch

from vda.errors import UserError, convert_to_user_error
from vda.files import write_atomically

FORMAT_VERSION = 1


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write `state`, with the format version added, to `path` atomically."""
    save_tensors(path, {"format_version": FORMAT_VERSION, **state})


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, with `torch.save`."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # On a full disk, torch's failure to close its archive masks the original OSError.
            raise error.__context__ or error from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return the state saved at `path`, with its tensors on the CPU. Loading executes no code.

    Raises:
        UserError: If the file is unreadable, corrupt, or of another format version.
    """
    with convert_to_user_error(path, "cannot read the checkpoint"):
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise UserError(f"{path}: not a vda checkpoint, or a damaged one") from error
    version = state.get("format_version") if isinstance(state, dict) else None
    if version != FORMAT_VERSION:
        raise UserError(f"{path}: has checkpoint format {version}; this vda reads {FORMAT_VERSION}")
    return state

"""An ONNX Runtime session on the requested device, with errors that name the file."""

import logging
import re
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime
from numpy.typing import NDArray
from pydantic import TypeAdapter

from vda.engine.acceleration.onnx_runtime import create_session_options
from vda.engine.device import Runtime
from vda.errors import UserError, convert_to_user_error

log = logging.getLogger(__name__)

Value = TypeVar("Value")

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_BATCH_SIZE = 8  # not tuned; batching does not make a CPU faster
ERROR_PREFIX_PATTERN = r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .* failed:)?"


class OnnxSession:
    """A loaded ONNX graph.

    Args:
        path: The graph's file.
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA if ONNX Runtime supports it.
        content: The serialized graph, if it is not to be read from `path`.
    """

    def __init__(self, path: Path, device: str = "auto", content: bytes | None = None) -> None:
        self.path = path
        providers = _select_providers(path, device)
        if content is None:
            with convert_to_user_error(path, "cannot read"):
                path.open("rb").close()
        with self._convert_errors("cannot load as an ONNX model"):
            self._session = onnxruntime.InferenceSession(
                content or path, create_session_options(), providers, enable_fallback=False
            )
        uses_cuda = CUDA_PROVIDER in self._session.get_providers()
        self.preferred_batch_size = CUDA_BATCH_SIZE if uses_cuda else 1
        self.inputs = self._session.get_inputs()
        self.outputs = self._session.get_outputs()
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, input: NDArray[Any]) -> list[NDArray[Any]]:
        """Return all outputs of the graph for its only `input`."""
        with self._convert_errors(f"failed on an input of shape {input.shape}"):
            return self._session.run(None, {self.inputs[0].name: input})

    def get_fixed_input_shape(self) -> list[int | None]:
        """Return the shape of the first input, with None for each dynamic axis."""
        return [side if isinstance(side, int) else None for side in self.inputs[0].shape]

    def read_metadata(
        self, key: str, expected_type: type[Value], parse: Callable[[str], Any]
    ) -> Value | None:
        """Return the metadata `key`, decoded by `parse`, or None if the graph has none."""
        if key not in self.metadata:
            return None
        try:
            return TypeAdapter(expected_type).validate_python(parse(self.metadata[key]))
        except (ValueError, SyntaxError, TypeError) as error:
            value = reprlib.repr(self.metadata[key])
            raise UserError(f"{self.path}: the metadata {key!r} is invalid: {value}") from error

    @contextmanager
    def _convert_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors have no other common base class
            reason = re.sub(ERROR_PREFIX_PATTERN, "", str(error)).strip()
            raise UserError(f"{self.path}: {problem}: {reason}") from error


def _select_providers(path: Path, device: str) -> list[Any]:
    """Return ONNX Runtime's execution providers for `path` on the torch `device`."""
    torch_device = Runtime.choose(device).device
    if torch_device.type == "cuda" and CUDA_PROVIDER in onnxruntime.get_available_providers():
        return [(CUDA_PROVIDER, {"device_id": torch_device.index or 0}), CPU_PROVIDER]
    if torch_device.type != "cpu" and device != "auto":
        # Not an error, since a run's one device also applies to its ONNX teachers.
        log.warning(
            "%s: runs on the CPU, because this build of ONNX Runtime does not support %s. For "
            "CUDA, replace the package onnxruntime with onnxruntime-gpu.",
            path,
            device,
        )
    return [CPU_PROVIDER]

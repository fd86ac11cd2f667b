"""Tracing a torch module into an ONNX graph."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.export import Dim

from vda.detection.onnx.operators import TRANSLATIONS
from vda.detection.onnx.rewrites import apply_portability_rewrites
from vda.errors import UserError

OPSET = 18
# The (width, height) and batch size for tracing. They give no tensor a side of 1, which the
# exporter would treat as a constant.
TRACE_SIZE = 640, 480
TRACE_BATCH_SIZE = 2


@dataclass(frozen=True)
class InputShape:
    """The inputs that an exported graph accepts.

    Attributes:
        size: The only (width, height), or None for any size.
        batch_size: The number of images, "dynamic" for any number, or None for one image without
            a batch dimension.
    """

    size: tuple[int, int] | None = None
    batch_size: int | Literal["dynamic"] | None = None

    def __post_init__(self) -> None:
        is_count = isinstance(self.batch_size, int) and self.batch_size > 0
        if not is_count and self.batch_size not in (None, "dynamic"):
            raise UserError(
                f"--batch-size {self.batch_size}: expected a positive integer or 'dynamic'"
            )

    @property
    def trace_size(self) -> tuple[int, int]:
        return self.size or TRACE_SIZE

    @property
    def trace_batch_size(self) -> int:
        return TRACE_BATCH_SIZE if self.batch_size == "dynamic" else self.batch_size or 1

    def get_dynamic_batch_axis(self) -> dict[int, Any]:
        """Return the `dynamic_shapes` entry for the batch axis, which is empty if it is fixed."""
        return {0: Dim("batch")} if self.batch_size == "dynamic" else {}


def trace_module(
    module: nn.Module,
    example_inputs: tuple[Tensor, ...],
    dynamic_shapes: list[Any],
    input_names: list[str],
    output_names: list[str],
) -> onnx.ModelProto:
    """Return the graph of `module`. The arguments are those of `torch.onnx.export`."""
    for logger_name in "torch.onnx", "onnxscript", "onnx_ir":  # these log every step
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.onnx.export(
                module.eval(),
                example_inputs,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=dynamic_shapes,
                opset_version=OPSET,
                custom_translation_table=dict(TRANSLATIONS),
                optimize=False,  # the optimizer's rewrites break some graphs
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise UserError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    optimizer.fold_constants(program.model)
    apply_portability_rewrites(program.model)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    return program.model_proto

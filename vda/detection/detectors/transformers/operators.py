"""Replacements for the operators of transformers' models that a device or ONNX runtime lacks."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.overrides import TorchFunctionMode


class CpuGridSample(TorchFunctionMode):
    """Runs deformable attention's `grid_sample` on the CPU. MPS has no kernel for its gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.grid_sample:
            return func(*args, **(kwargs or {}))
        values, grid, *other_args = args
        return func(values.cpu().float(), grid.cpu().float(), *other_args, **kwargs).to(values)


class MatrixBicubicResize(TorchFunctionMode):
    """Runs the antialiased resizing of RF-DETR's position embeddings as two matrix products.

    In an ONNX graph, OpenVINO ignores antialiasing and TensorRT rejects it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.interpolate or not kwargs["antialias"] or kwargs["mode"] != "bicubic":
            return func(*args, **kwargs)
        values, matrices = args[0], []
        for old_side, new_side in zip(values.shape[2:], kwargs["size"], strict=True):
            # Pillow has torch's filter, and the exporter does not trace it.
            identity = Image.fromarray(np.eye(old_side, dtype=np.float32))
            matrix = identity.resize((old_side, int(new_side)), Image.Resampling.BICUBIC)
            matrices.append(torch.tensor(np.asarray(matrix), device=values.device))
        return matrices[0] @ values @ matrices[1].T

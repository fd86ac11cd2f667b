"""An exponential moving average (EMA) of a model's weights."""

import copy
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

WINDOW_WARMUP_DIVISOR = 5  # empirical: the window is limited to about a fifth of the steps so far


class ModelEMA(nn.Module, Generic[Model]):
    """A frozen copy of a model whose weights are an EMA of that model's.

    The window starts at one step and grows, so that the initial weights are forgotten quickly.

    Args:
        model: The model to copy.
        window: The final time constant, in steps: the decay is `1 - 1 / window`. With 1 or less,
            each update copies the weights.
        shared_modules: Frozen parts of `model`, which the copy refers to instead of copying them.

    Attributes:
        model: The averaged copy, always in evaluation mode.
    """

    def __init__(
        self, model: Model, window: float, shared_modules: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        memo = {id(module): module for module in shared_modules}
        self.model = copy.deepcopy(model, memo).requires_grad_(False).eval()
        self.window = window

    def train(self, mode: bool = True) -> "ModelEMA[Model]":
        """Stay in evaluation mode, whatever `mode` is."""
        return super().train(False)

    def compute_update_rate(self, step: int) -> float:
        """Return `1 - decay` for the update after `step`, counted from 0."""
        current_window = min(self.window, 1 + step / WINDOW_WARMUP_DIVISOR)
        return 1 / max(1.0, current_window)

    @torch.no_grad()
    def update(self, model: Model, step: int) -> None:
        """Move the average towards the weights that `model` has after `step`."""
        averaged_tensors = list_ema_tensors(self.model, reference=model)
        current_tensors = list_ema_tensors(model, reference=model)
        torch._foreach_lerp_(averaged_tensors, current_tensors, self.compute_update_rate(step))


def list_ema_tensors(model: nn.Module, reference: nn.Module) -> list[Tensor]:
    """Return the parameters and running statistics of `model` that training changes in `reference`.

    `reference` is `model` itself or the trained model of which it is a copy.
    """
    parameter_pairs = zip(model.parameters(), reference.parameters(), strict=True)
    tensors: list[Tensor] = [
        parameter
        for parameter, reference_parameter in parameter_pairs
        if reference_parameter.requires_grad
    ]
    for module, reference_module in zip(model.modules(), reference.modules(), strict=True):
        if reference_module.training and getattr(reference_module, "track_running_stats", False):
            tensors += filter(torch.is_floating_point, module.buffers(recurse=False))
    return tensors

"""Faster equivalents of a network's layers. Outputs, gradients and state dict stay the same."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from vda.engine.acceleration.winograd import winograd_conv2d

# Empirical: below these sizes, Winograd's transforms cost more than they save.
WINOGRAD_MIN_PIXELS = 1000  # N * H * W
WINOGRAD_MIN_CHANNELS = 128
WINOGRAD_MIN_CHANNELS_IN_TRAINING = 32
MIN_INVERTIBLE_SCALE = 1e-4


class FrozenNorm(nn.Module):
    """Batch norm with fixed statistics and parameters: a scale and a shift for each channel.

    Args:
        norm: The batch norm to replace, from any framework. Its state dict keys are preserved.

    Attributes:
        folded: Whether a `FastConv2d` applies the scale and shift, so that this module need not.
    """

    scale: Tensor
    shift: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: Any) -> None:
        super().__init__()
        for name in "weight", "bias", "running_mean", "running_var":
            if (tensor := getattr(norm, name)) is not None:
                self.register_buffer(name, tensor.detach())
        self.eps = getattr(norm, "eps", 1e-5)  # transformers hard-codes this value
        self.act = getattr(norm, "act", nn.Identity())  # timm's norms include the activation
        self.folded = False
        self._update_scale_and_shift()

    def _update_scale_and_shift(self) -> None:
        state = dict(self.named_buffers())
        scale = state.get("weight", 1) * (state["running_var"] + self.eps).rsqrt()
        shift = state.get("bias", 0) - state["running_mean"] * scale
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    def update_statistics(self, inputs: Tensor, momentum: float) -> Tensor:
        """Move the mean and variance by `momentum` towards those of a batch.

        Args:
            inputs: The (N, C, H, W) argument of `forward`.
            momentum: The weight of the batch, from 0 to 1.

        Returns:
            The argument that `forward` would have received with the new statistics.
        """
        variance, mean = torch.var_mean(inputs.float(), (0, 2, 3), correction=0)
        old_scale, old_shift = self.scale, self.shift
        # A folded channel with a zero scale is constant, whatever its statistics.
        is_measurable = (old_scale.abs() > MIN_INVERTIBLE_SCALE) | (not self.folded)
        if self.folded:
            variance, mean = variance / old_scale**2, (mean - old_shift) / old_scale
        for name, value in ("running_mean", mean), ("running_var", variance):
            old_value = getattr(self, name)
            setattr(self, name, old_value.lerp(value, momentum).where(is_measurable, old_value))
        self._update_scale_and_shift()
        if not self.folded:
            return inputs
        gain = (self.scale / old_scale).where(is_measurable, 1)[:, None, None]
        return (inputs - old_shift[:, None, None]) * gain + self.shift[:, None, None]

    def absorb_input_shift(self, shift: Tensor) -> None:
        """Act from now on as if the (C,) `shift` were added to every input."""
        self.running_mean = self.running_mean - shift
        self._update_scale_and_shift()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state.pop(f"{prefix}num_batches_tracked", None)  # absent from a frozen norm
        super()._load_from_state_dict(state, prefix, *arguments)
        self._update_scale_and_shift()

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.folded:
            shift = self.shift.to(inputs.dtype)[:, None, None]
            scale = self.scale.to(inputs.dtype)[:, None, None]
            inputs = torch.addcmul(shift, inputs, scale)
        return self.act(inputs)


class FastConv2d(nn.Conv2d):
    """A convolution that can absorb the next `FrozenNorm`, and uses Winograd where it is faster."""

    # In a tuple, so that the norm does not become a child and appear twice in the state dict.
    norms: tuple[FrozenNorm, ...] = ()

    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.compute_folded_parameters()
        if self._has_winograd_geometry() and _should_use_winograd(inputs, weight):
            return winograd_conv2d(inputs, weight, bias)
        return self._conv_forward(inputs, weight, bias)

    def compute_folded_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias, with the scale and shift of any folded norm applied."""
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        for norm in self.norms:
            weight = weight * norm.scale[:, None, None, None]
            bias = norm.shift if bias is None else torch.addcmul(norm.shift, bias, norm.scale)
        return weight, bias

    def fold(self, norm: FrozenNorm) -> None:
        """Apply the scale and shift of `norm`, which must be the only consumer of the output."""
        self.norms = (norm,)
        norm.folded = True

    def _has_winograd_geometry(self) -> bool:
        return (
            self.kernel_size == (3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and self.padding_mode == "zeros"
            and self.groups == 1
        )


class Float32Linear(nn.Linear):
    """A linear layer that runs in float32 even under autocast."""

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float())


class OneDnnLinear(nn.Linear):
    """A linear layer that uses oneDNN for float32 inference on a CPU.

    torch calls MKL instead, whose matrix product is about a third slower on AMD processors.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        needs_gradient = inputs.requires_grad or self.weight.requires_grad
        if (needs_gradient and torch.is_grad_enabled()) or not _is_eager_cpu_float32(inputs):
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def accelerate_linear_layers(model: nn.Module) -> None:
    """Convert the linear layers of `model` to `OneDnnLinear` in place, if torch has its kernel."""
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear


def _is_eager_cpu_float32(inputs: Tensor) -> bool:
    is_float32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return inputs.is_cpu and is_float32 and not is_exporting


def _should_use_winograd(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether the convolution runs in float32 on a CPU, and is large enough to benefit."""
    if not _is_eager_cpu_float32(inputs):
        return False
    is_training = torch.is_grad_enabled() and weight.requires_grad
    min_channels = WINOGRAD_MIN_CHANNELS_IN_TRAINING if is_training else WINOGRAD_MIN_CHANNELS
    pixel_count = inputs[:, 0].numel()
    return min(weight.shape[:2]) >= min_channels and pixel_count >= WINOGRAD_MIN_PIXELS


def freeze_norms(model: nn.Module) -> None:
    """Replace every 2D batch norm in `model`, frozen or not, with a `FrozenNorm`, in place."""
    for name, module in list(model.named_modules()):
        # torchvision, detectron2 and transformers each define a class with this suffix.
        is_frozen = type(module).__name__.endswith("FrozenBatchNorm2d")
        if is_frozen or isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            model.set_submodule(name, FrozenNorm(module))


def accelerate_model(model: nn.Module, run_forward: Callable[[], Iterable[Tensor]]) -> None:
    """Convert `model` in place to `FastConv2d` and channels-last, and fold its frozen norms.

    A norm is folded into the preceding convolution if it is that convolution's only consumer and
    each of the two runs once.

    Args:
        model: The model to convert.
        run_forward: Runs `model` on a small input that requires a gradient, and returns the
            outputs. Their autograd graph shows how the layers are connected.
    """
    convolutions = [module for module in model.modules() if type(module) is nn.Conv2d]
    norms = [module for module in model.modules() if isinstance(module, FrozenNorm)]
    call_counts: Counter[nn.Module] = Counter()
    module_by_output_node: dict[object, nn.Module] = {}
    input_node_by_norm: dict[FrozenNorm, object] = {}

    def record_output(module: nn.Module, _: object, output: Tensor) -> None:
        call_counts[module] += 1
        module_by_output_node[output.grad_fn] = module

    def record_input(norm: FrozenNorm, arguments: tuple[Tensor, ...]) -> None:
        call_counts[norm] += 1
        input_node_by_norm[norm] = arguments[0].grad_fn

    hooks = [conv.register_forward_hook(record_output) for conv in convolutions]
    hooks += [norm.register_forward_pre_hook(record_input) for norm in norms]
    with torch.enable_grad():
        consumer_counts = _count_consumers(run_forward())
    for hook in hooks:
        hook.remove()

    for module in convolutions:
        module.__class__ = FastConv2d
    for norm, node in input_node_by_norm.items():
        conv = module_by_output_node.get(node)
        if not isinstance(conv, FastConv2d):
            continue
        if consumer_counts[node] == call_counts[conv] == call_counts[norm] == 1:
            conv.fold(norm)
    model.to(memory_format=torch.channels_last)


@torch.no_grad()
def merge_folded_norms(model: nn.Module) -> None:
    """Store the folded norms of `model` in its convolutions' parameters, and remove the norms.

    It changes the state dict, so it is for a copy that is only run or traced.
    """
    for name, module in list(model.named_modules()):
        if isinstance(module, FastConv2d) and module.norms:
            weight, bias = module.compute_folded_parameters()
            assert bias is not None  # it includes the norm's shift
            module.weight, module.bias, module.norms = nn.Parameter(weight), nn.Parameter(bias), ()
        elif isinstance(module, FrozenNorm) and module.folded:
            model.set_submodule(name, module.act)


def _count_consumers(outputs: Iterable[Tensor]) -> Counter[object]:
    """Return the number of incoming edges of each node in the autograd graph of `outputs`."""
    consumer_counts: Counter[object] = Counter()
    pending_nodes: list[Any] = [output.grad_fn for output in outputs]
    while pending_nodes:
        if (node := pending_nodes.pop()) is not None:
            consumer_counts[node] += 1
            if consumer_counts[node] == 1:
                pending_nodes += [input_node for input_node, _ in node.next_functions]
    return consumer_counts

"""Running a network in ONNX Runtime on a CPU, once it has seen many inputs with the same weights.

ONNX Runtime keeps activations in a blocked layout and fuses operations, which matters for networks
of many narrow layers. Its float32 results differ from torch's only by rounding.
"""

import io
import logging
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

log = logging.getLogger(__name__)

ENVIRONMENT_VARIABLE = "VDA_ONNX_RUNTIME"  # "0" disables it
# A session is built at this many images of one shape, when it would have recovered its cost.
WARMUP_IMAGE_COUNT = 16
MAX_SESSION_COUNT = 8  # per network; each has its own copy of the weights
OPSET = 18
TOLERANCE = 1e-3  # of a session's outputs, relative to the largest magnitude in each
LOG_SEVERITY_FATAL = 4

ForwardFunction = Callable[[Tensor], Sequence[Tensor]]

_is_serving = ContextVar("is_serving", default=False)
_export_lock = threading.Lock()  # torch's exporter has global state


@contextmanager
def assume_serving() -> Iterator[None]:
    """Declare that the networks which this thread runs get many inputs, and are never modified.

    There is then no warm-up, so a result does not depend on how many images preceded it.
    """
    token = _is_serving.set(True)
    try:
        yield
    finally:
        _is_serving.reset(token)


def run_with_onnx_runtime(
    network: nn.Module, forward_function: ForwardFunction, images: Tensor
) -> list[Tensor]:
    """Return `forward_function(images)`, computed by ONNX Runtime when that pays.

    Images run separately, which keeps their activations in the CPU cache. A session is
    discarded when any weight changes. Module hooks do not run in a session.

    Args:
        network: The module whose parameters and buffers `forward_function` reads.
        forward_function: A method whose outputs have one row per image, which depends only on
            that image and on the tensors of `network`.
        images: (N, C, H, W) inputs.
    """
    is_enabled = os.environ.get(ENVIRONMENT_VARIABLE) != "0" and is_eager_cpu_inference(images)
    # A thread per image scales better than threads within each of many small operators.
    worker_count = min(torch.get_num_threads(), len(images))
    session = None
    if is_enabled and not network.training and not torch.is_autocast_enabled("cpu"):
        # Each worker joins the session's pool. Two pool sizes serve all batch sizes.
        thread_count = 1 if 2 * worker_count > torch.get_num_threads() else torch.get_num_threads()
        session = _get_session(network, forward_function, images, thread_count)
    results: list[Sequence[Tensor]]
    if session and worker_count == 1:
        results = [_run_session(session, image) for image in images.split(1)]
    elif session:
        with ThreadPoolExecutor(worker_count) as executor:
            results = [*executor.map(partial(_run_session, session), images.split(1))]
    else:
        results = [forward_function(image) for image in images.split(1)]
    return [torch.cat(rows) for rows in zip(*results, strict=True)]


def is_eager_cpu_inference(tensor: Tensor) -> bool:
    """Return whether `tensor` is on the CPU, and no autograd, export or FLOP counter is active."""
    is_observed = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    return tensor.is_cpu and not torch.is_grad_enabled() and not is_observed


def create_session_options(thread_count: int | None = None) -> Any:
    """Return options for a session that does not log. `thread_count` defaults to torch's."""
    import onnxruntime  # a slow import

    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_SEVERITY_FATAL  # errors are raised as well as logged
    # The default ignores OMP_NUM_THREADS and the process's CPU affinity.
    options.intra_op_num_threads = thread_count or torch.get_num_threads()
    # Idle threads would spin on the cores that decoding and training need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class _SessionCache:
    """The sessions of one network, stored outside it so that it can still be deep-copied."""

    def __init__(self, tensors: list[Tensor]) -> None:
        # A copy, since fused optimizers and writes to `data` do not increment a tensor's version.
        self.snapshot = [tensor.clone() for tensor in tensors]
        self.image_counts: Counter[Hashable] = Counter()
        self.sessions: dict[Hashable, Any] = {}  # None where building one failed

    def matches(self, tensors: list[Tensor]) -> bool:
        """Return whether `tensors` have the values from which the sessions were built."""
        return len(tensors) == len(self.snapshot) and all(map(torch.equal, tensors, self.snapshot))


_caches_by_network: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _list_tensors(network: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers of `network`, faster than its own methods do."""
    modules, tensors = [network], []
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        tensors += [*module._parameters.values(), *module._buffers.values()]
    return [tensor for tensor in tensors if tensor is not None]


class _TracedModule(nn.Module):
    def __init__(self, network: nn.Module, forward_function: ForwardFunction) -> None:
        super().__init__()
        self.network = network
        self.forward_function = forward_function

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.forward_function(image))


def _get_session(
    network: nn.Module,
    forward_function: ForwardFunction,
    images: Tensor,
    thread_count: int,
) -> Any:
    """Count `images` towards the warm-up, and return the session for them if there is one."""
    cache, is_serving = _caches_by_network.get(network), _is_serving.get()
    if cache is None or not (is_serving or cache.matches(_list_tensors(network))):
        cache = _caches_by_network[network] = _SessionCache(_list_tensors(network))
    signature = forward_function.__name__, images.shape[1:], thread_count
    if signature not in cache.sessions and len(cache.sessions) < MAX_SESSION_COUNT:
        cache.image_counts[signature] += len(images)
        if is_serving or cache.image_counts[signature] >= WARMUP_IMAGE_COUNT:
            with _export_lock:
                if signature not in cache.sessions:  # another thread may have built it
                    session = _build_session(network, forward_function, images[:1], thread_count)
                    cache.sessions[signature] = session
    return cache.sessions.get(signature)


def _build_session(
    network: nn.Module, forward_function: ForwardFunction, image: Tensor, thread_count: int
) -> Any:
    """Return a session that reproduces `forward_function` on the batch `image` of one, or None."""
    import onnxruntime  # a slow import

    graph, module = io.BytesIO(), _TracedModule(network, forward_function).eval()
    try:
        with warnings.catch_warnings(action="ignore"):
            # The TorchScript exporter takes under a second, and the newer one twenty times that.
            options: dict[str, Any] = {"input_names": ["image"], "opset_version": OPSET}
            torch.onnx.export(module, (image,), graph, dynamo=False, **options)  # type: ignore[arg-type]
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(
            graph.getvalue(), create_session_options(thread_count), providers
        )
        for actual, expected in zip(_run_session(session, image), module(image), strict=True):
            tolerance = TOLERANCE * float(expected.abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    except Exception as error:  # the exporter and ONNX Runtime have no common base class for errors
        log.info("Running the model in torch, because ONNX Runtime cannot: %s", error)
        return None
    return session


def _run_session(session: Any, image: Tensor) -> list[Tensor]:
    """Return the outputs of `session` for the batch `image` of one."""
    return [*map(torch.from_numpy, session.run(None, {"image": image.contiguous().numpy()}))]

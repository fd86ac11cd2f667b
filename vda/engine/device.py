"""Selecting the device and the fastest floating-point precision that it supports in hardware."""

import ctypes
import platform
from dataclasses import dataclass
from typing import Literal

import torch

from vda.errors import UserError, convert_to_user_error

Precision = Literal["auto", "float32", "bfloat16", "float16"]

# The major CUDA compute capabilities that introduced tensor cores for each dtype.
MIN_BFLOAT16_CAPABILITY = 8  # Ampere
MIN_FLOAT16_CAPABILITY = 7  # Volta

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


@dataclass(frozen=True)
class Runtime:
    """The `device` that a model runs on, and the `dtype` that autocast uses there."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", precision: Precision = "auto") -> "Runtime":
        """Resolve a device name and a precision.

        Args:
            device: A torch device name, or `auto` for CUDA if it is available and else the CPU.
            precision: A dtype name, or `auto` for the fastest dtype on that device.

        Raises:
            UserError: If the device is unknown or unavailable.
        """
        torch_device = _resolve_device(device)
        if precision == "auto":
            return cls(torch_device, _select_fastest_dtype(torch_device))
        return cls(torch_device, getattr(torch, precision))

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `dtype`. It is disabled for float32."""
        enabled = self.dtype != torch.float32
        dtype = self.dtype if enabled else None
        # In torch 2.10, a weight that is first cast without gradients is cached without them.
        return torch.autocast(self.device.type, dtype, enabled=enabled, cache_enabled=False)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def has_native_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions and torch has kernels that use them."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


def reuse_freed_memory() -> None:
    """Make glibc's allocator keep freed memory in this process. Elsewhere, do nothing.

    By default it unmaps every large tensor, and the page faults of the next allocation can take
    a quarter of a training step on a CPU.
    """
    _set_allocator_option(M_MMAP_MAX, 0)  # never allocate with mmap
    _set_allocator_option(M_TRIM_THRESHOLD, -1)  # never shrink the heap


def share_freed_memory() -> None:
    """Make threads that start from now on use glibc's existing arenas. Elsewhere, do nothing.

    With `reuse_freed_memory`, each of a many-camera process's arenas would otherwise grow to the
    peak of any thread that has used it, such as one that loads a model.
    """
    _set_allocator_option(M_ARENA_MAX, 1)


def _set_allocator_option(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


def _resolve_device(name: str) -> torch.device:
    if name == "auto":  # never MPS, on which vda has not been run
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with convert_to_user_error(f"device {name!r}", "unknown", RuntimeError):
        device = torch.device(name)
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not accelerator or accelerator.type != device.type:
        raise UserError(f"device {name!r} is not available here. Use 'auto' or 'cpu'.")
    device_count = torch.accelerator.device_count()
    if (device.index or 0) >= device_count:
        raise UserError(
            f"device {name!r}: the index must be below the device count, {device_count}"
        )
    return device


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        capability, _ = torch.cuda.get_device_capability(device)
        if capability >= MIN_BFLOAT16_CAPABILITY:
            return torch.bfloat16
        return torch.float16 if capability >= MIN_FLOAT16_CAPABILITY else torch.float32
    # Emulated bfloat16 is slower than float32.
    return torch.bfloat16 if device.type == "cpu" and has_native_cpu_bfloat16() else torch.float32

"""The device of this process, and the precision that suits it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from internvl_train.errors import UserError

# Options of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"This node has {torch.cuda.device_count()} GPUs, but more ranks. Start one rank for each GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory() -> None:
    """glibc keeps the buffers of layers that were gathered and freed, until they add up to the whole model."""
    if glibc := _glibc():
        glibc.mallopt(_MMAP_THRESHOLD, 2**20)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """glibc gives each large tensor new pages, and faulting them in takes 7% of a step on a CPU."""
    if glibc := _glibc():
        glibc.mallopt(_MMAP_MAX, 0)
        glibc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if glibc:
            glibc.mallopt(_MMAP_MAX, 65536)
            glibc.mallopt(_TRIM_THRESHOLD, 2**26)
            glibc.malloc_trim(0)


def resolve_precision(precision: str, device: torch.device) -> str:
    """Settle `auto`, and refuse FP8 on a GPU that lacks it. A CPU emulates it."""
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16" if has_bf16 else "fp32"
    if precision == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            f"engine.precision: {torch.cuda.get_device_name(device)} has no FP8, which came with Ada and Hopper. "
            "Set it to bf16."
        )
    return precision


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the precision of weights and activations. FP8 is used only inside products."""
    return torch.float32 if resolve_precision(precision, device) == "fp32" else torch.bfloat16

"""The device of this process: which it is, the precision that suits it, and on a CPU, how it allocates memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from internvl_train.errors import UserError

# Ada is the first generation of GPUs with FP8.
_MIN_FP8_CAPABILITY = (8, 9)

# These options of glibc's `mallopt` have their names and numbers from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_NEVER_TRIM = -1
_DEFAULT_MMAP_MAX = 65536
# This is the most that glibc's self-adjusting threshold reaches.
_RESTORED_TRIM_THRESHOLD = 64 * 2**20
_LARGE_BUFFER_BYTES = 2**20


def local_device() -> torch.device:
    """Return this rank's GPU and make it the current one, or return the CPU if there is no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank >= torch.cuda.device_count():
        raise UserError(f"This node has {torch.cuda.device_count()} GPUs, but more ranks. Start one rank for each GPU.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return the precision that `auto` stands for, and refuse FP8 on a GPU that lacks it. A CPU emulates FP8."""
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16" if has_bf16 else "fp32"
    if precision == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability(device) < _MIN_FP8_CAPABILITY:
        raise UserError(
            f"engine.precision: {torch.cuda.get_device_name(device)} has no FP8, which came with Ada and Hopper. "
            "Set it to bf16."
        )
    return precision


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of weights and activations. FP8 is used only inside matrix products."""
    return torch.float32 if resolve_precision(precision, device) == "fp32" else torch.bfloat16


def return_freed_memory() -> None:
    """Make glibc give large buffers back to the system as soon as they are freed.

    Otherwise it keeps the buffers of layers that were gathered and freed, until they add up to the whole model.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BUFFER_BYTES)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory and use it again.

    Otherwise it gives each large tensor new pages, and faulting them in takes 7% of a step on a CPU.
    """
    glibc = _glibc()
    if glibc is None:
        yield
        return
    glibc.mallopt(_M_MMAP_MAX, 0)
    glibc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    try:
        yield
    finally:
        glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        glibc.mallopt(_M_TRIM_THRESHOLD, _RESTORED_TRIM_THRESHOLD)
        glibc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

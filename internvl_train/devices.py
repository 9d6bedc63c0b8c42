"""The device of this process, and the precision that suits it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from internvl_train.errors import UserError

_PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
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


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return _PRECISIONS[precision]


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name in _PRECISIONS if _PRECISIONS[name] == dtype)

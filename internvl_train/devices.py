"""The device of this process, and the precision that suits it."""

import ctypes
import os
import platform

import torch

from internvl_train.errors import UserError

_PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"This node has {torch.cuda.device_count()} GPUs, but more ranks. Start one rank for each GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def return_freed_memory() -> None:
    """glibc keeps the buffers of layers that were gathered and freed, until they add up to the whole model."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**20)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return _PRECISIONS[precision]


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name in _PRECISIONS if _PRECISIONS[name] == dtype)

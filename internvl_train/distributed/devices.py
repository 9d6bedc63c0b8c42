"""The device of this process: which it is, and the precision that suits it."""

import psutil
import torch

from internvl_train.distributed.ranks import launched_local_rank, ranks_on_this_node
from internvl_train.errors import UserError

# Ada is the first generation of GPUs with FP8.
_MIN_FP8_CAPABILITY = (8, 9)
_AMPERE = (8, 0)


def local_device() -> torch.device:
    """Return this rank's GPU and make it the current one, or return the CPU if there is no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank = launched_local_rank()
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


def has_native_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether torch's own fast GPU kernels run on this device in this precision."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= _AMPERE


def free_bytes(device: torch.device) -> int:
    """Return how much memory this rank could still allocate on its device."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available) // ranks_on_this_node()
    unused_in_torchs_cache = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_in_torchs_cache

"""Causal attention inside each sample of a pack, without a mask over the pack."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_HAS_FLASH_ATTN = find_spec("flash_attn") is not None
# Newer torch wants to be told about grouped heads; 2.11 has no such argument.
_TORCH_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
# On a GPU in bf16, the kernel then keeps a key and a value for each query head.
REPEATS_KEY_HEADS = not (_HAS_FLASH_ATTN or _TORCH_TAKES_GROUPED_HEADS)


@dataclass(frozen=True)
class Boundaries:
    """Where a pack's samples lie. The lengths stay on the host, so that no layer waits for the device."""

    lengths: tuple[int, ...]
    offsets: Tensor  # [samples + 1], int32
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str) -> Self:
        # A copy from memory that is not pinned may wait for the device.
        offsets = torch.tensor(
            [0, *accumulate(lengths)], dtype=torch.int32, pin_memory=torch.device(device).type == "cuda"
        )
        return cls(tuple(lengths), offsets.to(device, non_blocking=True), max(lengths))


def varlen_attention(
    query: Tensor,  # [tokens, heads, head size]
    key: Tensor,  # [tokens, key heads, head size]
    value: Tensor,  # [tokens, key heads, head size]
    boundaries: Boundaries,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:  # [tokens, heads, head size]
    """`window` is how many tokens a query sees, itself included."""
    if window is not None and window >= boundaries.longest:
        window = None
    if not _has_varlen_kernel(query.device, query.dtype, query.shape[-1], value.shape[-1]):
        return sample_by_sample(query, key, value, boundaries, scale, window)
    kernel = flash_attn_varlen if _HAS_FLASH_ATTN else torch_varlen
    return kernel(query, key, value, boundaries, scale, window)


@cache
def _has_varlen_kernel(device: torch.device, dtype: torch.dtype, head_size: int, value_size: int) -> bool:
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
        and head_size == value_size <= 256
        and head_size % 8 == 0
    )


def _reach(window: int | None) -> tuple[int, int]:
    """How many tokens the kernels look back and ahead; -1 is no limit."""
    return (-1 if window is None else window - 1, 0)


def flash_attn_varlen(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float | None, window: int | None
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    offsets, longest = boundaries.offsets, boundaries.longest
    output: Tensor = flash_attn_varlen_func(
        query,
        key,
        value,
        offsets,
        offsets,
        longest,
        longest,
        softmax_scale=scale,
        causal=True,
        window_size=_reach(window),
    )
    return output


def torch_varlen(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float | None, window: int | None
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": _reach(window)}
    group = query.shape[1] // key.shape[1]
    if group > 1 and _TORCH_TAKES_GROUPED_HEADS:
        options["enable_gqa"] = True
    elif group > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    offsets, longest = boundaries.offsets, boundaries.longest
    output = varlen_attn(query, key, value, offsets, offsets, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output


def sample_by_sample(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float | None, window: int | None
) -> Tensor:
    outputs = []
    # One split has one backward node; slices would each build a gradient the size of the pack.
    for sample in zip(*(tensor.split(list(boundaries.lengths)) for tensor in (query, key, value)), strict=True):
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in sample)  # [1, heads, length, head size]
        length = queries.shape[2]
        band = None
        if window is not None and window < length:
            band = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        output = F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=band, is_causal=band is None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)

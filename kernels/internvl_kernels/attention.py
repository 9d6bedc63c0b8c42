"""Attention inside each sample of a pack, without a mask over the pack, and inside each tile or frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend, sdpa_kernel


class SampleBoundaries(NamedTuple):
    """Where a pack's samples lie. The lengths stay on the host, so that no layer waits for the device."""

    lengths: tuple[int, ...]
    cu_seqlens: Tensor  # [samples + 1], int32


def varlen_attention(
    query: Tensor,  # [tokens, heads, head size]
    key: Tensor,  # [tokens, key heads, head size]
    value: Tensor,  # [tokens, key heads, head size]
    boundaries: SampleBoundaries,
    scale: float | None = None,
    window: int | None = None,
    native: bool = False,
    key_boundaries: SampleBoundaries | None = None,
) -> Tensor:  # [tokens, heads, head size]
    """Attend causally within each sample. `window` is how many tokens a query sees, itself included.

    With `key_boundaries`, a sample may have more keys and values than queries. The queries are then its last tokens.
    """
    key_boundaries = key_boundaries or boundaries
    max_keys = max(key_boundaries.lengths)
    if window is not None and window >= max_keys:
        window = None
    head_size = query.shape[-1]
    if not (native and head_size == value.shape[-1] <= 256 and head_size % 8 == 0):
        return _sample_by_sample(query, key, value, boundaries.lengths, key_boundaries.lengths, scale, window)
    reach = {"window_size_left": -1 if window is None else window - 1, "window_size_right": 0}
    if window is None and torch_attention.current_flash_attention_impl() == "FA4":
        reach = {}  # On torch 2.11, its backward pass refuses even a window without limits.
    # `varlen_attn` calls this operator too, but on torch 2.11 it has no way to ask for grouped heads.
    # Its mask lines the last query up with the last key.
    outputs = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=boundaries.cu_seqlens,
        cum_seq_k=key_boundaries.cu_seqlens,
        max_q=max(boundaries.lengths),
        max_k=max_keys,
        dropout_p=0.0,
        is_causal=window is None,
        return_debug_mask=False,
        scale=scale,
        **reach,
    )
    attended: Tensor = outputs[0]
    return attended


def _sample_by_sample(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    scale: float | None,
    window: int | None,
) -> Tensor:
    if query.is_cuda and query.dtype == torch.float32:
        # The one fp32 kernel that keeps no scores takes no grouped heads.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    outputs = []
    # One split has one backward node; slices would each build a gradient the size of the pack.
    splits = query.split(list(lengths)), key.split(list(key_lengths)), value.split(list(key_lengths))
    for sample in zip(*splits, strict=True):
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in sample)  # [1, heads, length, head size]
        length = keys.shape[2]
        earlier_keys = length - queries.shape[2]
        reach = min(window or length, length)
        band = None
        if earlier_keys or reach < length:
            band = torch.ones(queries.shape[2], length, dtype=torch.bool, device=query.device)
            band = band.tril(earlier_keys).triu(earlier_keys + 1 - reach)
        output = F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=band, is_causal=band is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def tile_attention(
    query: Tensor,  # [tiles, positions, width]
    key: Tensor,
    value: Tensor,
    heads: int,
    dropout: float = 0.0,
    native: bool = False,
) -> Tensor:  # [tiles, positions, width]
    """Attend from each position of a tile to all of them."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if native and not torch_attention.current_flash_attention_impl():
        # torch's own flash kernel is version 2, which does not use Hopper's instructions.
        backends.insert(0, SDPBackend.CUDNN_ATTENTION)
    query, key, value = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (query, key, value))
    with sdpa_kernel(backends, set_priority=True):
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    return attended.transpose(1, 2).flatten(2)


def segment_attention(
    query: Tensor,  # [positions, heads, head size], as are the keys, the values and the result
    key: Tensor,
    value: Tensor,
    segments: SampleBoundaries,
    native: bool = False,
) -> Tensor:
    """Attend from each position to all those of its segment, which is a frame or a window of one."""
    head_size = query.shape[-1]
    if native and head_size <= 256 and head_size % 8 == 0:
        longest = max(segments.lengths)
        outputs = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=segments.cu_seqlens,
            cum_seq_k=segments.cu_seqlens,
            max_q=longest,
            max_k=longest,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
        )
        attended: Tensor = outputs[0]
        return attended

    # Neighbouring segments of one length run as one batch.
    batches = [(len(list(equal)), length) for length, equal in groupby(segments.lengths)]
    sizes = [count * length for count, length in batches]
    results = []
    for shape, *inputs in zip(batches, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        queries, keys, values = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in inputs)
        results.append(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(0, 1))
    return torch.cat(results)


def installed_flash_attention(device: torch.device) -> str | None:
    """Return torch's name for flash-attn 3 or 4, if one is installed that runs on this GPU."""
    generation = torch.cuda.get_device_capability(device)[0]
    if generation == 9 and find_spec("flash_attn_interface"):
        return "FA3"
    # By its distribution, as version 2 installs a module of the same name.
    if generation in (9, 10) and any(distributions(name="flash-attn-4")):
        return "FA4"
    return None


@contextmanager
def flash_attention(version: str | None) -> Iterator[None]:
    """Send torch's flash operators, forward and backward, to that version. None leaves them as they are."""
    if version is None:
        yield
        return
    torch_attention.activate_flash_attention_impl(version)
    try:
        yield
    finally:
        torch_attention.restore_flash_attention_impl()

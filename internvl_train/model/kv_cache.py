"""In generation, attention reads the keys and values of earlier tokens from a cache. Training's blocks run unchanged.

Each sequence has a *slot* in the cache. One forward pass runs the newest token of every sequence that is under way,
and after those the prompts that are starting, end to end as in a pack. What a prompt has in common with the start of
another slot, such as a system prompt or an image, is copied from there and not run.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from internvl_kernels.attention import SampleBoundaries, varlen_attention
from internvl_train.data.media.tiling import TokenGrid


class LayerCache(NamedTuple):
    keys: Tensor  # [slots, key heads, length, head size]
    values: Tensor


class KeyValueCache:
    """Each layer's tensors are made on first use, and follow `slots` and `length` when those change."""

    def __init__(self) -> None:
        self.slots = 0
        self.length = 0
        self._layers: dict[int, LayerCache] = {}

    def layer(self, number: int, key: Tensor, value: Tensor) -> LayerCache:
        """Return one layer's cache. Its new keys and values, [rows, key heads, head size], give the other sizes."""
        old = self._layers.get(number)
        if old and (len(old.keys), old.keys.shape[2]) == (self.slots, self.length):
            return old
        # Unused places must be finite, as a mask multiplies them by zero.
        keys, values = (rows.new_zeros(self.slots, rows.shape[1], self.length, rows.shape[2]) for rows in (key, value))
        if old:
            overlap = (slice(min(self.slots, len(old.keys))), slice(None), slice(min(self.length, old.keys.shape[2])))
            keys[overlap] = old.keys[overlap]
            values[overlap] = old.values[overlap]
        self._layers[number] = LayerCache(keys, values)
        return self._layers[number]


class StartingPrompt(NamedTuple):
    slot: int
    length: int
    # Its first so many tokens are those of the prompt in the slot `donor`, which may start earlier in the same pass.
    shared: int
    donor: int


class CachedAttention:
    """This takes the place of `PackedSamples` for one pass. The LLM's layers call `attend` in their order."""

    def __init__(
        self, cache: KeyValueCache, slots: list[int], positions: list[int], prompts: list[StartingPrompt]
    ) -> None:
        """`slots` and `positions` are those of the newest token of each sequence that is under way."""
        self._cache = cache
        self._slots = slots
        self._positions = positions
        self._prompts = prompts
        self._layers_done = 0
        self._device = torch.device("cpu")

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, native: bool
    ) -> Tensor:  # [rows, heads, head size], as are the inputs
        self._device = query.device
        cache = self._cache.layer(self._layers_done, key, value)
        self._layers_done += 1
        running = len(self._slots)
        outputs = []
        if running:
            slots, positions = self._places
            cache.keys[slots, :, positions] = key[:running]
            cache.values[slots, :, positions] = value[:running]
            # The queries that share a key head go in as its query positions, so that no key is repeated.
            grouped = query[:running].unflatten(1, (key.shape[1], -1))  # [running, key heads, group, head size]
            attend = self._attend_slot_by_slot if query.is_cpu else self._attend_in_all_slots
            outputs.append(attend(grouped, cache, scale, window).flatten(1, 2))
        if self._prompts:
            whole_keys = self._store_prompts(cache.keys, key[running:])
            whole_values = self._store_prompts(cache.values, value[running:])
            # The kernel of training wants a query for every key, so those of shared tokens are zeros.
            whole_queries = query.new_zeros(len(whole_keys), *query.shape[1:])
            whole_queries[self._unshared_rows] = query[running:]
            attended = varlen_attention(
                whole_queries, whole_keys, whole_values, self._boundaries, scale, window, native
            )
            outputs.append(attended[self._unshared_rows])
        return torch.cat(outputs)

    def _attend_slot_by_slot(self, query: Tensor, cache: LayerCache, scale: float | None, window: int | None) -> Tensor:
        """On a CPU, calls cost little and reading memory costs much, so no slot is read past its end."""
        outputs = []
        for slot_query, slot, position in zip(query.split(1), self._slots, self._positions, strict=True):
            first = max(0, position + 1 - window) if window else 0
            seen = (slice(slot, slot + 1), slice(None), slice(first, position + 1))
            outputs.append(
                F.scaled_dot_product_attention(slot_query, cache.keys[seen], cache.values[seen], scale=scale)
            )
        return torch.cat(outputs)

    def _attend_in_all_slots(self, query: Tensor, cache: LayerCache, scale: float | None, window: int | None) -> Tensor:
        """On a GPU it is the other way round, so one call with a mask covers all slots up to the last in use."""
        slots, _ = self._places
        distances = self._distances
        is_seen = (distances >= 0) & (distances < window) if window else distances >= 0
        used = (slice(len(distances)), slice(None), slice(distances.shape[-1]))
        all_queries = query.new_zeros(len(distances), *query.shape[1:])
        all_queries[slots] = query
        # cuDNN would build a graph for each new length.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            keys = cache.keys[used]
            attended = F.scaled_dot_product_attention(all_queries, keys, cache.values[used], is_seen, scale=scale)
        return attended[slots]

    def _store_prompts(self, cache: Tensor, new_rows: Tensor) -> Tensor:
        """Fill the starting prompts' slots, and return the whole prompts' rows: [tokens, key heads, head size]."""
        unshared_lengths = [prompt.length - prompt.shared for prompt in self._prompts]
        for prompt, rows in zip(self._prompts, new_rows.split(unshared_lengths), strict=True):
            if prompt.shared and prompt.donor != prompt.slot:
                cache[prompt.slot, :, : prompt.shared] = cache[prompt.donor, :, : prompt.shared]
            cache[prompt.slot, :, prompt.shared : prompt.length] = rows.transpose(0, 1)
        return torch.cat([cache[prompt.slot, :, : prompt.length].transpose(0, 1) for prompt in self._prompts])

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self._slots, device=self._device), torch.tensor(self._positions, device=self._device)

    @cached_property
    def _distances(self) -> Tensor:
        """Return how far each place lies before its slot's newest token: [slots, 1, 1, length]."""
        slots, positions = self._places
        newest = positions.new_zeros(max(self._slots) + 1).index_put((slots,), positions)
        return newest[:, None, None, None] - torch.arange(max(self._positions) + 1, device=self._device)

    @cached_property
    def _unshared_rows(self) -> Tensor:
        is_unshared = torch.cat([torch.arange(prompt.length) >= prompt.shared for prompt in self._prompts])
        return is_unshared.nonzero()[:, 0].to(self._device)

    @cached_property
    def _boundaries(self) -> SampleBoundaries:
        lengths = tuple(prompt.length for prompt in self._prompts)
        return SampleBoundaries(lengths, torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32).to(self._device))


@dataclass(frozen=True)
class GenerationPass:
    """The inputs of one forward pass in generation."""

    input_ids: Tensor  # [rows]
    position_ids: Tensor  # [rows], or [rows, 3] under M-RoPE
    # With None, the ViT does not run. Without any tile, it runs a blank one, to keep in step with other ranks.
    tiles: Tensor | None  # [tiles, channels, size, size], uint8
    grids: tuple[TokenGrid, ...]
    image_positions: Tensor  # [tiles * tokens per tile]
    # Each sequence's last row predicts its next token.
    last_rows: Tensor  # [sequences]
    attention: CachedAttention

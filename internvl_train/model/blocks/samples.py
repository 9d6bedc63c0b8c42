"""Attention over a pack's samples, for our decoder and for transformers' layers alike."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

from torch import Tensor

from internvl_kernels.attention import SampleBoundaries, varlen_attention
from internvl_kernels.gather import share_rows
from internvl_train.data.loader.pack import Pack


class SampleAttention(Protocol):
    """This is how a layer attends: within a pack's samples in training, and over a cache in generation."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, native: bool
    ) -> Tensor: ...


@dataclass(frozen=True)
class PackedSamples:
    """How the rows that the LLM runs make up whole samples: one row for each token, unless the pack has shortcuts."""

    boundaries: SampleBoundaries
    run_positions: Tensor | None = None  # [rows]
    shared_prefix_index: Tensor | None = None  # [tokens]
    # These are the rows of each sequence's keys and values. A pair's rejected answer also has those of its prompt.
    key_rows: Tensor | None = None
    key_boundaries: SampleBoundaries | None = None

    @classmethod
    def of(cls, pack: Pack) -> Self:
        samples = cls(SampleBoundaries(pack.lengths, pack.cu_seqlens), pack.run_positions, pack.shared_prefix_index)
        if pack.key_positions is None or pack.cu_seqlens_keys is None:
            return replace(samples, key_rows=pack.shared_prefix_index)
        key_boundaries = SampleBoundaries(pack.key_lengths, pack.cu_seqlens_keys)
        return replace(samples, key_rows=samples.rows_of(pack.key_positions), key_boundaries=key_boundaries)

    def to_rows(self, by_token: Tensor) -> Tensor:
        return by_token if self.run_positions is None else by_token.index_select(0, self.run_positions)

    def rows_of(self, positions: Tensor) -> Tensor:
        return positions if self.shared_prefix_index is None else self.shared_prefix_index.index_select(0, positions)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, native: bool
    ) -> Tensor:  # [rows, heads, head size], as are the inputs
        if self.shared_prefix_index is not None:
            query = share_rows(query, self.shared_prefix_index)
        if self.key_rows is not None:
            key = share_rows(key, self.key_rows)
            value = share_rows(value, self.key_rows)
        attended = varlen_attention(query, key, value, self.boundaries, scale, window, native, self.key_boundaries)
        return self.to_rows(attended)

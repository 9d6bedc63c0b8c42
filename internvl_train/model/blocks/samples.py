"""Attention over a pack's samples, for our decoder and for transformers' layers alike."""

from dataclasses import dataclass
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

    @classmethod
    def of(cls, pack: Pack) -> Self:
        return cls(SampleBoundaries(pack.lengths, pack.cu_seqlens), pack.run_positions, pack.shared_prefix_index)

    def to_rows(self, by_token: Tensor) -> Tensor:
        return by_token if self.run_positions is None else by_token.index_select(0, self.run_positions)

    def rows_of(self, positions: Tensor) -> Tensor:
        return positions if self.shared_prefix_index is None else self.shared_prefix_index.index_select(0, positions)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, native: bool
    ) -> Tensor:  # [rows, heads, head size], as are the inputs
        if self.shared_prefix_index is not None:
            query, key, value = (share_rows(rows, self.shared_prefix_index) for rows in (query, key, value))
        return self.to_rows(varlen_attention(query, key, value, self.boundaries, scale, window, native))

"""Attention over a pack whose tokens are divided among the ranks of a group, as in DeepSpeed-Ulysses.

Everywhere else, a rank has some of the tokens with all heads. An all-to-all gives it all tokens with some of the heads,
it attends as if it were alone, and a second all-to-all goes back.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from internvl_train.distributed.sequence_group import SequenceGroup
from internvl_train.model.blocks.samples import PackedSamples


@dataclass(frozen=True)
class SharedSamples:
    whole: PackedSamples
    group: SequenceGroup

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, native: bool
    ) -> Tensor:  # [own tokens, heads, head size], as are the inputs
        own_tokens, heads, _ = query.shape
        ranks = self.group.size
        inputs = _with_divisible_heads(query, key, value, ranks)

        # The three travel as one, so that the backward pass has no order to choose, which could differ between ranks.
        by_member = [tensor.reshape(own_tokens, ranks, -1).transpose(0, 1) for tensor in inputs]
        arrived = self.group.all_to_all(
            torch.cat(by_member, dim=2).flatten(0, 1)
        )  # [ranks * own tokens, own heads' width]
        tokens = sum(self.whole.boundaries.lengths)
        pieces = arrived[:tokens].split([tensor.shape[2] for tensor in by_member], dim=1)
        query, key, value = (
            piece.unflatten(1, (-1, tensor.shape[2])) for piece, tensor in zip(pieces, inputs, strict=True)
        )

        attended = self.whole.attend(query, key, value, scale, window, native)  # [tokens, own heads, head size]
        padded = F.pad(attended, (0, 0, 0, 0, 0, len(arrived) - tokens))
        returned = self.group.all_to_all(padded).unflatten(0, (ranks, own_tokens))
        return returned.transpose(0, 1).flatten(1, 2)[:, :heads]


def _with_divisible_heads(query: Tensor, key: Tensor, value: Tensor, ranks: int) -> tuple[Tensor, ...]:
    """Repeat and add heads until each rank can get equally many, with the keys and values that its queries share."""
    heads = query.shape[1]
    key_heads = key.shape[1]
    missing_heads = -heads % ranks
    repeats = (heads if missing_heads else math.lcm(key_heads, ranks)) // key_heads
    if repeats > 1:
        # Unlike that of `repeat_interleave`, the gradient of this is summed in a fixed order on a GPU.
        key, value = (tensor[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for tensor in (key, value))
    if not missing_heads:
        return query, key, value
    return tuple(F.pad(tensor, (0, 0, 0, missing_heads)) for tensor in (query, key, value))

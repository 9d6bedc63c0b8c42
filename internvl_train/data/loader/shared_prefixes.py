"""Finds the tokens of a pack that the LLM need not run.

There are two kinds. Samples that start alike, with one system prompt say, have the same hidden states until they
differ, so that prefix is run once. And nothing reads the hidden states of a sample's tokens from its last target on.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

# Leaving out less than this share of the tokens does not pay. Attention still runs on whole samples, and spreading
# its inputs out again takes some time.
WORTHWHILE_SHARE = 0.05
_NO_PREVIOUS_TOKEN = -1


def find_positions_to_run(
    lengths: Sequence[int], ids: Tensor, image_positions: Tensor, predicting_positions: Tensor, borrowed: Sequence[int]
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return a pack's `run_positions` and `shared_prefix_index`, or None for both if they would save too little.

    The first are the positions to run. The second has, for every position, the index of the one that stands for it.
    `lengths` and `borrowed` are those of the pack's sequences.
    """
    token_ids = ids.tolist()
    predicting = set(predicting_positions.tolist())
    # An image token's id says nothing of its content. A predicting position is not shared, so that none is read twice.
    unshareable = predicting | set(image_positions.tolist())
    # A sequence that goes on from another does not start like one that only has the same ids.
    starts = accumulate(lengths, initial=0)
    unshareable |= {start for start, tokens in zip(starts, borrowed, strict=False) if tokens}

    run_positions: list[int] = []
    shared_prefix_index: list[int] = []
    # This trie of the prefixes leads from a token's index in `run_positions` and the next id to that next token's.
    prefix_trie: dict[tuple[int, int], int] = {}
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        needed_stop = _stop_of_needed_tokens(start, stop, predicting)

        # The sample's prefix is looked up token by token, and only what no earlier sample had is run.
        index = _NO_PREVIOUS_TOKEN
        for position in range(start, needed_stop):
            if position in unshareable:
                break
            index = prefix_trie.setdefault((index, token_ids[position]), len(run_positions))
            is_new = index == len(run_positions)
            if is_new:
                run_positions.append(position)
            shared_prefix_index.append(index)

        # The needed tokens after the prefix all stand for themselves.
        after_prefix = range(len(shared_prefix_index), needed_stop)
        shared_prefix_index += range(len(run_positions), len(run_positions) + len(after_prefix))
        run_positions += after_prefix

        # Any index will do for the rest, as no needed token attends to them.
        shared_prefix_index += shared_prefix_index[-1:] * (stop - needed_stop)

    if len(run_positions) > (1 - WORTHWHILE_SHARE) * len(token_ids):
        return None, None
    return torch.tensor(run_positions), torch.tensor(shared_prefix_index)


def _stop_of_needed_tokens(start: int, stop: int, predicting: set[int]) -> int:
    """Return the position after a sample's last predicting one. A sample without any is run whole."""
    for position in reversed(range(start, stop)):
        if position in predicting:
            return position + 1
    return stop

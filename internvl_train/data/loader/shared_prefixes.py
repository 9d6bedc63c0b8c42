"""The tokens of a pack that the LLM need not run.

Samples that start alike, with one system prompt say, have the same hidden states until they differ. And nothing reads
those of a sample's tokens from its last target on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Attention still runs on whole samples, and spreading its inputs out again takes some time.
WORTHWHILE_SHARE = 0.05


def find_shortcuts(
    lengths: Sequence[int], ids: Tensor, image_positions: Tensor, predicting: Tensor
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the positions to run, and for every position the one of those that stands for it, if that saves work."""
    tokens, read = ids.tolist(), set(predicting.tolist())
    # An image token's id says nothing of its content. A read position stays its own, so that none is read twice.
    unshared = read | set(image_positions.tolist())
    run: list[int] = []
    shared_prefix_index: list[int] = []
    # By the place in `run` of the token before, and the id.
    starts: dict[tuple[int, int], int] = {}
    for length in lengths:
        sample, before = range(len(shared_prefix_index), len(shared_prefix_index) + length), -1
        needed = next((position + 1 for position in reversed(sample) if position in read), sample.stop)
        for position in range(sample.start, needed):
            if position in unshared:
                break
            before = starts.setdefault((before, tokens[position]), len(run))
            if before == len(run):
                run.append(position)
            shared_prefix_index.append(before)
        unshared_rest = range(len(shared_prefix_index), needed)
        shared_prefix_index += range(len(run), len(run) + len(unshared_rest))
        run += unshared_rest
        shared_prefix_index += shared_prefix_index[-1:] * (
            sample.stop - needed
        )  # Any will do, as no needed token attends to these.
    if len(run) > (1 - WORTHWHILE_SHARE) * len(tokens):
        return None, None
    return torch.tensor(run), torch.tensor(shared_prefix_index)

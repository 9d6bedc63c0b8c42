"""The tokens of a pack that the LLM need not run.

Samples that start alike, with one system prompt say, have the same hidden states until they differ. And nothing reads
those of a sample's tokens from its last target on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Attention still runs on whole samples, and spreading its inputs out again takes some time.
WORTHWHILE_SHARE = 0.05


def shortcuts(lengths: Sequence[int], ids: Tensor, image_positions: Tensor, predicting: Tensor) -> dict[str, Tensor]:
    """The positions to run, and for every position the one among those that stands for it. Empty if it saves little."""
    tokens, read = ids.tolist(), set(predicting.tolist())
    # An image token's id says nothing of its content. A read position stays its own, so that none is read twice.
    unshared = read | set(image_positions.tolist())
    run: list[int] = []
    stand_ins: list[int] = []
    # By the place in `run` of the token before, and the id.
    starts: dict[tuple[int, int], int] = {}
    for length in lengths:
        sample, before = range(len(stand_ins), len(stand_ins) + length), -1
        needed = next((position + 1 for position in reversed(sample) if position in read), sample.stop)
        for position in range(sample.start, needed):
            if position in unshared:
                break
            before = starts.setdefault((before, tokens[position]), len(run))
            run += [position] * (before == len(run))
            stand_ins.append(before)
        own = range(len(stand_ins), needed)
        stand_ins += range(len(run), len(run) + len(own))
        run += own
        stand_ins += stand_ins[-1:] * (sample.stop - needed)  # Any will do, as no needed token attends to these.
    if len(run) > (1 - WORTHWHILE_SHARE) * len(tokens):
        return {}
    return {"run_positions": torch.tensor(run), "stand_ins": torch.tensor(stand_ins)}

"""The buffered packer: best fit under a token limit and a tile limit."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# More open packs hardly fill them better, and move samples further from their place in the shuffle.
OPEN_PACKS = 20
# A pack that nothing fits into would otherwise hold its samples back for thousands of packs.
MAX_AGE_IN_PACKS = 100


class _OpenPack(NamedTuple):
    """Sorts by free tokens, for the binary search."""

    free_tokens: int
    free_tiles: int
    # How many packs were opened before it.
    number: int
    samples: list[int]


def plan_packs(tokens: ArrayLike, tiles: ArrayLike, *, max_tokens: int, max_tiles: int) -> Iterator[list[int]]:
    """Yields each pack's sample numbers, in training order. Every sample is in exactly one pack."""
    tokens, tiles = np.asarray(tokens), np.asarray(tiles)
    if tokens.ndim != 1 or tokens.shape != tiles.shape:
        raise ValueError(f"tokens and tiles need one entry per sample, not shapes {tokens.shape} and {tiles.shape}")
    for sample in np.flatnonzero((tokens < 1) | (tokens > max_tokens) | (tiles < 0) | (tiles > max_tiles)).tolist():
        raise ValueError(
            f"sample {sample} has {tokens[sample]} tokens and {tiles[sample]} tiles; "
            f"a pack takes 1 to {max_tokens} tokens and at most {max_tiles} tiles"
        )
    fewest_tokens = int(tokens.min()) if len(tokens) else 0
    fewest_tiles = int(tiles.min()) if len(tiles) else 0

    def room(pack: _OpenPack) -> float:
        # By tokens alone, packs that have run out of tiles would stay and crowd out the rest.
        return min(pack.free_tokens / max_tokens, pack.free_tiles / max(1, max_tiles))

    buffer: list[_OpenPack] = []
    numbers, by_age = count(), attrgetter("number")
    for sample, (own_tokens, own_tiles) in enumerate(zip(tokens.tolist(), tiles.tolist(), strict=True)):
        place = bisect_left(buffer, (own_tokens,))
        while place < len(buffer) and buffer[place].free_tiles < own_tiles:
            place += 1
        pack = buffer.pop(place) if place < len(buffer) else _OpenPack(max_tokens, max_tiles, next(numbers), [])
        pack.samples.append(sample)
        pack = _OpenPack(pack.free_tokens - own_tokens, pack.free_tiles - own_tiles, pack.number, pack.samples)
        if pack.free_tokens < fewest_tokens or pack.free_tiles < fewest_tiles:
            yield pack.samples
            continue
        insort(buffer, pack)
        if len(buffer) > OPEN_PACKS:
            oldest = min(buffer, key=by_age)
            leaving = oldest if pack.number - oldest.number > MAX_AGE_IN_PACKS else min(buffer, key=room)
            buffer.remove(leaving)
            yield leaving.samples
    for pack in sorted(buffer, key=by_age):
        yield pack.samples

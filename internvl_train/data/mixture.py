"""The order of samples in an epoch. Any stretch of it can be computed alone, with no state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_ROUNDS = 8
# Very short Feistel halves reach only a few of the possible orders.
_MIN_HALF_BITS = 4


def permute(positions: Numbers, size: int, seed: Sequence[int]) -> Numbers:
    """Where a seeded shuffle of `range(size)` sends `positions`: a Feistel network, walked until it lands in range."""
    half_bits = np.uint64(max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2))
    half_mask = np.uint64((1 << int(half_bits)) - 1)
    keys = np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & half_mask
        for key in keys:
            left, right = right, left ^ (_scramble(right + key) & half_mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class Mixture:
    """An epoch holds `round(r * n)` of a source's n samples: whole copies, and a part drawn anew each epoch."""

    def __init__(self, sizes: Sequence[int], repeats: Sequence[float], seed: int) -> None:
        self._sizes, self._seed = sizes, seed
        self.counts = [max(1, round(size * repeat)) for size, repeat in zip(sizes, repeats, strict=True)]
        self._first_slots = np.cumsum([0, *self.counts])

    def __len__(self) -> int:
        return int(self._first_slots[-1])

    def draw(self, epoch: int, start: int, stop: int) -> tuple[Numbers, Numbers]:
        """The source and the sample of that source at each position from `start` to `stop`."""
        slots = permute(np.arange(start, stop), len(self), (self._seed, epoch, 0))
        sources = np.searchsorted(self._first_slots, slots, side="right") - 1
        samples = slots - self._first_slots[sources]
        for source in np.unique(sources).tolist():
            size = self._sizes[source]
            own = np.flatnonzero(sources == source)
            in_part = own[samples[own] >= self.counts[source] // size * size]
            samples[own] %= size
            samples[in_part] = permute(samples[in_part], size, (self._seed, epoch, source + 1))
        return sources, samples

"""The order of samples in an epoch. Any stretch of it can be computed alone, with no state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from internvl_train.data.tables import IntArray, concatenated_ranges, positions_by_value

_ROUNDS = 8
# Very short Feistel halves reach only a few of the possible orders.
_MIN_HALF_BITS = 4


def permute(positions: IntArray, size: int, seed: Sequence[int]) -> IntArray:
    """Where a seeded shuffle of `range(size)` sends `positions`: a Feistel network, walked until it lands in range."""
    half_bits = max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    keys = np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64).astype(np.uint64)
    send: Callable[[NDArray[np.uint64]], NDArray[np.uint64]] = partial(_feistel, keys, np.uint64(half_bits))
    if half_bits == _MIN_HALF_BITS:  # A handful of samples walks far, and may do so in thousands of epochs.
        send = send(np.arange(4**half_bits, dtype=np.uint64)).__getitem__
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = send(values[pending])
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(keys: NDArray[np.uint64], half_bits: np.uint64, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    half_mask = np.uint64((1 << int(half_bits)) - 1)
    left, right = values >> half_bits, values & half_mask
    for key in keys:
        left, right = right, left ^ (_scramble(right + key) & half_mask)
    return (left << half_bits) | right


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def epoch_counts(sizes: Sequence[int], repeats: Sequence[float], square_root: bool) -> IntArray:
    """An epoch holds `r * n` of a source's n samples. Balancing keeps its size, and shares it out by `r * sqrt(n)`."""
    counts = np.maximum(1, np.round(np.multiply(sizes, repeats))).astype(np.int64)
    return apportion(int(counts.sum()), np.sqrt(sizes) * repeats) if square_root else counts


def apportion(total: int, weights: ArrayLike) -> IntArray:
    """Whole numbers that add up to `total`, each within 1 of its share."""
    shares = np.asarray(weights, np.float64) * total / np.sum(weights)
    counts = np.floor(shares).astype(np.int64)
    counts[np.argsort(counts - shares, kind="stable")[: total - counts.sum()]] += 1
    return counts


@dataclass(frozen=True)
class Mixture:
    """An order of samples in which each source comes at even intervals, so that every stretch holds the mix.

    A source goes through its samples in a new shuffle for each pass and each epoch.
    """

    sizes: IntArray
    # How often each source comes in `counts.sum()` positions.
    counts: IntArray
    seed: int
    epoch: int
    # What each source gave earlier in this epoch, under other weights.
    drawn_before: IntArray

    def draw(self, start: int, stop: int) -> tuple[IntArray, IntArray]:
        """The source, and the sample of that source, at each position from `start` to `stop`."""
        sources, turns = self._interleave(start, stop)
        passes, samples = np.divmod(turns + self.drawn_before[sources], self.sizes[sources])
        for source, own in positions_by_value(sources):
            for number, in_pass in positions_by_value(passes[own]) if self.sizes[source] > 1 else ():
                seed = (self.seed, self.epoch, source, number)
                samples[own[in_pass]] = permute(samples[own[in_pass]], int(self.sizes[source]), seed)
        return sources, samples

    def drawn_by(self, position: int) -> IntArray:
        """What each source has given in this epoch before `position`."""
        first, sources, _ = self._window(position, position)
        return self.drawn_before + first + np.bincount(sources[: position - first.sum()], minlength=len(first))

    def _interleave(self, start: int, stop: int) -> tuple[IntArray, IntArray]:
        first, sources, turns = self._window(start, stop)
        wanted = slice(start - first.sum(), stop - first.sum())
        return sources[wanted], turns[wanted]

    def _window(self, start: int, stop: int) -> tuple[IntArray, IntArray, IntArray]:
        """A source's turn t comes at time (t + its phase) / its count. Sorts those around these positions."""
        total, margin = self.counts.sum(), 2 * len(self.counts)
        first = np.floor(max(0, start - margin) / total * self.counts).astype(np.int64)
        lengths = np.minimum(self.counts, np.ceil((stop + margin) / total * self.counts).astype(np.int64)) - first
        sources, turns = np.arange(len(first)).repeat(lengths), concatenated_ranges(first, lengths)
        phases = np.random.default_rng([self.seed, self.epoch]).random(len(first))
        order = ((turns + phases[sources]) / self.counts[sources]).argsort(kind="stable")
        return first, sources[order], turns[order]

"""Shuffles without a table: any position of a seeded permutation can be computed alone, however long it is."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.tables import IntArray

_Words = NDArray[np.uint64]

_FEISTEL_ROUNDS = 8
# Very short Feistel halves reach only a few of the possible orders.
_MIN_HALF_BITS = 4


def permute(positions: IntArray, size: int, seed: Sequence[int]) -> IntArray:
    """Return where a seeded shuffle of `range(size)` sends each of the positions.

    A Feistel network permutes the numbers below a power of four. It is applied again to a number that lands outside
    `range(size)`, until that lands inside ("cycle walking").
    """
    half_bits = max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    round_keys = np.random.SeedSequence(seed).generate_state(_FEISTEL_ROUNDS, np.uint64).astype(np.uint64)
    network: Callable[[_Words], _Words] = partial(_feistel, round_keys, np.uint64(half_bits))
    if half_bits == _MIN_HALF_BITS:
        # A handful of samples walks far, and may do so in thousands of epochs. Looking the steps up is faster.
        lookup_table = network(np.arange(4**half_bits, dtype=np.uint64))
        network = lookup_table.__getitem__

    values = positions.astype(np.uint64)
    walking = np.arange(len(values))
    while len(walking):
        values[walking] = network(values[walking])
        walking = walking[values[walking] >= size]
    return values.astype(np.int64)


def _feistel(round_keys: _Words, half_bits: np.uint64, values: _Words) -> _Words:
    """Send numbers of `2 * half_bits` bits through a Feistel network, which is a permutation under any keys."""
    half_mask = np.uint64((1 << int(half_bits)) - 1)
    left = values >> half_bits
    right = values & half_mask
    for key in round_keys:
        left, right = right, left ^ (scramble(right + key) & half_mask)
    return (left << half_bits) | right


def scramble(values: _Words) -> _Words:
    """Mix the bits of each value with the finalizer of SplitMix64, whose constants these are."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))

"""Splits a pack that does not fit in memory into several passes.

A pack's samples are independent, so its passes add up to the same gradient, with no extra FLOPs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from internvl_train.data.tables import Table

# For each pass, the numbers of its samples within the pack, in rising order.
Groups = list[list[int]]


@dataclass(frozen=True)
class PackSplitter:
    """It sees only the plan's integers, so any rank can tell how many passes another one needs."""

    bytes_per_token: float
    bytes_per_tile: float
    bytes_per_pass: float
    # Whether a pass is a collective, so that all ranks must run equally many.
    in_lockstep: bool

    def split(self, pack: Table, other_packs: Sequence[Table] = ()) -> Groups:
        """Deal the pack into the fewest passes with which it fits, and the other ranks' packs do too.

        A sample that is too large by itself gets a pass of its own. Passes for which no sample is left are empty.
        """
        packs = [self._bytes_of(entries) for entries in (pack, *other_packs)]
        count = max(1, *(math.ceil(np.minimum(sizes / self.bytes_per_pass, 1).sum()) for sizes in packs))
        while not all(self._fits(sizes, count) for sizes in packs):
            count += 1
        return _deal(packs[0], count)

    def _bytes_of(self, entries: Table) -> Table:
        sizes: Table = self.bytes_per_token * entries["tokens"] + self.bytes_per_tile * entries["tiles"]
        return sizes

    def _fits(self, sizes: Table, count: int) -> bool:
        if sizes.sum() <= self.bytes_per_pass:
            return True
        return all(len(group) < 2 or sizes[group].sum() <= self.bytes_per_pass for group in _deal(sizes, count))


def _deal(sizes: Table, count: int) -> Groups:
    """Give each sample, the largest first, to the pass that holds the least."""
    groups: Groups = [[] for _ in range(count)]
    totals = [0.0] * count
    order = np.argsort(-sizes, kind="stable")
    for sample, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        lightest = totals.index(min(totals))
        groups[lightest].append(sample)
        totals[lightest] += size
    return [sorted(group) for group in groups]

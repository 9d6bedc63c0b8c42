"""Splits a pack that does not fit in memory into several passes.

A pack's samples are independent, so its passes add up to the same gradient, with no extra FLOPs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from internvl_train.data.tables import Table

# For each pass, the numbers of its samples within the pack, in rising order.
SamplesByPass = list[list[int]]


@dataclass(frozen=True)
class PackSplitter:
    """Decides which samples of a pack run together.

    It sees only the plan's integers, so any rank can tell how many passes another one needs.
    """

    # The memory that a token and a tile take, and the most that one pass may take.
    bytes_per_token: float
    bytes_per_tile: float
    bytes_per_pass: float
    # Whether a pass is a collective, so that all ranks must run equally many.
    in_lockstep: bool

    def split(self, pack: Table, other_packs: Sequence[Table] = ()) -> SamplesByPass:
        """Deal the pack's entries into the fewest passes with which it fits, and the other ranks' packs do too.

        A sample that is too large by itself gets a pass to itself. Passes for which no sample is left are empty.
        """
        pack_bytes = self._bytes_by_sample(pack)
        all_packs_bytes = [pack_bytes, *(self._bytes_by_sample(entries) for entries in other_packs)]
        passes = max(self._fewest_passes(sample_bytes) for sample_bytes in all_packs_bytes)
        while not all(self._fits(sample_bytes, passes) for sample_bytes in all_packs_bytes):
            passes += 1
        return _deal_evenly(pack_bytes, passes)

    def _bytes_by_sample(self, entries: Table) -> Table:
        sample_bytes: Table = self.bytes_per_token * entries["tokens"] + self.bytes_per_tile * entries["tiles"]
        return sample_bytes

    def _fewest_passes(self, sample_bytes: Table) -> int:
        """Return a lower bound on a pack's passes. No sample takes more than one, and an empty pack still has one."""
        shares_of_a_pass = np.minimum(sample_bytes / self.bytes_per_pass, 1)
        return max(1, math.ceil(shares_of_a_pass.sum()))

    def _fits(self, sample_bytes: Table, passes: int) -> bool:
        """Tell whether, with this many passes, each one that holds several samples is within the limit."""
        if sample_bytes.sum() <= self.bytes_per_pass:
            return True
        shared_passes = (samples for samples in _deal_evenly(sample_bytes, passes) if len(samples) > 1)
        return all(sample_bytes[samples].sum() <= self.bytes_per_pass for samples in shared_passes)


def _deal_evenly(sample_bytes: Table, passes: int) -> SamplesByPass:
    """Give each sample, the largest first, to the pass that holds the least."""
    samples_by_pass: SamplesByPass = [[] for _ in range(passes)]
    bytes_by_pass = [0.0] * passes
    largest_first = np.argsort(-sample_bytes, kind="stable")
    for sample, size in zip(largest_first.tolist(), sample_bytes[largest_first].tolist(), strict=True):
        lightest = bytes_by_pass.index(min(bytes_by_pass))
        samples_by_pass[lightest].append(sample)
        bytes_by_pass[lightest] += size
    return [sorted(samples) for samples in samples_by_pass]

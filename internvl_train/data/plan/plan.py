"""The plan: which samples make each pack, and which packs make each step.

It is a pure function of config, data and seed. World size and workers only decide who loads a pack.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from internvl_train.config import DataConfig
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.tables import Table, evenly_spaced, open_table, segment_sums

BOUND = np.dtype("<i8")
_PACKS_PER_SCAN = 2**14
_STEPS_FOR_AN_ESTIMATE = 200


class PackSize(NamedTuple):
    tokens: int
    tiles: int
    supervised: int


def sizes_of(entries: Table) -> list[PackSize]:
    return [PackSize(*sizes) for sizes in entries[list(PackSize._fields)].tolist()]


class Plan:
    """A written plan, memory-mapped. Steps count from 1."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries = open_table(folder / "entries.bin", ENTRY)
        self._pack_bounds = open_table(folder / "packs.bin", BOUND)
        self._step_bounds = open_table(folder / "steps.bin", BOUND)
        header = json.loads((folder / "plan.json").read_bytes())
        self.sources: list[str] = header["sources"]
        self.packs_per_step: int = header["packs_per_step"]
        # The `samples`, `tokens`, `tiles`, `supervised` tokens and loss `weight` of each source, in that list's order.
        self.totals: dict[str, list[Any]] = header["totals"]
        self._largest_sample: list[int] | None = header.get("largest_sample")
        self.steps = len(self._step_bounds) - 1
        self.packs = len(self._pack_bounds) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker maps the files itself instead of getting a copy.
        return type(self), (self._folder,)

    def packs_in(self, step: int) -> int:
        return int(self._step_bounds[step] - self._step_bounds[step - 1])

    def idle_share(self, world_size: int) -> float:
        """Of the turns that ranks get to run a pack, those for which there is none."""
        return float(1 - self.packs / (world_size * -(-np.diff(self._step_bounds) // world_size)).sum())

    def busy_share(self, world_size: int, cost: FlopCost) -> float:
        """The mean rank's work over that of each step's busiest rank, in some steps from all over the run."""
        total = longest = 0.0
        for step in evenly_spaced(np.arange(1, self.steps + 1), _STEPS_FOR_AN_ESTIMATE).tolist():
            bounds = self._pack_bounds[self._step_bounds[step - 1] : self._step_bounds[step] + 1]
            packs = segment_sums(cost.of(self.step_entries(step)), np.diff(bounds))
            ranks = np.bincount(np.arange(len(packs)) % world_size, packs)
            total, longest = total + ranks.sum(), longest + ranks.max()
        return float(total / world_size / longest)

    def pack_entries(self, step: int, slot: int) -> Table:
        """Empty for a slot past the step's last pack."""
        if slot >= self.packs_in(step):
            return self.entries[:0]
        pack = self._step_bounds[step - 1] + slot
        return self.entries[self._pack_bounds[pack] : self._pack_bounds[pack + 1]]

    def step_entries(self, step: int) -> Table:
        return self.entries_of_steps(step, step)

    def entries_of_steps(self, first: int, last: int) -> Table:
        start, stop = self._pack_bounds[self._step_bounds[[first - 1, last]]]
        return self.entries[start:stop]

    def costliest_pack(self, per_token: int, per_tile: int) -> int:
        costliest = (-1, 0)
        for first in range(0, self.packs, _PACKS_PER_SCAN):
            bounds = self._pack_bounds[first : first + _PACKS_PER_SCAN + 1]
            entries = self.entries[bounds[0] : bounds[-1]]
            costs = segment_sums(
                entries["tokens"] * np.int64(per_token) + entries["tiles"] * np.int64(per_tile), np.diff(bounds)
            )
            costliest = max(costliest, (int(costs.max()), first + int(costs.argmax())))
        return costliest[1]

    def largest(self, data: DataConfig) -> PackSize:
        """The most of each that any pack has. A long plan is not scanned, and is taken to reach its limits."""
        if self.packs > _PACKS_PER_SCAN:
            return PackSize(data.pack_tokens, data.pack_tiles * any(self.totals["tiles"]), data.pack_tokens)
        return PackSize(
            *(int(segment_sums(self.entries[key], np.diff(self._pack_bounds)).max()) for key in PackSize._fields)
        )

    def largest_sample(self, data: DataConfig) -> PackSize:
        """Return the most of each that any sample has. A plan that does not record it may have a sample fill a pack."""
        return PackSize(*self._largest_sample) if self._largest_sample else self.largest(data)

    def place_of(self, pack: int) -> tuple[int, int]:
        """The step and the slot of a pack, which counts from 0 through the run."""
        step = int(np.searchsorted(self._step_bounds, pack, side="right"))
        return step, pack - int(self._step_bounds[step - 1])

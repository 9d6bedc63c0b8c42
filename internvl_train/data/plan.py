"""The plan: which samples make each pack, and which packs make each step.

It is a pure function of config, data and seed. World size and workers only decide who loads a pack.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from internvl_train.data.entries import ENTRY
from internvl_train.data.tables import Table, open_table, run_sums

BOUND = np.dtype("<i8")
_PACKS_PER_SCAN = 2**14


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
            costs = run_sums(
                entries["tokens"] * np.int64(per_token) + entries["tiles"] * np.int64(per_tile), np.diff(bounds)
            )
            costliest = max(costliest, (int(costs.max()), first + int(costs.argmax())))
        return costliest[1]

    def place_of(self, pack: int) -> tuple[int, int]:
        """The step and the slot of a pack, which counts from 0 through the run."""
        step = int(np.searchsorted(self._step_bounds, pack, side="right"))
        return step, pack - int(self._step_bounds[step - 1])

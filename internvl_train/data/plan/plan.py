"""Opens a written plan, which says which samples make each pack, and which packs make each step.

The plan is a pure function of config, data and seed. World size and workers only decide who loads a pack.
A pack is known by its step and its *slot*, which is its position in that step, from 0.

A plan is a folder of four files. Runs store it, so a change is a new run format.

- `entries.bin` has an `ENTRY` for each sample, in training order.
- `packs.bin` has bounds into the entries: pack n is `entries[bounds[n] : bounds[n + 1]]`.
- `steps.bin` has bounds into the packs, in the same way.
- `plan.json` has the sources' names, and figures that would take a scan of the entries to find.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from internvl_train.config import DataConfig
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.tables import IntArray, Table, evenly_spaced, open_table, segment_sums

BOUND = np.dtype("<i8")
# No more than this many packs' entries are read into memory at once.
_PACKS_PER_SCAN = 2**14
_STEPS_FOR_AN_ESTIMATE = 200


class PackSize(NamedTuple):
    """How much a pack holds, or how much of a pack one sample takes."""

    tokens: int
    tiles: int
    supervised: int


def entry_sizes(entries: Table) -> list[PackSize]:
    """Return the size of each entry."""
    return [PackSize._make(fields) for fields in entries[list(PackSize._fields)].tolist()]


class Plan:
    """A written plan, memory-mapped. Steps count from 1, and packs from 0 through the whole run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries = open_table(folder / "entries.bin", ENTRY)
        self._pack_bounds = open_table(folder / "packs.bin", BOUND)
        self._step_bounds = open_table(folder / "steps.bin", BOUND)
        self.steps = len(self._step_bounds) - 1
        self.packs = len(self._pack_bounds) - 1
        header = json.loads((folder / "plan.json").read_bytes())
        self.sources: list[str] = header["sources"]
        self.packs_per_step: int = header["packs_per_step"]
        # The run's `samples`, `tokens`, `tiles`, `supervised` tokens and loss `weight`, each as a list by source.
        self.totals: dict[str, list[Any]] = header["totals"]
        self._largest_sample: list[int] | None = header.get("largest_sample")
        # Under an adaptive mix, this plan is only a forecast, and the run follows others (see `stretches.py`).
        self.steps_per_stretch: int | None = header.get("steps_per_stretch")
        self._largest_pack: list[int] | None = header.get("largest_pack")
        self.header: dict[str, Any] = header

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker maps the files itself instead of getting a copy.
        return type(self), (self.folder,)

    def packs_in(self, step: int) -> int:
        """Count the step's packs. The last step of an epoch may have fewer than `packs_per_step`."""
        return int(self._step_bounds[step] - self._step_bounds[step - 1])

    def pack_entries(self, step: int, slot: int) -> Table:
        """Return the entries of one pack, or none for a slot past the step's last pack."""
        if slot >= self.packs_in(step):
            return self.entries[:0]
        return self.entries_of_pack(self._step_bounds[step - 1] + slot)

    def entries_of_pack(self, pack: int) -> Table:
        return self.entries[self._pack_bounds[pack] : self._pack_bounds[pack + 1]]

    def samples_per_pack(self, step: int) -> IntArray:
        return np.diff(self._pack_bounds[self._step_bounds[step - 1] : self._step_bounds[step] + 1])

    def step_entries(self, step: int) -> Table:
        return self.entries_of_steps(step, step)

    def entries_of_steps(self, first: int, last: int) -> Table:
        """Return the entries of the steps from `first` to `last`, both included."""
        first_pack = self._step_bounds[first - 1]
        stop_pack = self._step_bounds[last]
        return self.entries[self._pack_bounds[first_pack] : self._pack_bounds[stop_pack]]

    def stretch_around(self, step: int) -> range:
        """Return the steps that are planned together with this one. Without an adaptive mix, those are all."""
        length = self.steps_per_stretch or self.steps
        first_step = (step - 1) // length * length + 1
        return range(first_step, min(first_step + length, self.steps + 1))

    def step_and_slot_of(self, pack: int) -> tuple[int, int]:
        """Return the step and the slot of a pack."""
        step = int(np.searchsorted(self._step_bounds, pack, side="right"))
        slot = pack - int(self._step_bounds[step - 1])
        return step, slot

    def idle_share(self, world_size: int) -> float:
        """Return the share of the slots that are empty, when every rank gets equally many in each step."""
        packs_by_step = np.diff(self._step_bounds)
        slots_per_rank = np.ceil(packs_by_step / world_size)
        return float(1 - self.packs / (world_size * slots_per_rank.sum()))

    def busy_share(self, world_size: int, cost: FlopCost) -> float:
        """Estimate the mean rank's work over that of each step's busiest rank, from steps all over the run."""
        all_flops = 0.0
        busiest_rank_flops = 0.0
        for step in evenly_spaced(np.arange(1, self.steps + 1), _STEPS_FOR_AN_ESTIMATE).tolist():
            flops_by_slot = segment_sums(cost.of(self.step_entries(step)), self.samples_per_pack(step))
            rank_by_slot = np.arange(len(flops_by_slot)) % world_size
            flops_by_rank = np.bincount(rank_by_slot, weights=flops_by_slot)
            all_flops += flops_by_rank.sum()
            busiest_rank_flops += flops_by_rank.max()
        return float(all_flops / world_size / busiest_rank_flops)

    def costliest_pack(self, per_token: int, per_tile: int) -> int:
        """Return the number of a pack that costs the most at these prices."""
        highest_cost = -1
        costliest = 0
        for first_pack in range(0, self.packs, _PACKS_PER_SCAN):
            pack_bounds = self._pack_bounds[first_pack : first_pack + _PACKS_PER_SCAN + 1]
            entries = self.entries[pack_bounds[0] : pack_bounds[-1]]
            sample_costs = entries["tokens"] * np.int64(per_token) + entries["tiles"] * np.int64(per_tile)
            pack_costs = segment_sums(sample_costs, np.diff(pack_bounds))
            if pack_costs.max() >= highest_cost:
                highest_cost = int(pack_costs.max())
                costliest = first_pack + int(pack_costs.argmax())
        return costliest

    def largest(self, data: DataConfig, tiles_per_unit: int = 1) -> PackSize:
        """Return the most tokens, tiles and supervised tokens of any pack, which need not be of the same pack.

        A long plan is not scanned, and is taken to reach its limits. See `Tiling.per_unit`.
        """
        if self._largest_pack:
            return PackSize._make(self._largest_pack)
        if self.packs > _PACKS_PER_SCAN:
            tiles = data.pack_tiles * tiles_per_unit if any(self.totals["tiles"]) else 0
            return PackSize(tokens=data.pack_tokens, tiles=tiles, supervised=data.pack_tokens)
        samples_per_pack = np.diff(self._pack_bounds)
        most = {field: int(segment_sums(self.entries[field], samples_per_pack).max()) for field in PackSize._fields}
        return PackSize(**most)

    def largest_sample(self, data: DataConfig) -> PackSize:
        """Return the same for any one sample. In a plan that does not record it, a sample may fill a pack."""
        if self._largest_sample:
            return PackSize._make(self._largest_sample)
        return self.largest(data)

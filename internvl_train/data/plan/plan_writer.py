"""Appends packs to a plan's files, and groups them into steps. `plan.py` describes the files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from internvl_train.config import Weighting
from internvl_train.data.plan.loss_weights import sample_weights
from internvl_train.data.plan.plan import BOUND, PackSize
from internvl_train.data.tables import IntArray, Table


class PlanWriter:
    """Takes packs in training order, and ends a step after every `packs_per_step` of them."""

    def __init__(
        self,
        entries_file: BinaryIO,
        packs_file: BinaryIO,
        steps_file: BinaryIO,
        source_names: Sequence[str],
        packs_per_step: int,
        weighting: Weighting,
    ) -> None:
        self._entries_file = entries_file
        self._packs_file = packs_file
        self._steps_file = steps_file
        self._source_names = list(source_names)
        self._packs_per_step = packs_per_step
        self._weighting = weighting

        # These count what has been written. A step counts once it has ended.
        self.samples = 0
        self.packs = 0
        self.steps = 0
        self._packs_in_open_step = 0
        self._totals = {key: np.zeros(len(source_names)) for key in ("samples", *PackSize._fields, "weight")}
        self._largest_sample = dict.fromkeys(PackSize._fields, 0)
        # These go into the header too.
        self.notes: dict[str, Any] = {}
        _write_bounds(packs_file, [0])
        _write_bounds(steps_file, [0])

    def add_packs(self, entries: Table, samples_per_pack: IntArray) -> None:
        """Append packs, whose entries are given end to end."""
        new_packs = len(samples_per_pack)
        step_ends = np.arange(self._packs_per_step - self._packs_in_open_step, new_packs + 1, self._packs_per_step)
        self._entries_file.write(entries.tobytes())
        _write_bounds(self._packs_file, self.samples + samples_per_pack.cumsum())
        _write_bounds(self._steps_file, self.packs + step_ends)
        self.samples += len(entries)
        self.packs += new_packs
        self.steps += len(step_ends)
        self._packs_in_open_step = (self._packs_in_open_step + new_packs) % self._packs_per_step
        self._add_to_header(entries)

    def end_step(self) -> None:
        """End the open step early, if it has any packs."""
        if self._packs_in_open_step:
            _write_bounds(self._steps_file, [self.packs])
            self.steps += 1
            self._packs_in_open_step = 0

    def packs_until(self, step: int) -> int:
        """Return how many more packs it takes to complete that step."""
        return (step - self.steps) * self._packs_per_step - self._packs_in_open_step

    def header(self) -> dict[str, Any]:
        """Return the content of `plan.json`."""
        # The sums are kept as floats, but only the loss weight is not a whole number.
        totals = {key: total if key == "weight" else total.astype(np.int64) for key, total in self._totals.items()}
        return {
            "sources": self._source_names,
            "packs_per_step": self._packs_per_step,
            "largest_sample": PackSize(**self._largest_sample),
            "totals": {key: total.tolist() for key, total in totals.items()},
        } | self.notes

    def _add_to_header(self, entries: Table) -> None:
        def sum_by_source(amounts: Table | None) -> Table:
            return np.bincount(entries["source"], weights=amounts, minlength=len(self._source_names))

        self._totals["samples"] += sum_by_source(None)
        self._totals["weight"] += sum_by_source(sample_weights(entries, self._weighting))
        for field in PackSize._fields:
            self._totals[field] += sum_by_source(entries[field])
            self._largest_sample[field] = int(entries[field].max(initial=self._largest_sample[field]))


@contextmanager
def open_plan_writer(
    folder: Path, source_names: Sequence[str], packs_per_step: int, weighting: Weighting
) -> Iterator[PlanWriter]:
    """Give a writer for a new plan in the folder. `plan.json` is written last, and only if all went well."""
    with (
        (folder / "entries.bin").open("wb") as entries_file,
        (folder / "packs.bin").open("wb") as packs_file,
        (folder / "steps.bin").open("wb") as steps_file,
    ):
        writer = PlanWriter(entries_file, packs_file, steps_file, source_names, packs_per_step, weighting)
        yield writer
    (folder / "plan.json").write_text(json.dumps(writer.header()))


def _write_bounds(file: BinaryIO, bounds: ArrayLike) -> None:
    file.write(np.asarray(bounds, BOUND).tobytes())

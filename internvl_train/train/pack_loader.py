"""Hands a rank its packs, step by step. Between two packs is where a run can stop, and where it shows progress."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.loader.workers import load_packs, slots_of
from internvl_train.distributed.context import DistributedContext
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests


@dataclass(frozen=True)
class Guards:
    stops: StopRequests
    stalls: StallWatch


class PackLoader:
    """`passes_of` must be called for the same steps, in the same order."""

    def __init__(
        self, reader: PackReader, steps: Iterable[int], distributed: DistributedContext, guards: Guards, label: str
    ) -> None:
        self.reader, self._distributed, self._guards, self._label = reader, distributed, guards, label
        self._packs = load_packs(
            reader, steps, distributed.rank, distributed.world_size, pin_memory=distributed.device.type == "cuda"
        )
        # For the packs of the latest step.
        self.seconds_waited = 0.0

    def passes_of(self, step: int) -> Iterator[tuple[Pack, bool]]:
        """Yield each pass of each of this rank's packs, with whether it is the step's last."""
        slots = slots_of(self.reader.plan, step, self._distributed.rank, self._distributed.world_size)
        self.seconds_waited = 0.0
        for slot in slots:
            self._guards.stops.check()
            self._guards.stalls.note(partial(self._describe, "loading", step, slot))
            asked = time.perf_counter()
            passes = next(self._packs)
            self.seconds_waited += time.perf_counter() - asked
            self._guards.stalls.note(partial(self._describe, "running", step, slot))
            for pack in passes:
                yield pack, slot == slots[-1] and pack is passes[-1]

    def close(self) -> None:
        self._packs.close()

    def _describe(self, doing: str, step: int, slot: int) -> str:
        rows: dict[str, list[str]] = {}
        for entry in self.reader.plan.pack_entries(step, slot):
            index = self.reader.index_of(entry)
            file, row = index.locate(int(entry["row"]))
            rows.setdefault(f"{file} (source `{index.name}`)", []).append(str(row))
        samples = "".join(f"\n  {file}, rows {', '.join(numbers)}" for file, numbers in rows.items())
        return f"{doing} pack {slot + 1} of {self._label.format(step)}{':' + samples if rows else ', which is empty.'}"

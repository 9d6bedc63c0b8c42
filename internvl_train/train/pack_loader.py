"""This hands a rank its packs, step by step. Between two packs is where a run can stop, and where it shows progress.

Under sequence parallelism each rank still loads packs of its own. Its group then runs them in turn, each in shares.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.pack_shares import receive_shares
from internvl_train.data.loader.reader import PackOrder, PackReader
from internvl_train.data.loader.workers import PackWorkers, slots_of
from internvl_train.distributed.context import DistributedContext
from internvl_train.safe_text import escaped_line
from internvl_train.train.guards import Guards

# This gives the order for the pack at a step and a slot.
OrderFor = Callable[[int, int], PackOrder]


class PackLoader:
    """This loads the packs of some steps ahead, so `passes_of` must be called for the same steps, in the same order.

    Its workers start at once, and wait for `restart`. `step_label` names a step in messages, and may hold `{step}`.
    """

    def __init__(self, reader: PackReader, distributed: DistributedContext, guards: Guards, step_label: str) -> None:
        self.reader = reader
        # This is how long the latest step waited for its packs.
        self.seconds_waited = 0.0
        self._distributed = distributed
        self._group = distributed.sequence_group(reader.config.engine.sequence_parallel)
        self._groups = distributed.world_size // self._group.size
        self._guards = guards
        self._step_label = step_label
        self._packs = PackWorkers(reader, [], pin_memory=distributed.device.type == "cuda")
        # These are the packs that `count_loaded` has taken from the workers, each as its passes.
        self._loaded: deque[list[Pack]] = deque()

    def restart(self, steps: Iterable[int], order_for: OrderFor = PackOrder) -> None:
        """Start to load these steps, on the workers that are running."""
        self._packs.restart(order_for(step, slot) for step in steps for slot in self.slots_of(step))

    def slots_of(self, step: int) -> range:
        """Return the positions in the step of the packs that this rank loads. All load as many, so some are blank."""
        # Neighbouring slots go to different groups, so that a step with few packs keeps all of those busy.
        first_slot = self._group.member * self._groups + self._distributed.rank // self._group.size
        return slots_of(self.reader.plan, step, first_slot, self._distributed.world_size)

    def count_loaded(self, step: int, count: Callable[[Pack], Mapping[str, int]]) -> dict[str, NDArray[np.float64]]:
        """Return the sums of `count` over the step's passes on all ranks. They wait in memory for `passes_of`."""
        self.seconds_waited = 0.0
        self._loaded.extend(self._wait_for(step, slot) for slot in self.slots_of(step))
        counts: Counter[str] = Counter()
        for pack in chain.from_iterable(self._loaded):
            counts.update(count(pack))
        return self._distributed.sum_by_name(**counts)

    def passes_of(self, step: int) -> Iterator[tuple[Pack, bool]]:
        """Yield each pass of each of this rank's packs, with whether it is the step's last."""
        if not self._loaded:
            self.seconds_waited = 0.0
        group = self._group
        slots = slots_of(self.reader.plan, step, self._distributed.rank // group.size, self._groups)
        own_slots = iter(self.slots_of(step))
        for turn, slot in enumerate(slots):
            self._guards.stop_requests.check()
            loader = turn % group.size
            if loader == 0:
                own_slot = next(own_slots)
                own_passes = self._loaded.popleft() if self._loaded else self._wait_for(step, own_slot)
            self._guards.stalls.begin(partial(self._describe, "running", step, slot))
            passes = own_passes
            if group.size > 1:
                passes = receive_shares(own_passes if loader == group.member else None, group, loader)
            for pack in passes:
                is_last = slot == slots[-1] and pack is passes[-1]
                yield pack, is_last

    def _wait_for(self, step: int, slot: int) -> list[Pack]:
        self._guards.stalls.begin(partial(self._describe, "loading", step, slot))
        asked_at = time.perf_counter()
        passes = next(self._packs)
        self.seconds_waited += time.perf_counter() - asked_at
        return passes

    def close(self) -> None:
        self._packs.close()

    def _describe(self, activity: str, step: int, slot: int) -> str:
        """Name a pack and its rows, for the report of a stall or a failure."""
        rows_by_file: dict[str, list[str]] = {}
        for entry in self.reader.plan.pack_entries(step, slot):
            index = self.reader.index_of(entry)
            file, row = index.locate(int(entry["row"]))
            rows_by_file.setdefault(f"{file} (source `{index.name}`)", []).append(str(row))
        heading = f"{activity} pack {slot + 1} of {self._step_label.format(step=step)}"
        if not rows_by_file:
            return f"{heading}, which is empty."
        return f"{heading}:" + "".join(
            f"\n  {escaped_line(file)}, rows {', '.join(rows)}" for file, rows in rows_by_file.items()
        )

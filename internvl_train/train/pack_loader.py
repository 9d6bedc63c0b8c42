"""This hands a rank its packs, step by step. Between two packs is where a run can stop, and where it shows progress."""

import time
from collections.abc import Iterable, Iterator
from functools import partial

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.loader.workers import PackWorkers, slots_of
from internvl_train.distributed.context import DistributedContext
from internvl_train.safe_text import escaped_line
from internvl_train.train.guards import Guards


class PackLoader:
    """This loads the packs of `steps` ahead, so `passes_of` must be called for the same steps, in the same order.

    `step_label` names a step in messages. It may hold the format field `{step}`.
    """

    def __init__(
        self, reader: PackReader, steps: Iterable[int], distributed: DistributedContext, guards: Guards, step_label: str
    ) -> None:
        self.reader = reader
        # This is how long the latest step waited for its packs.
        self.seconds_waited = 0.0
        self._distributed = distributed
        self._guards = guards
        self._step_label = step_label
        self._packs = PackWorkers(
            reader, steps, distributed.rank, distributed.world_size, pin_memory=distributed.device.type == "cuda"
        )

    def restart(self, steps: Iterable[int]) -> None:
        """Start to load these steps instead, on the workers that are running."""
        self._packs.restart(steps)

    def passes_of(self, step: int) -> Iterator[tuple[Pack, bool]]:
        """Yield each pass of each of this rank's packs, with whether it is the step's last.

        A slot is a pack's position in its step. All ranks get equally many, so the last may hold a blank pack.
        """
        slots = slots_of(self.reader.plan, step, self._distributed.rank, self._distributed.world_size)
        self.seconds_waited = 0.0
        for slot in slots:
            self._guards.stop_requests.check()
            self._guards.stalls.begin(partial(self._describe, "loading", step, slot))
            asked_at = time.perf_counter()
            passes = next(self._packs)
            self.seconds_waited += time.perf_counter() - asked_at
            self._guards.stalls.begin(partial(self._describe, "running", step, slot))
            for pack in passes:
                is_last = slot == slots[-1] and pack is passes[-1]
                yield pack, is_last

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

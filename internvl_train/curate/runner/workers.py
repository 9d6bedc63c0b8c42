"""Shares parts among a job's ranks, and among each rank's worker processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from internvl_train.curate.runner.parts import Part
from internvl_train.data.index.indexing import PARALLEL_FROM_BYTES
from internvl_train.distributed.ranks import RankGroup, ranks_on_this_node
from internvl_train.distributed.workers import available_cores, map_in_processes
from internvl_train.io.progress import progress

T = TypeVar("T")


@dataclass(frozen=True)
class PartWorkers:
    """All the processes of a job that work on parts. Parts are dealt to the ranks in turn."""

    distributed: RankGroup
    # Each rank uses this many. None is its share of the cores, unless there is too little data to pay for their start.
    processes: int | None = None

    def map(self, title: str, function: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        """Return `function(part)` for every part, in order, on every rank. `title` labels the progress bar."""
        results_by_rank = self.distributed.on_each(
            lambda rank, world_size: list(self.map_on_rank(title, function, parts, rank, world_size))
        )
        results = []
        for part_number in range(len(parts)):
            number_on_rank, rank = divmod(part_number, len(results_by_rank))
            results.append(results_by_rank[rank][number_on_rank])
        return results

    def map_on_rank(
        self, title: str, function: Callable[[Part], T], parts: Sequence[Part], rank: int, world_size: int
    ) -> Iterator[T]:
        """Yield `function(part)` for each of the parts that fall to this rank, in order."""
        rank_parts = parts[rank::world_size]
        if world_size > 1:
            title = f"{title} (rank 0 of {world_size})"
        with (
            closing(map_in_processes(function, rank_parts, self._processes_for(rank_parts))) as results,
            progress(title, len(rank_parts), visible=rank == 0) as report,
        ):
            for parts_done, result in enumerate(results, 1):
                report(parts_done)
                yield result

    def _processes_for(self, rank_parts: Sequence[Part]) -> int:
        if self.processes:
            return self.processes
        is_large = sum(part.span.bytes for part in rank_parts) >= PARALLEL_FROM_BYTES
        return available_cores(ranks_on_this_node()) if is_large else 1

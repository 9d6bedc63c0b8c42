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
    distributed: RankGroup
    # Of each rank. None is its share of the cores, unless there is too little data to pay for their start.
    workers: int | None = None

    def map(self, title: str, work: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        """On every rank, in the parts' order."""
        shares = self.distributed.on_each(lambda rank, ranks: list(self.share(title, work, parts, rank, ranks)))
        return [shares[number % len(shares)][number // len(shares)] for number in range(len(parts))]

    def share(self, title: str, work: Callable[[Part], T], parts: Sequence[Part], rank: int, ranks: int) -> Iterator[T]:
        own = parts[rank::ranks]
        is_large = sum(part.span.bytes for part in own) >= PARALLEL_FROM_BYTES
        workers = self.workers or (available_cores(ranks_on_this_node()) if is_large else 1)
        with (
            closing(map_in_processes(work, own, workers)) as results,
            progress(title if ranks == 1 else f"{title} (rank 0 of {ranks})", len(own), visible=rank == 0) as report,
        ):
            for done, result in enumerate(results, 1):
                report(done)
                yield result

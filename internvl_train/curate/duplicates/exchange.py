"""Passes arrays of records between ranks, through files in the folder that they share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from internvl_train.distributed.ranks import SINGLE_RANK, RankGroup
from internvl_train.io.atomic import draft_folder

T = TypeVar("T")
# These are structured arrays, with a field `sample` that numbers the samples of all parts in their order.
Records = NDArray[Any]

# Each rank gives this many of its keys, from which all choose the same ranges.
_KEYS_PER_RANK = 256


@dataclass(frozen=True)
class Exchange:
    """Every rank must make the same calls. A single rank keeps its records, and writes nothing."""

    distributed: RankGroup = SINGLE_RANK
    folder: Path = Path()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        return self.distributed.on_each(lambda rank, world_size: value)

    def by_remainder(self, records: Records, numbers: NDArray[Any]) -> Records:
        """Bring the records with equal numbers to one rank, which is the number modulo the world size."""
        if self.distributed.world_size == 1:
            return records
        return self._send(records, (numbers % self.distributed.world_size).astype(np.int64))

    def by_range(self, records: Records, keys: NDArray[np.uint64]) -> Records:
        """Give each rank one range of the keys, the lowest to rank 0, with about as many records as the others."""
        world_size = self.distributed.world_size
        if world_size == 1:
            return records
        some_keys = np.sort(np.concatenate(self.gather(keys[:: max(1, len(keys) // _KEYS_PER_RANK)].copy())))
        bounds = some_keys[np.arange(1, world_size) * len(some_keys) // world_size] if len(some_keys) else some_keys
        return self._send(records, np.searchsorted(bounds, keys, "right"))

    def _send(self, records: Records, destinations: NDArray[np.int64]) -> Records:
        """Return the records that all ranks have sent to this one, sorted by `sample`."""

        def write(rank: int, world_size: int) -> list[int]:
            order = np.argsort(destinations, kind="stable")
            records[order].tofile(self.folder / str(rank))
            bounds: list[int] = np.searchsorted(destinations[order], np.arange(world_size + 1)).tolist()
            return bounds

        own_rank = self.distributed.rank
        shares = []
        for sender, bounds in enumerate(self.distributed.on_each(write)):
            start, stop = bounds[own_rank : own_rank + 2]
            path = self.folder / str(sender)
            shares.append(np.fromfile(path, records.dtype, count=stop - start, offset=start * records.itemsize))
        self.gather(None)  # No rank may write its next file while another still reads this one.
        received = np.concatenate(shares)
        return received[np.argsort(received["sample"], kind="stable")]


@contextmanager
def exchanging(parent: Path, distributed: RankGroup) -> Iterator[Exchange]:
    """Yield an exchange whose files are in a temporary folder of `parent`."""
    with ExitStack() as cleanup:
        folder = distributed.on_main(lambda: cleanup.enter_context(draft_folder(parent / "exchange")))
        yield Exchange(distributed, folder)

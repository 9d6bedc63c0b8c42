"""A job's ranks, for code that does not import torch, such as indexing and curation."""

import os
import shutil
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from internvl_train.errors import UserError

T = TypeVar("T")


class RankGroup(Protocol):
    """The ranks of a job. Every rank must make the same calls, and a `UserError` on one is raised on all."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result on every rank."""

    def on_each(self, work: Callable[[int, int], T]) -> list[T]:
        """Run `work(rank, world_size)` on every rank, and return all the results on every rank."""


class SingleRank:
    """The `RankGroup` of a job that has only one process."""

    rank = 0
    world_size = 1

    def on_main(self, work: Callable[[], T]) -> T:
        return work()

    def on_each(self, work: Callable[[int, int], T]) -> list[T]:
        return [work(self.rank, self.world_size)]


SINGLE_RANK = SingleRank()


def launched_world_size() -> int:
    """Return how many ranks the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", 1))


def launched_rank() -> int:
    """Return the rank that the launcher gave this process, or 0 without a launcher."""
    return int(os.environ.get("RANK", 0))


def launched_local_rank() -> int:
    """Return this process's number among the ranks of its machine, or 0 without a launcher."""
    return int(os.environ.get("LOCAL_RANK", 0))


def ranks_on_this_node() -> int:
    """Return how many ranks share this machine. torchrun and deepspeed each set a different variable for it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def require_shared(folder: Path, config_key: str, distributed: RankGroup) -> None:
    """Refuse a folder that the nodes do not share. Rank 0 puts a marker in it, which every rank must see."""
    if distributed.world_size == 1:
        return

    def create_marker() -> Path:
        marker = folder / f".{uuid.uuid4().hex}"
        marker.mkdir(parents=True)
        return marker

    marker = distributed.on_main(create_marker)
    seen_by_rank = distributed.on_each(lambda rank, world_size: marker.exists())
    distributed.on_main(partial(shutil.rmtree, marker, ignore_errors=True))
    if not all(seen_by_rank):
        raise UserError(f"{config_key}: not every node sees {folder}. Set it to a folder that all of them share.")

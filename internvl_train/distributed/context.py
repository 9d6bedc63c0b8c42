"""The ranks of a job, and the little that they say to each other outside the engine."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.distributed import distributed_c10d

from internvl_train.distributed.devices import local_device
from internvl_train.distributed.ranks import launched_world_size
from internvl_train.errors import UserError
from internvl_train.io.progress import print_line

T = TypeVar("T")

# A run can take months. A rank that dies closes its sockets, which ends any wait at once.
_PATIENCE = timedelta(days=3650)
# Long, so that a stall is reported by our own watch, which can say where it is.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    _patient_group: Any = None
    _background_group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def in_background(self) -> "DistributedContext":
        """For one other thread, whose collectives would otherwise be matched with this one's. It must not `sum`."""
        return replace(self, _patient_group=self._background_group)

    def print_on_main(self, message: str) -> None:
        if self.is_main:
            print_line(message)

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work while the others wait. All get its result, or its refusal."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except UserError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, group=self._patient_group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def on_each(self, work: Callable[[int, int], T]) -> list[T]:
        """Every rank does its share, given its rank and their number. All get all results, or the first refusal."""
        try:
            outcome: T | UserError = work(self.rank, self.world_size)
        except UserError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results

    def wait_for_all(self) -> None:
        if self.world_size > 1:
            dist.barrier(group=self._patient_group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._patient_group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def sum_by_name(self, **values: ArrayLike) -> dict[str, NDArray[np.float64]]:
        """Sum several numbers and arrays over the ranks, in one collective."""
        arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
        joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays.values()]))
        sums = self.sum(joined.to(self.device)).cpu().split([array.size for array in arrays.values()])
        return {name: total.numpy().reshape(arrays[name].shape) for name, total in zip(arrays, sums, strict=True)}

    def wait_for_goodbye(self) -> None:
        """From the next rank. Unlike a collective on GPUs, it fails as soon as that rank's process is gone."""
        dist.recv(torch.zeros(1), (self.rank + 1) % self.world_size, self._background_group)

    def say_goodbye(self) -> None:
        dist.send(torch.zeros(1), (self.rank - 1) % self.world_size, self._background_group)

    def start_maximum(self, value: int) -> Callable[[], int]:
        """Returns at once. Calling the result waits for the largest of all ranks' values."""
        if self.world_size == 1:
            return lambda: value
        largest = torch.tensor([value])
        work = dist.all_reduce(largest, dist.ReduceOp.MAX, self._patient_group, async_op=True)

        def result() -> int:
            work.wait()
            return int(largest)

        return result


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def ensure_process_group(distributed: DistributedContext) -> None:
    """For engines that need one even when there is one rank."""
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group(_backend(distributed.device), store=dist.HashStore(), rank=0, world_size=1)
        # Not sooner: DeepSpeed remembers the group, and this process may train again.
        atexit.register(dist.destroy_process_group)


@contextmanager
def join_ranks() -> Iterator[DistributedContext]:
    """Joins the ranks that a launcher started, if there are any."""
    device = local_device()
    if launched_world_size() == 1:
        distributed = DistributedContext(device)
    else:
        # The defaults, because DeepSpeed and device meshes make groups of their own and take no timeout for them.
        distributed_c10d.default_pg_nccl_timeout = distributed_c10d.default_pg_timeout = _COLLECTIVE_TIMEOUT
        dist.init_process_group(_backend(device))
        groups = [dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2)]
        distributed = DistributedContext(device, dist.get_rank(), dist.get_world_size(), *groups)
    yield distributed
    # Not after a failure: it would wait for ranks that are waiting for this one.
    if distributed.world_size > 1:
        dist.destroy_process_group()

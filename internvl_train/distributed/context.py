"""Sets up torch.distributed, and holds the few collectives that ranks use outside the engine."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh

from internvl_train.distributed.devices import local_device
from internvl_train.distributed.ranks import launched_world_size
from internvl_train.distributed.sequence_group import SequenceGroup
from internvl_train.errors import UserError, user_message
from internvl_train.io.progress import print_line

T = TypeVar("T")

# A wait on the CPU groups may last as long as the run. A rank that dies closes its sockets, which ends it at once.
_NO_TIMEOUT = timedelta(days=3650)
# This is long, so that a stall is reported first by our stall guard, which can say where it is.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)

# These two gloo groups never time out. One is for the main thread, and one for a background thread.
_cpu_groups: dict[str, Any] = {}
# These are by their size. Stages that share one reuse it.
_sequence_groups: dict[int, SequenceGroup] = {}


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank, and its collectives. Every rank must make the same calls in the same order.

    With one rank, the collectives need no process group.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    _is_in_background: bool = False

    @property
    def _cpu_group(self) -> Any:
        return _cpu_groups["background" if self._is_in_background else "main"]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def in_background(self) -> "DistributedContext":
        """Return a context for one other thread, whose collectives would otherwise be matched with this thread's.

        That thread must not call `sum` or `sum_by_name`, which use the default group.
        """
        return replace(self, _is_in_background=True)

    def print_on_main(self, message: str) -> None:
        if self.is_main:
            print_line(message)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait. Every rank returns its result, or raises its `UserError`."""
        if self.world_size == 1:
            return work()
        outcomes: list[Any] = [_result_or_error(work) if self.is_main else None]
        dist.broadcast_object_list(outcomes, group=self._cpu_group)
        return _raise_if_error(outcomes[0])

    def on_each(self, work: Callable[[int, int], T]) -> list[T]:
        """Run `work(rank, world_size)` on every rank. Each returns all the results, or raises the first `UserError`."""
        local_outcome = _result_or_error(lambda: work(self.rank, self.world_size))
        return [_raise_if_error(outcome) for outcome in self.gather(local_outcome)]

    def barrier(self) -> None:
        """Wait until every rank is here, however long that takes."""
        if self.world_size > 1:
            dist.barrier(group=self._cpu_group)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor on this rank's device over the ranks, in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def sum_by_name(self, **values: ArrayLike) -> dict[str, NDArray[np.float64]]:
        """Sum several numbers and arrays over the ranks, in one collective."""
        arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
        joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays.values()]))
        joined_sum = self.sum(joined.to(self.device)).cpu()
        sums = joined_sum.split([array.size for array in arrays.values()])
        return {name: total.numpy().reshape(arrays[name].shape) for name, total in zip(arrays, sums, strict=True)}

    def sequence_group(self, size: int) -> SequenceGroup:
        """Return this rank's group of so many neighbours, which must divide the world size."""
        if size == 1:
            return SequenceGroup()
        if size not in _sequence_groups:
            shape = (self.world_size // size, size)
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("data", "sequence"))
            host_group, _ = dist.new_subgroups(size, backend="gloo", timeout=_NO_TIMEOUT)
            _sequence_groups[size] = SequenceGroup(size, self.rank % size, mesh.get_group("sequence"), host_group)
        return _sequence_groups[size]

    def connect_to_store(self) -> dist.Store:
        """Return a new connection to the store in which the ranks met. It is free while another one waits."""
        store: dist.Store = self._cpu_group.get_group_store().clone()
        return store

    def wait_for_goodbye(self) -> None:
        """Wait until the next rank calls `say_goodbye`, so that the ranks watch each other in a ring.

        Unlike a collective on GPUs, this fails as soon as that rank's process is gone.
        """
        next_rank = (self.rank + 1) % self.world_size
        dist.recv(torch.zeros(1), src=next_rank, group=_cpu_groups["background"])

    def say_goodbye(self) -> None:
        """Tell the previous rank, which is in `wait_for_goodbye`, that this one is ending normally."""
        previous_rank = (self.rank - 1) % self.world_size
        dist.send(torch.zeros(1), dst=previous_rank, group=_cpu_groups["background"])

    def start_all_reduce_max(self, value: int) -> Callable[[], int]:
        """Start an all-reduce without blocking, and return a function that waits for the largest value of any rank."""
        if self.world_size == 1:
            return lambda: value
        largest = torch.tensor([value])
        handle = dist.all_reduce(largest, op=dist.ReduceOp.MAX, group=self._cpu_group, async_op=True)

        def wait_for_largest() -> int:
            handle.wait()
            return int(largest)

        return wait_for_largest


def _result_or_error(work: Callable[[], T]) -> T | UserError:
    """Return a `UserError` instead of raising it, so that it can be sent to the other ranks."""
    try:
        return work()
    except UserError as error:
        return error
    except OSError as error:
        if message := user_message(error):
            return UserError(message)
        raise


def _raise_if_error(outcome: T | UserError) -> T:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def ensure_process_group(distributed: DistributedContext) -> None:
    """Create a default process group if there is none, for engines that need one even on a single rank."""
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group(_backend(distributed.device), store=dist.HashStore(), rank=0, world_size=1)
        # The group must last until exit, because DeepSpeed remembers it and this process may train again.
        atexit.register(_disconnect_ranks)


@contextmanager
def join_ranks() -> Iterator[DistributedContext]:
    """Yield this process's context, connected to the other ranks if a launcher started any."""
    device = local_device()
    if launched_world_size() == 1:
        yield DistributedContext(device)
        return

    atexit.unregister(_disconnect_ranks)
    yield _connect_ranks(device)
    # This is skipped after a failure, when it would wait for ranks that are waiting for this one.
    atexit.register(_disconnect_ranks)


def _disconnect_ranks() -> None:
    """End the groups' threads. One that frees a tensor while Python shuts down would abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
    _sequence_groups.clear()
    _cpu_groups.clear()  # A group joins its threads only when the last reference to it goes.


@cache
def _connect_ranks(device: torch.device) -> DistributedContext:
    """Connect once for the whole process. A second default group would find the first one's addresses in the store."""
    # The defaults are changed because DeepSpeed and device meshes create groups, and take no timeout for them.
    distributed_c10d.default_pg_timeout = _COLLECTIVE_TIMEOUT
    distributed_c10d.default_pg_nccl_timeout = _COLLECTIVE_TIMEOUT
    if not dist.is_initialized():  # A script that calls the API may have done it.
        dist.init_process_group(_backend(device))
    for name in ("main", "background"):
        _cpu_groups[name] = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    return DistributedContext(device, dist.get_rank(), dist.get_world_size())

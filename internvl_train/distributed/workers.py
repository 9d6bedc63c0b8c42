"""Spreads work over this process's share of the cores, and over a job's ranks."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

from internvl_train.errors import UserError

T = TypeVar("T")
Item = TypeVar("Item")

# For work that mostly waits on a disk or a network.
THREADS = 16
_TASKS_AHEAD_PER_WORKER = 4

# In a worker: its work, and a lock that is free only while it works.
_work: Callable[[Any], Any]
_between_tasks = threading.Lock()


class RankGroup(Protocol):
    """The ranks of a job. Both methods are called on all of them, and a refusal on one is raised on all."""

    @property
    def world_size(self) -> int: ...

    def on_main(self, work: Callable[[], T]) -> T: ...

    def on_each(self, work: Callable[[int, int], T]) -> list[T]:
        """`work` gets the rank and the number of ranks."""


class SingleRank:
    world_size = 1

    def on_main(self, work: Callable[[], T]) -> T:
        return work()

    def on_each(self, work: Callable[[int, int], T]) -> list[T]:
        return [work(0, 1)]


SINGLE_RANK = SingleRank()


def available_cores(sharing_ranks: int = 1) -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, available // sharing_ranks)


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def map_in_threads(work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    pool = ThreadPoolExecutor(THREADS)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes(work: Callable[[Item], T], items: Sequence[Item], workers: int) -> Generator[T, None, None]:
    """Results in order, only a few ahead of the reader. `work` is pickled once for each worker."""
    workers = min(workers, len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    # Not forked: this process may have CUDA, NCCL and their threads.
    context = multiprocessing.get_context("spawn")
    watched, lifeline = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work, watched))
    try:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(_run, item))
            if len(pending) >= workers * _TASKS_AHEAD_PER_WORKER:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A worker process died, most likely for lack of memory. Run the same command again to go on; "
            "`taskset` limits the number of workers."
        ) from None
    finally:
        lifeline.close()
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], watched: Connection) -> None:
    global _work
    _work = work
    _between_tasks.acquire()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_closed, args=(watched,), daemon=True).start()


def _exit_when_closed(watched: Connection) -> None:
    """The pipe closes when the parent has lost interest, and also when it is killed."""
    watched.poll(None)
    parent = multiprocessing.parent_process()
    # Leaving with a result half sent would keep the parent waiting for the rest.
    while parent and parent.is_alive() and not _between_tasks.acquire(timeout=0.1):
        pass
    os._exit(0)


def _run(item: Any) -> Any:
    _between_tasks.release()
    try:
        return _work(item)
    finally:
        _between_tasks.acquire()

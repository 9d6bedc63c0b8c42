"""Spreads work over this process's share of the cores, in threads or in processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, TypeVar

from internvl_train.errors import UserError

T = TypeVar("T")
Item = TypeVar("Item")

# For work that mostly waits on a disk or a network.
THREADS = 16
_TASKS_AHEAD_PER_WORKER = 4

# In a worker: its work, and a lock that is free only while it works.
_work: Callable[[Any], Any]
_between_tasks = threading.Lock()


def available_cores(sharing_ranks: int = 1) -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, available // sharing_ranks)


@contextmanager
def hidden_main_module() -> Iterator[None]:
    """Keep the processes that are started inside it from running the user's script again.

    A spawned process imports its parent's main module. Without a `__main__` guard, that would start the whole job anew.
    """
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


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
            with hidden_main_module():  # The pool starts its processes as work arrives.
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

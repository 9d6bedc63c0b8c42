"""Spreads work over this process's share of the cores, in threads or in processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, TypeVar

from internvl_train.errors import UserError

T = TypeVar("T")
Item = TypeVar("Item")

# The threads are for work that mostly waits on a disk or a network, so there may be more of them than cores.
_THREADS = 16
_TASKS_AHEAD_PER_WORKER = 4
_SECONDS_BETWEEN_PARENT_CHECKS = 0.1

# These two are used only inside a worker process.
_work: Callable[[Any], Any]
# The lock is free only while `_work` runs. At any other time, the worker may be sending a result.
_between_tasks = threading.Lock()


def available_cores(sharing_ranks: int = 1) -> int:
    """Return this process's share of the cores that it may run on, when that many ranks share them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // sharing_ranks)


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
    """Return `work(item)` for each item, in order. After a failure, items that have not started are dropped."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead_in_threads(
    work: Callable[[Item], T],
    items: Iterable[Item],
    threads: int,
    ahead: int,
    start_thread: Callable[[], object] | None = None,
) -> Generator[T, None, None]:
    """Yield `work(item)` for each item, in order. The threads stay at most `ahead` items ahead of the reader."""
    pool = ThreadPoolExecutor(threads, initializer=start_thread)
    try:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_processes(work: Callable[[Item], T], items: Sequence[Item], workers: int) -> Generator[T, None, None]:
    """Yield `work(item)` for each item, in order. The workers stay only a few items ahead of the reader.

    `work` is pickled once for each worker. With one worker or one item, it runs in this process.
    """
    workers = min(workers, len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    # Forking is unsafe, because this process may have CUDA, NCCL and their threads.
    context = multiprocessing.get_context("spawn")
    # Nothing is sent through this pipe. The workers exit when it closes.
    worker_end, parent_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, mp_context=context, initializer=_start_worker, initargs=(work, worker_end))
    try:
        pending: deque[Future[T]] = deque()
        for item in items:
            with hidden_main_module():  # The pool starts its processes as work arrives.
                pending.append(pool.submit(_run_task, item))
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
        parent_end.close()
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], pipe: Connection) -> None:
    global _work
    _work = work
    _between_tasks.acquire()
    # Ctrl-C reaches the whole process group, and the parent decides what happens then.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_closed, args=(pipe,), daemon=True).start()


def _exit_when_closed(pipe: Connection) -> None:
    """End this worker once the pipe closes, which it does when the parent needs no more results or is killed."""
    pipe.poll(None)
    parent = multiprocessing.parent_process()
    # Exiting with a result half sent would keep a living parent waiting for the rest.
    while parent and parent.is_alive():
        if _between_tasks.acquire(timeout=_SECONDS_BETWEEN_PARENT_CHECKS):
            break
    os._exit(0)


def _run_task(item: Any) -> Any:
    _between_tasks.release()
    try:
        return _work(item)
    finally:
        _between_tasks.acquire()

"""Runs the processes that read a rank's packs ahead of the step."""

import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.reader import PackOrder, PackReader
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.workers import available_cores, hidden_main_module
from internvl_train.errors import STOP_SIGNALS, UserError
from internvl_train.io import remote

# A worker that is told to end may be in the middle of a read that never returns.
_SECONDS_TO_LEAVE = 1
_SECONDS_TO_DIE = 0.5


class PackWorkers(Iterator[list[Pack]]):
    """Yields the packs that are ordered, each as its passes. The workers start at once, and last until `close`."""

    def __init__(self, reader: PackReader, orders: Iterable[PackOrder], pin_memory: bool) -> None:
        self._sampler = _Sampler(orders)
        num_workers = min(reader.config.data.workers, available_cores())
        self._loader = DataLoader(
            _PacksOrErrors(reader),
            batch_size=None,
            sampler=self._sampler,
            num_workers=num_workers,
            collate_fn=_unchanged,
            pin_memory=pin_memory,
            worker_init_fn=_start_worker,
            persistent_workers=num_workers > 0,
            # Forking is seconds quicker, but would hand the workers a client without its threads.
            multiprocessing_context="spawn" if num_workers and remote.has_client() else None,
        )
        with hidden_main_module(), _keeping_child_signal_handler():
            self._results = iter(self._loader)

    def restart(self, orders: Iterable[PackOrder]) -> None:
        """Go on with these packs, on the same workers."""
        self._sampler.orders = orders
        with self._closing_on_error():
            self._results = iter(self._loader)

    def __next__(self) -> list[Pack]:
        with self._closing_on_error():
            result: list[Pack] | UserError | None = next(self._results, None)
        if result is None:
            raise StopIteration
        if isinstance(result, UserError):
            self.close()
            raise result
        return result

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # A dying worker's connection breaks a moment before its process is gone.
            sentinels = [worker.sentinel for worker in self._workers]
            has_lost_worker = sentinels and multiprocessing.connection.wait(sentinels, timeout=_SECONDS_TO_DIE)
            self.close()
            if has_lost_worker:
                raise UserError(
                    "A loader worker has died, most likely for lack of memory. Run the same command again, with "
                    "fewer data.workers if it happens again."
                ) from None
            raise

    @property
    def _workers(self) -> list[BaseProcess]:
        return getattr(self._results, "_workers", [])

    def close(self) -> None:
        """End the workers. torch would only when it frees their iterator, which an error's traceback keeps alive."""
        if not isinstance(self._results, _MultiProcessingDataLoaderIter):
            return

        def kill_workers() -> None:
            for worker in self._workers:
                worker.kill()  # They ignore SIGTERM.

        deadline = threading.Timer(_SECONDS_TO_LEAVE, kill_workers)
        deadline.start()
        try:
            self._results._shutdown_workers()
        finally:
            deadline.cancel()
            deadline.join()


@contextmanager
def _keeping_child_signal_handler() -> Iterator[None]:
    """Undo torch's handler, which raises a worker's death at any point, even within an update or a checkpoint.

    Without it, the death is found while waiting for a pack.
    """
    may_set_handler = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if may_set_handler else None
    yield
    if handler is not None:
        signal.signal(signal.SIGCHLD, handler)


@dataclass
class _Sampler:
    """torch asks this for its orders anew at each restart."""

    orders: Iterable[PackOrder]

    def __iter__(self) -> Iterator[PackOrder]:
        return iter(self.orders)


def slots_of(plan: Plan, step: int, rank: int, world_size: int) -> range:
    """Return the slots, or positions in the step, of the packs that this rank runs.

    Ranks take the slots in turn. Every rank gets equally many, so its last may lie past the step's packs.
    """
    slots_per_rank = math.ceil(plan.packs_in(step) / world_size)
    return range(rank, slots_per_rank * world_size, world_size)


@dataclass
class _PacksOrErrors(Dataset[list[Pack] | UserError]):
    """Hands a `UserError` over as a value. Raised in a worker, its message would be wrapped in a traceback."""

    reader: PackReader

    def __getitem__(self, order: PackOrder) -> list[Pack] | UserError:
        try:
            return self.reader[order]
        except UserError as error:
            return error
        except OSError as error:
            return UserError(f"{error}. Restore the file, and run the same command again.")


def _unchanged(result: Any) -> Any:
    """Stand in for the DataLoader's default conversion. Unlike a lambda, this can be pickled for a worker."""
    return result


def _start_worker(worker_id: int) -> None:
    # Slurm and DeepSpeed signal the workers too, and a dead worker would end its rank before it has saved.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker once its rank has ended, since it ignores the signals that would stop it."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)

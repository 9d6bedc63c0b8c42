"""Runs the processes that read a rank's packs ahead of the step."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.workers import available_cores, hidden_main_module
from internvl_train.errors import STOP_SIGNALS, UserError


def load_packs(
    reader: PackReader, steps: Iterable[int], rank: int, world_size: int, pin_memory: bool
) -> Generator[list[Pack], None, None]:
    """Yield this rank's packs, each as its passes. The workers start at once, and end when the result is closed."""
    steps_and_slots = ((step, slot) for step in steps for slot in slots_of(reader.plan, step, rank, world_size))
    loader = DataLoader(
        _PacksOrErrors(reader),
        batch_size=None,
        sampler=steps_and_slots,
        num_workers=min(reader.config.data.workers, available_cores()),
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
    )
    with hidden_main_module():
        return _raise_errors(iter(loader))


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

    def __getitem__(self, step_and_slot: tuple[int, int]) -> list[Pack] | UserError:
        try:
            return self.reader[step_and_slot]
        except UserError as error:
            return error
        except OSError as error:
            return UserError(f"{error}. Restore the file, and run the same command again.")


def _raise_errors(results: Iterator[list[Pack] | UserError]) -> Generator[list[Pack], None, None]:
    """Yield the workers' packs, and raise an error that one of them has handed over. Stop the workers either way."""
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        # torch stops the workers only when it frees their iterator, which an error's traceback keeps alive. They
        # ignore the SIGTERM that Python sends them at exit, so it would wait for them for ever.
        if isinstance(results, _MultiProcessingDataLoaderIter):
            results._shutdown_workers()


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

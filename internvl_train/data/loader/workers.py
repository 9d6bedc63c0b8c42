"""The processes that read a rank's packs ahead of the step."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.workers import available_cores, hidden_main_module
from internvl_train.errors import STOP_SIGNALS, UserError


@dataclass
class _Refusals(Dataset[list[Pack] | UserError]):
    """Hands a worker's refusal over as a value. Raised there, its message would be wrapped in a traceback."""

    reader: PackReader

    def __getitem__(self, place: tuple[int, int]) -> list[Pack] | UserError:
        try:
            return self.reader[place]
        except UserError as error:
            return error
        except OSError as error:
            return UserError(f"{error}. Restore the file, and run the same command again.")


def slots_of(plan: Plan, step: int, rank: int, world_size: int) -> range:
    """Every rank gets equally many, so the last may lie past the step's packs."""
    return range(rank, -(-plan.packs_in(step) // world_size) * world_size, world_size)


def load_packs(
    reader: PackReader, steps: Iterable[int], rank: int, world_size: int, pin_memory: bool
) -> Generator[list[Pack], None, None]:
    """Yield this rank's packs, each as its passes. The workers start at once, and end when the result is closed."""
    places = ((step, slot) for step in steps for slot in slots_of(reader.plan, step, rank, world_size))
    workers = min(reader.config.data.workers, available_cores())
    loader = DataLoader(
        _Refusals(reader),
        batch_size=None,
        sampler=places,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
    )
    with hidden_main_module():
        return _raising_refusals(iter(loader))


def _raising_refusals(packs: Iterator[list[Pack] | UserError]) -> Generator[list[Pack], None, None]:
    for pack in packs:
        if isinstance(pack, UserError):
            raise pack
        yield pack


def _unchanged(pack: Any) -> Any:
    return pack


def _start_worker(_: int) -> None:
    # Slurm and DeepSpeed signal the workers too, and a dead worker would end its rank before it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)

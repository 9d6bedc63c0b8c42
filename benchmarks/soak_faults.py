"""The faults of the soak. Each is a context that harms a running job, and mends the harm once that has ended."""

import errno
import os
import random
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.forked_job import ForkedJob, wait_until
from benchmarks.soak_data import SERVED_STAGE

_SECONDS_FOR_A_MOMENT = 60


@dataclass
class Victim:
    """What a fault may harm."""

    job: ForkedJob
    # This holds the data, the cache and the run.
    folder: Path
    # This stage is training.
    stage: str
    chance: random.Random

    def some_rank(self) -> int:
        return self.chance.choice(self.job.ranks)


class Fault(NamedTuple):
    harm: Callable[[Victim], AbstractContextManager[None]]
    # The weights stay sound, so the last finished step must be saved, and every rank must exit with one of `statuses`.
    must_save: bool = True
    statuses: tuple[int, ...] = (1,)
    # This is called in each rank, before the command.
    prepare: Callable[[], None] = lambda: None
    overrides: tuple[str, ...] = ()
    # It strikes while the job starts, and not after some steps.
    is_at_start: bool = False


@contextmanager
def _kill_after(seconds: float, victim: Victim) -> Iterator[None]:
    time.sleep(victim.chance.uniform(0, seconds))
    victim.job.kill()
    yield


@contextmanager
def _kill_in_draft(pattern: str, victim: Victim) -> Iterator[None]:
    def has_come() -> bool:
        return any((victim.folder / "run" / victim.stage).glob(pattern)) or victim.job.has_ended()

    wait_until(has_come, _SECONDS_FOR_A_MOMENT, pause=0.002)
    with _kill_after(0.004, victim):
        yield


@contextmanager
def _signal_a_rank(number: signal.Signals, victim: Victim) -> Iterator[None]:
    os.kill(victim.some_rank(), number)
    yield


@contextmanager
def _kill_a_worker(victim: Victim) -> Iterator[None]:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(victim.some_rank()).children():
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.kill()
    yield


@contextmanager
def _fill_the_disk(victim: Victim) -> Iterator[None]:
    """Let one rank write no file as large as its part of a checkpoint."""
    resource.prlimit(victim.some_rank(), resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    yield


@contextmanager
def _rename(name: str, victim: Victim) -> Iterator[None]:
    path = victim.folder / victim.stage / name
    renamed = path.rename(path.with_name("renamed"))
    yield
    renamed.rename(path)


@contextmanager
def _edit_rows(victim: Victim) -> Iterator[None]:
    path = victim.folder / victim.stage / "rows.jsonl"
    content = path.read_bytes()
    with path.open("r+b") as file:
        file.write(content.replace(b"red", b"tan"))
    yield
    path.write_bytes(content)


@contextmanager
def _replace_images(victim: Victim) -> Iterator[None]:
    folder = victim.folder / victim.stage
    with _rename("images", victim):
        (folder / "other images").rename(folder / "images")
        yield
        (folder / "images").rename(folder / "other images")


@contextmanager
def _server_answers(status: int, victim: Victim) -> Iterator[None]:
    (victim.folder / "status").write_text(str(status))
    outage = (victim.folder / "status").rename(victim.folder / "outage")
    yield
    outage.unlink()


@contextmanager
def _do_nothing(victim: Victim) -> Iterator[None]:
    yield


def _fail_in_model(where: str) -> None:
    """After SIGUSR2, fail a few modules later: in the forward pass, in the backward pass, or by hanging."""
    import torch

    modules_left = -1

    def arm(*_: Any) -> None:
        nonlocal modules_left
        modules_left = 1 + os.getpid() % 20

    def fail(*_: Any) -> None:
        raise RuntimeError("planted")

    def after_forward(module: Any, inputs: Any, output: Any) -> None:
        nonlocal modules_left
        if type(output) is not torch.Tensor or not output.requires_grad:
            return
        modules_left -= 1
        if modules_left == 0 and where == "backward":
            output.register_hook(fail)
        elif modules_left == 0:
            time.sleep(3600 if where == "hang" else 0)
            fail()

    signal.signal(signal.SIGUSR2, arm)
    torch.nn.modules.module.register_module_forward_hook(after_forward)


def _fail_to_read_checkpoints() -> None:
    from internvl_train.model.formats import checkpoints

    def file_checksum(file: Path) -> str:
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    if os.environ["RANK"] == "0":
        checkpoints.file_checksum = file_checksum


def _in_model(where: str, *overrides: str) -> Fault:
    return Fault(partial(_signal_a_rank, signal.SIGUSR2), prepare=partial(_fail_in_model, where), overrides=overrides)


_KILLED = (-signal.SIGKILL,)
FAULTS = {
    "kill while starting": Fault(partial(_kill_after, 3), False, _KILLED, is_at_start=True),
    "kill in a step": Fault(partial(_kill_after, 0.1), False, _KILLED),
    "kill in a checkpoint save": Fault(partial(_kill_in_draft, "checkpoints/.step-*.partial"), False, _KILLED),
    "kill in a model save": Fault(partial(_kill_in_draft, ".model.*.partial"), False, _KILLED),
    "one rank killed": Fault(partial(_signal_a_rank, signal.SIGKILL), False, (1, *_KILLED)),
    "SIGTERM to one rank": Fault(partial(_signal_a_rank, signal.SIGTERM), statuses=(143, 1, -signal.SIGTERM)),
    "loader worker killed": Fault(_kill_a_worker),
    "error in a forward pass": _in_model("forward"),
    "error in a backward pass": _in_model("backward"),
    "one rank hangs": _in_model("hang", "train.stall_limit=3s"),
    "disk full": Fault(_fill_the_disk, must_save=False),
    "EIO on resume": Fault(_do_nothing, False, prepare=_fail_to_read_checkpoints, is_at_start=True),
    "rows renamed": Fault(partial(_rename, "rows.jsonl")),
    "rows edited": Fault(_edit_rows),
    "images renamed": Fault(partial(_rename, "images")),
    "images replaced": Fault(_replace_images),
    "server answers 404": Fault(partial(_server_answers, 404)),
    "server answers with an error's text": Fault(partial(_server_answers, 200)),
}


def suits(name: str, stage: str, has_checkpoint: bool) -> bool:
    """Return whether the fault can strike in this stage."""
    if name.startswith("server"):
        return stage == SERVED_STAGE
    return has_checkpoint or name != "EIO on resume"


def damage_cache(cache: Path, chance: random.Random) -> None:
    """Flip a bit of any cached file, cut it short or delete it."""
    path = chance.choice(sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size))
    content = bytearray(path.read_bytes())
    position = chance.randrange(len(content))
    how = chance.choice(["flip", "cut", "delete"])
    if how == "flip":
        content[position] ^= 1 << chance.randrange(8)
    path.unlink()
    if how != "delete":
        path.write_bytes(content if how == "flip" else content[:position])

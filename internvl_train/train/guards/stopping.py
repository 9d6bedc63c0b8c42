"""Requests to stop. Any rank may get one, and all ranks then leave before the same pack."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil

from internvl_train.config import seconds_in
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import STOP_SIGNALS, Stopped

STOP_FILE = "STOP"
# With the exit status. A scheduler must not take a job that it ended for one that is done.
_REASONS = {
    "the time limit": 0,
    "the stop file": 0,
    "the end of the launcher": 1,
    "SIGUSR1": 0,
    "SIGHUP": 129,
    "SIGTERM": 143,
    "SIGINT": 130,
}
# Wrappers such as `timeout` pass on a Ctrl-C that the process also got itself.
_SECONDS_FOR_AN_ECHO = 1


def _launchers() -> list[psutil.Process]:
    """Ranks outlive a killed torchrun, and the `deepspeed` command does not pass SIGTERM on."""
    parents = psutil.Process().parents()
    if "CROSS_RANK" in os.environ:
        return parents[:1] + [one for one in parents[1:2] if any("deepspeed" in word for word in one.cmdline()[:3])]
    return parents[:1] if "TORCHELASTIC_RUN_ID" in os.environ else []


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class StopRequests:
    def __init__(self, distributed: DistributedContext, owns_process: bool) -> None:
        self._distributed, self._launchers = distributed, _launchers()
        self._started = time.monotonic()
        if owns_process:  # The time limit then counts from the start of the process, as a scheduler's does.
            self._started -= time.time() - psutil.Process().create_time()
        self._signal: str | None = None
        self._interrupted_at = float("inf")
        self._files: list[Path] = []
        self._deadline = float("inf")
        self._earlier_vote = lambda: 0

    @contextmanager
    def listening(self, folders: list[Path]) -> Iterator[None]:
        """Outside it there is nothing to save, and signals end the process as usual."""
        self._files, self._deadline = [folder / STOP_FILE for folder in folders], float("inf")
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        numbers = [one for one in numbers if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN]  # nohup
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        except Stopped:
            # The launcher may still pass on a signal that this process has already obeyed.
            before = before if self._distributed.world_size == 1 else {}
            for file in self._files if self._distributed.is_main else ():
                file.unlink(missing_ok=True)
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def enforce(self, time_limit: str | None) -> None:
        """Called once a step is done, so that every start gets somewhere."""
        self._deadline = self._started + seconds_in(time_limit) if time_limit else float("inf")

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if time.monotonic() > self._interrupted_at + _SECONDS_FOR_AN_ECHO:
                raise KeyboardInterrupt
            if self._distributed.is_main and not self._signal:
                with suppress(OSError):  # Not `print`, which this signal may have interrupted.
                    os.write(2, b"\nSaving before stopping. Ctrl-C again leaves without that.\n")
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
        self._signal = self._signal or signal.Signals(number).name

    def _own_reason(self) -> str | None:
        if self._signal:
            return self._signal
        if any(map(_has_ended, self._launchers)):
            return "the end of the launcher"
        if self._distributed.is_main and any(file.exists() for file in self._files):
            return "the stop file"
        return "the time limit" if self._distributed.is_main and time.monotonic() > self._deadline else None

    def check(self, at_once: bool = False) -> None:
        """Raises `Stopped` on all ranks or none. A vote counts at the next call, so that no rank waits for it."""
        reasons = [None, *_REASONS]
        earlier = self._earlier_vote()
        self._earlier_vote = self._distributed.start_maximum(reasons.index(self._own_reason()))
        if earlier or at_once or self._distributed.world_size == 1:
            earlier, self._earlier_vote = max(earlier, self._earlier_vote()), lambda: 0
        if reason := reasons[earlier]:
            raise Stopped(reason, _REASONS[reason])

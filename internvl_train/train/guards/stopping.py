"""Any rank may get a request to stop. The ranks vote before every pack, so that all leave before the same one."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil

from internvl_train.config import parse_duration
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import INTERRUPTED_STATUS, STOP_SIGNALS, Stopped

STOP_FILE = "STOP"

_BY_TIME_LIMIT = "the time limit"
_BY_STOP_FILE = "the stop file"
_BY_LAUNCHER = "the end of the launcher"
# Each reason has its exit status. A scheduler must not take a job that it ended for one that is done.
_EXIT_STATUSES = {
    _BY_TIME_LIMIT: 0,
    _BY_STOP_FILE: 0,
    _BY_LAUNCHER: 1,
    "SIGUSR1": 0,
    "SIGHUP": 129,
    "SIGTERM": 143,
    "SIGINT": INTERRUPTED_STATUS,
}
# A rank votes with its reason's index in this list, and the highest vote wins.
_REASON_OF_VOTE = [None, *_EXIT_STATUSES]
_VOTE_TO_GO_ON = 0
# Wrappers such as `timeout` pass on a Ctrl-C that the process also got itself.
_SECONDS_FOR_AN_ECHO = 1
_STDERR = 2


def _launchers() -> list[psutil.Process]:
    """Return the launcher's processes, whose end is a request to stop.

    Ranks outlive a killed torchrun, and the `deepspeed` command does not pass SIGTERM on.
    """
    ancestors = psutil.Process().parents()
    if "CROSS_RANK" in os.environ:  # DeepSpeed's launcher sets it. The `deepspeed` command is that one's parent.
        launchers = ancestors[:1]
        if len(ancestors) > 1 and any("deepspeed" in word for word in ancestors[1].cmdline()[:3]):
            launchers.append(ancestors[1])
        return launchers
    return ancestors[:1] if "TORCHELASTIC_RUN_ID" in os.environ else []


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _signals_to_handle() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():  # Python lets no other thread set handlers.
        return []
    # A SIGHUP that is ignored, as under `nohup`, stays ignored.
    return [number for number in STOP_SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


class StopRequests:
    """This turns signals, the stop file, the time limit and the launcher's end into one `Stopped` on all ranks."""

    def __init__(self, distributed: DistributedContext, owns_process: bool) -> None:
        self._distributed = distributed
        self._launchers = _launchers()
        self._started_at = time.monotonic()
        if owns_process:  # The time limit then counts from the start of the process, as a scheduler's does.
            self._started_at -= time.time() - psutil.Process().create_time()
        self._signal_name: str | None = None
        self._interrupted_at = math.inf
        self._stop_files: list[Path] = []
        self._deadline = math.inf
        # Calling it waits for the result of the vote that is under way.
        self._pending_vote: Callable[[], int] | None = None

    @contextmanager
    def listening(self, folders: list[Path]) -> Iterator[None]:
        """Listen for signals, and for a stop file in these folders.

        Outside this context there is nothing to save, and signals end the process as usual.
        """
        self._stop_files = [folder / STOP_FILE for folder in folders]
        self._deadline = math.inf
        handlers_to_restore = {number: signal.signal(number, self._on_signal) for number in _signals_to_handle()}
        try:
            yield
        except Stopped:
            if self._distributed.world_size > 1:
                # The launcher may still pass on a signal that this process has already obeyed.
                handlers_to_restore.clear()
            if self._distributed.is_main:
                for file in self._stop_files:
                    file.unlink(missing_ok=True)
            raise
        finally:
            for number, handler in handlers_to_restore.items():
                signal.signal(number, handler)

    def set_time_limit(self, time_limit: str | None) -> None:
        """Put the time limit in force. The loop does so once a step is done, so that every start gets somewhere."""
        self._deadline = self._started_at + parse_duration(time_limit) if time_limit else math.inf

    def check(self, at_once: bool = False) -> None:
        """Raise `Stopped` on all ranks or on none.

        Each call starts a vote. Unless `at_once`, it is counted at the next call, so that no rank waits for it.
        """
        highest_vote = self._pending_vote() if self._pending_vote else _VOTE_TO_GO_ON
        self._pending_vote = self._distributed.start_all_reduce_max(_REASON_OF_VOTE.index(self._local_reason()))
        if highest_vote != _VOTE_TO_GO_ON or at_once or self._distributed.world_size == 1:
            highest_vote = max(highest_vote, self._pending_vote())
            self._pending_vote = None
        reason = _REASON_OF_VOTE[highest_vote]
        if reason:
            raise Stopped(reason, _EXIT_STATUSES[reason])

    def _local_reason(self) -> str | None:
        """Return why this rank wants to stop, if it does."""
        if self._signal_name:
            return self._signal_name
        if any(_has_ended(launcher) for launcher in self._launchers):
            return _BY_LAUNCHER
        if self._distributed.is_main:
            if any(file.exists() for file in self._stop_files):
                return _BY_STOP_FILE
            if time.monotonic() > self._deadline:
                return _BY_TIME_LIMIT
        return None

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        """Remember the first signal for the next vote. A second Ctrl-C interrupts at once."""
        if number == signal.SIGINT:
            if time.monotonic() > self._interrupted_at + _SECONDS_FOR_AN_ECHO:
                raise KeyboardInterrupt
            if self._distributed.is_main and not self._signal_name:
                with suppress(OSError):  # This avoids `print`, which the signal may have interrupted.
                    os.write(_STDERR, b"\nSaving before stopping. Ctrl-C again leaves without that.\n")
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
        self._signal_name = self._signal_name or signal.Signals(number).name

"""Notices when a rank gets nowhere, and prints where it is. Ranks wait for each other, so all of them will."""

import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from internvl_train.config import seconds_in
from internvl_train.io.progress import print_line
from internvl_train.train.guards.failures import Failures

# After so many times the limit, the job is ended: GPUs that wait are still paid for.
LIMITS_UNTIL_THE_END = 3


@dataclass(eq=False)
class _Activity:
    describe: Callable[[], str]
    patient: bool
    ticks: int = 0


class StallWatch:
    def __init__(self, limit: str, rank: int, failures: Failures) -> None:
        self._limit, self._rank, self._failures = limit, rank, failures
        self._thread_id, self._done = threading.get_ident(), threading.Event()
        self._activity = _Activity(lambda: "starting", patient=True)

    def note(self, describe: Callable[[], str], patient: bool = False) -> None:
        """Starts the clock again. What is `patient` is reported, but never ended."""
        self._activity = _Activity(describe, patient)

    @contextmanager
    def watching(self) -> Iterator[None]:
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        try:
            yield
        except Exception as error:
            error.add_note(f"This rank was {self._activity.describe()}")
            raise
        finally:
            self._done.set()
            watcher.join()  # If it freed a tensor while Python shuts down, the process would abort.

    def _watch(self) -> None:
        # Ticks are counted, and not the time, so that a job that was suspended has not stalled.
        ticks_in_limit = 20
        while not self._done.wait(seconds_in(self._limit) / ticks_in_limit):
            activity = self._activity
            activity.ticks += 1
            if activity.ticks == ticks_in_limit:
                stack = "".join(traceback.format_stack(sys._current_frames()[self._thread_id]))
                print_line(
                    f"Rank {self._rank} ({socket.gethostname()}) has made no progress for {self._limit}. "
                    f"It is {activity.describe()}\nIts stack:\n{stack}",
                    sys.stderr,
                )
            if (
                activity.ticks == LIMITS_UNTIL_THE_END * ticks_in_limit
                and not activity.patient
                and self._failures.owns_process
            ):
                self._failures.fail(
                    f"the run has stalled for {LIMITS_UNTIL_THE_END} times {self._limit}. Each rank that still runs "
                    "has printed its stack and samples. If it is only slow, raise train.stall_limit. "
                    "The same command resumes."
                )

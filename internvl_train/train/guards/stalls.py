"""This notices when a rank gets nowhere, and prints where it is. Ranks wait for each other, so all of them will."""

import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from internvl_train.config import parse_duration
from internvl_train.io.progress import print_line
from internvl_train.train.guards.failures import FailureReporter

# After so many times the limit, the job is ended: GPUs that wait are still paid for.
LIMITS_UNTIL_THE_END = 3
# Ticks are counted, and not the time, so that a job that was suspended has not stalled.
_TICKS_PER_LIMIT = 20


@dataclass(eq=False)
class _Activity:
    """This is what a rank is doing, and for how many ticks it has been at it."""

    description: str | Callable[[], str]
    may_be_slow: bool
    ticks: int = 0

    def describe(self) -> str:
        return self.description() if callable(self.description) else self.description


class StallWatch:
    """This times the activities of the thread that made it. `limit` is a duration, such as `10m`."""

    def __init__(self, limit: str, rank: int, failures: FailureReporter) -> None:
        self._limit = limit
        self._rank = rank
        self._failures = failures
        self._watched_thread = threading.get_ident()
        self._done = threading.Event()
        self._activity = _Activity("starting", may_be_slow=True)

    def begin(self, description: str | Callable[[], str], may_be_slow: bool = False) -> None:
        """Start the clock again, for a new activity. One that `may_be_slow` is reported, but never ends the job.

        The description completes "This rank was ...". If it is costly to make, pass a function that returns it.
        """
        self._activity = _Activity(description, may_be_slow)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch from another thread."""
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        try:
            with self.noting_activity():
                yield
        finally:
            self._done.set()
            watcher.join()  # If it freed a tensor while Python shuts down, the process would abort.

    @contextmanager
    def noting_activity(self) -> Iterator[None]:
        """Add the current activity to any error, as a note."""
        try:
            yield
        except Exception as error:
            note = f"This rank was {self._activity.describe()}"
            if note not in getattr(error, "__notes__", []):
                error.add_note(note)
            raise

    def _watch(self) -> None:
        seconds_per_tick = parse_duration(self._limit) / _TICKS_PER_LIMIT
        while not self._done.wait(seconds_per_tick):
            activity = self._activity
            activity.ticks += 1
            if activity.ticks == _TICKS_PER_LIMIT:
                self._print_stack(activity)
            may_end_job = self._failures.owns_process and not activity.may_be_slow
            if may_end_job and activity.ticks == LIMITS_UNTIL_THE_END * _TICKS_PER_LIMIT:
                self._failures.fail(
                    f"the run has stalled for {LIMITS_UNTIL_THE_END} times {self._limit}. Each rank that still runs "
                    "has printed its stack and samples. If it is only slow, raise train.stall_limit. "
                    "The same command resumes."
                )

    def _print_stack(self, activity: _Activity) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._watched_thread]))
        print_line(
            f"Rank {self._rank} ({socket.gethostname()}) has made no progress for {self._limit}. "
            f"It is {activity.describe()}\nIts stack:\n{stack}",
            sys.stderr,
        )

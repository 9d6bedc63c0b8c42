"""Prints lines, and shows the progress of long work: as a bar on a terminal, and as plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Protocol, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from internvl_train.safe_text import escaped, escaped_line

SECONDS_BETWEEN_LINES = 10


def print_line(text: str, stream: TextIO | None = None) -> None:
    """Print a line, with control characters spelled out. It takes one write, so that ranks do not interleave."""
    # Ctrl-C also ends a `tee` that reads this output, and the run must still save.
    with suppress(OSError):
        print(escaped(text) + "\n", end="", file=stream, flush=True)


class ProgressCallback(Protocol):
    """The function that `progress` yields."""

    def __call__(self, done: int, note: str = "", *, always: bool = False) -> None:
        """Report how much is done in all. `always` prints the plain line even if the one before it is recent."""


@contextmanager
def progress(
    title: str, total: int, start: int = 0, *, visible: bool = True, plain: bool = False
) -> Iterator[ProgressCallback]:
    """Yield a function to report progress to, from `start` up to `total`.

    `plain` prints lines even on a terminal. It is for work inside other work, which already has the bar.
    """
    started_at = time.monotonic()
    printed_at = started_at
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    task = bar.add_task(escaped_line(title), total=total, completed=start, note="")
    shows_bar = visible and not plain and sys.stdout.isatty()

    def report(done: int, note: str = "", *, always: bool = False) -> None:
        nonlocal printed_at
        now = time.monotonic()
        if done > start:
            seconds_left = (now - started_at) * (total - done) / (done - start)
            note = f"{note}  {timedelta(seconds=round(seconds_left))} left".strip()
        if shows_bar:
            bar.update(task, completed=done, note=escaped_line(note))
        elif visible and (always or now - printed_at >= SECONDS_BETWEEN_LINES):
            print_line(f"{title} {done}/{total}  {note}")
            printed_at = now

    if shows_bar:
        with bar:
            yield report
    else:
        yield report

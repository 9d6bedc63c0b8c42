"""Progress of long work: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Protocol, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 10


def print_line(text: str, stream: TextIO | None = None) -> None:
    """In one write, so that ranks do not interleave. Ctrl-C also ends a `tee`, and the run must still save."""
    with suppress(OSError):
        print(text + "\n", end="", file=stream, flush=True)


class ProgressCallback(Protocol):
    def __call__(self, done: int, note: str = "", *, always: bool = False) -> None:
        """`always` prints the plain line even if the one before it is recent."""


@contextmanager
def progress(
    title: str, total: int, start: int = 0, *, visible: bool = True, plain: bool = False
) -> Iterator[ProgressCallback]:
    """`plain` is for work within other work, which has the bar."""
    started = printed = time.monotonic()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    task = bar.add_task(title, total=total, completed=start, note="")
    on_terminal = visible and not plain and sys.stdout.isatty()

    def report(done: int, note: str = "", *, always: bool = False) -> None:
        nonlocal printed
        now = time.monotonic()
        if done > start:
            left = timedelta(seconds=round((now - started) * (total - done) / (done - start)))
            note = f"{note}  {left} left".strip()
        if on_terminal:
            bar.update(task, completed=done, note=note)
        elif visible and (always or now - printed >= SECONDS_BETWEEN_LINES):
            print_line(f"{title} {done}/{total}  {note}")
            printed = now

    if on_terminal:
        with bar:
            yield report
    else:
        yield report

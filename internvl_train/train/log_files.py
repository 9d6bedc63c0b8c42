"""This reads and rewinds the JSONL logs in a run's folder, so that they hold each step once however often it ran."""

import json
import math
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from internvl_train.data.sources.skipped import SKIPPED_FILE, SkippedRow
from internvl_train.io.atomic import append_json_lines, draft_folder

METRICS = "metrics.jsonl"
NON_FINITE = "non_finite.jsonl"
# Every line of those two files opens with its step.
_LEADING_STEP = re.compile(rb'{"step": (\d+)')


class _Line(NamedTuple):
    """This is one line of a log, with its newline, and its position in the file."""

    offset: int
    content: bytes


_NO_LINE = _Line(offset=0, content=b"")


def finite_or_none(value: float) -> float | None:
    """Return the value in a form that JSON can hold, which has no NaN and no infinity."""
    return value if math.isfinite(value) else None


def read_step_lines(path: Path, with_key: str = "step") -> Iterator[dict[str, Any]]:
    """Yield the lines that belong to a step and have the key, without the half line that a killed run may have left."""
    if not path.exists():
        return
    marker = f"{json.dumps(with_key)}: ".encode()
    with path.open("rb") as lines:
        for line in lines:
            if marker in line and line.endswith(b"\n"):
                yield json.loads(line)


def start_logs(folder: Path, steps_done: int, unusable_rows: Iterable[SkippedRow]) -> None:
    """Drop the lines of steps that are about to run again, and open skipped.jsonl with what indexing left out."""
    (folder / METRICS).touch()
    for path in (folder / METRICS, folder / NON_FINITE):
        if path.exists():
            last_kept = _last_line_until(path, steps_done)
            os.truncate(path, last_kept.offset + len(last_kept.content))

    from_indexing = (asdict(row) for row in unusable_rows)
    from_steps = (line for line in read_step_lines(folder / SKIPPED_FILE) if line["step"] <= steps_done)
    with draft_folder(folder / SKIPPED_FILE) as draft:
        append_json_lines(draft / SKIPPED_FILE, chain(from_indexing, from_steps))
        (draft / SKIPPED_FILE).replace(folder / SKIPPED_FILE)


def metrics_of_step(folder: Path, step: int) -> dict[str, Any] | None:
    """Return one step's line of metrics.jsonl, or None if it has none."""
    metrics = _last_metrics_until(folder, step)
    return metrics if metrics.get("step") == step else None


def last_metrics(folder: Path) -> dict[str, Any]:
    """Return the last line of a stage's metrics.jsonl, or an empty dictionary if the file is gone."""
    return _last_metrics_until(folder, sys.maxsize)


def extend_last_metrics(folder: Path, step: int, values: dict[str, Any]) -> None:
    """Add keys to the last line of metrics.jsonl, which is this step's, by writing over its closing brace."""
    line = _last_line_until(folder / METRICS, step)
    with (folder / METRICS).open("r+b") as file:
        file.seek(line.offset + len(line.content.rstrip()) - len("}"))
        file.write(b", " + json.dumps(values).encode().removeprefix(b"{") + b"\n")


def _last_metrics_until(folder: Path, step: int) -> dict[str, Any]:
    line = _last_line_until(folder / METRICS, step)
    metrics: dict[str, Any] = json.loads(line.content) if line.content else {}
    return metrics


def _last_line_until(path: Path, step: int) -> _Line:
    """Return the last whole line that is of this step or an earlier one.

    It is sought from the end, so that a long run resumes as fast as a short one.
    """
    if not path.exists() or not path.stat().st_size:
        return _NO_LINE
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            match = _LEADING_STEP.match(content[start:end])
            if match and int(match[1]) <= step:
                return _Line(start, content[start:end])
            end = start
    return _NO_LINE

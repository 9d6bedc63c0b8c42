"""The logs in a run's folder, which hold each step once however often the run is resumed."""

import json
import math
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED, SkippedRow, refuse_if_most, refuse_if_too_many
from internvl_train.data.tables import Table
from internvl_train.io.atomic import append_lines
from internvl_train.io.progress import print_line

METRICS = "metrics.jsonl"
NON_FINITE = "non_finite.jsonl"


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def logged_steps(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that belong to a step, without the half line that a killed run may have left."""
    if path.exists():
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in lines if b'"step": ' in line and line.endswith(b"\n"))


def start_logs(folder: Path, steps_done: int, skipped: Iterable[SkippedRow]) -> None:
    """Drops the lines of steps that are about to run again."""
    (folder / METRICS).touch()
    for name in (METRICS, NON_FINITE):
        if (folder / name).exists():
            start, line = _last_line_until(folder / name, steps_done)
            os.truncate(folder / name, start + len(line))
    path, draft = folder / SKIPPED, folder / f"{SKIPPED}.new"
    draft.unlink(missing_ok=True)
    of_steps = (record for record in logged_steps(path) if record["step"] <= steps_done)
    append_lines(draft, chain(map(asdict, skipped), of_steps))
    draft.replace(path)


def _last_line_until(path: Path, step: int) -> tuple[int, bytes]:
    """Where it starts, and the line. Sought from the end, so that a long run resumes as fast as a short one."""
    if not path.exists() or not path.stat().st_size:
        return 0, b""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            number = re.match(rb'{"step": (\d+)', content[start:end])
            if number and int(number[1]) <= step:
                return start, content[start:end]
            end = start
    return 0, b""


def metrics_of(folder: Path, step: int) -> dict[str, Any] | None:
    line: dict[str, Any] = json.loads(_last_line_until(folder / METRICS, step)[1] or b'{"step": null}')
    return line if line["step"] == step else None


def last_metrics(folder: Path) -> dict[str, Any]:
    """Return the last line of a stage's metrics.jsonl, or nothing if the file is gone."""
    _, line = _last_line_until(folder / METRICS, sys.maxsize)
    metrics: dict[str, Any] = json.loads(line) if line else {}
    return metrics


def extend_last_metrics(folder: Path, step: int, values: dict[str, Any]) -> None:
    start, line = _last_line_until(folder / METRICS, step)
    with (folder / METRICS).open("r+b") as file:
        file.seek(start + len(line.rstrip()) - len("}"))
        file.write(b", " + json.dumps(values).encode().removeprefix(b"{") + b"\n")


class SkipLog:
    """Lists each row that fails to load once, and stops the run when a source loses too many."""

    def __init__(self, folder: Path, sources: Sequence[EntryTable], plan: Plan) -> None:
        self._plan = plan
        self._path, self._sources = folder / SKIPPED, {source.name: source for source in sources}

    @cached_property
    def _failed(self) -> dict[str, dict[tuple[str, int], SkippedRow]]:
        """Read on first use, and so only by the rank that writes."""
        failed: dict[str, dict[tuple[str, int], SkippedRow]] = {name: {} for name in self._sources}
        for record in logged_steps(self._path):
            skip = SkippedRow(**{key: record[key] for key in record if key != "step"})
            if skip.source in failed:  # Training and validation share the file.
                failed[skip.source][skip.file, skip.row] = skip
        return failed

    def add(self, skipped: Iterable[SkippedRow], step: int, tried: Table) -> None:
        of_step: dict[str, list[SkippedRow]] = {}
        for skip in dict.fromkeys(skipped):
            of_step.setdefault(skip.source, []).append(skip)
            if (skip.file, skip.row) not in self._failed[skip.source]:
                self._failed[skip.source][skip.file, skip.row] = skip
                append_lines(self._path, [asdict(skip) | {"step": step}])
                print_line(str(skip))
        for name, own in of_step.items():
            source, failed, number = self._sources[name], self._failed[name].values(), self._plan.sources.index(name)
            refuse_if_too_many(source.counts["skipped"] + len(failed), source.index.rows, failed)
            # A run may use only a small part of a source.
            refuse_if_too_many(len(failed), self._plan.totals["samples"][number], failed)
            refuse_if_most(own, int((tried["source"] == number).sum()), step)

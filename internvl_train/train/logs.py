"""metrics.jsonl and skipped.jsonl."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from internvl_train.config import Config
from internvl_train.data.skipped import Skipped, refuse_if_too_many

METRICS = "metrics.jsonl"
SKIPPED = "skipped.jsonl"


def append_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    # A reason may quote a broken path; its lone surrogates become JSON escapes.
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def start_logs(folder: Path, steps_done: int, skipped: Iterable[Skipped]) -> None:
    """Drops the lines of steps that are about to run again."""
    for name, first in ((METRICS, []), (SKIPPED, map(asdict, skipped))):
        path, draft = folder / name, folder / f"{name}.new"
        # What follows the last newline is empty, or half a line from a killed run.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        kept = [record for record in map(json.loads, lines) if 0 < record.get("step", 0) <= steps_done]
        draft.unlink(missing_ok=True)
        append_lines(draft, [*first, *kept])
        draft.replace(path)


class SkipLog:
    """Lists each row that fails to load once, and stops the run when a source loses too many."""

    def __init__(self, config: Config, rows: dict[str, int]) -> None:
        self._path, self._sources, self._rows = config.output_dir / SKIPPED, config.data.sources, rows
        self._listed: dict[str, dict[int, Skipped]] = {name: {} for name in self._sources}
        for record in map(json.loads, self._path.read_bytes().splitlines()):
            self._listed[record["source"]][record["row"]] = Skipped(record["source"], record["row"], record["reason"])

    def add(self, skipped: Iterable[Skipped], step: int) -> None:
        for skip in skipped:
            listed = self._listed[skip.source]
            if skip.row not in listed:
                listed[skip.row] = skip
                append_lines(self._path, [asdict(skip) | {"step": step}])
                print(skip, flush=True)
                newest_first = list(reversed(listed.values()))
                refuse_if_too_many(newest_first, self._sources[skip.source].annotation, self._rows[skip.source])

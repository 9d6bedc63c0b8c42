"""A row that fails to load during the run is skipped, and is listed in skipped.jsonl."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import (
    SKIPPED_FILE,
    SkippedRow,
    refusal,
    refuse_if_most_of_step_failed,
    refuse_if_too_many,
)
from internvl_train.data.tables import Table
from internvl_train.io.atomic import append_json_lines
from internvl_train.io.progress import print_line
from internvl_train.train.log_files import METRICS, read_step_lines

# This holds one source's skipped rows, by their file and their number in it.
_SkipsByRow = dict[tuple[str, int], SkippedRow]


class SkipLog:
    """This lists each row that fails to load once, and stops the run when a source loses too many."""

    def __init__(self, folder: Path, sources: Sequence[EntryTable], plan: Plan) -> None:
        self._path = folder / SKIPPED_FILE
        self._sources = {source.name: source for source in sources}
        self._plan = plan

    @cached_property
    def _listed(self) -> dict[str, _SkipsByRow]:
        """Return each source's rows that failed so far. They are read on first use, so only by the rank that writes."""
        listed: dict[str, _SkipsByRow] = {name: {} for name in self._sources}
        for line in read_step_lines(self._path):
            del line["step"]
            skip = SkippedRow(**line)
            if skip.source in listed:  # Training and validation share the file.
                listed[skip.source][skip.file, skip.row] = skip
        return listed

    def add(self, skipped: Iterable[SkippedRow], step: int, planned: Table) -> None:
        """List the rows that failed in a step, out of the `planned` entries."""
        by_source: dict[str, list[SkippedRow]] = {}
        for skip in dict.fromkeys(skipped):  # A step may hold a row more than once.
            by_source.setdefault(skip.source, []).append(skip)
            listed = self._listed[skip.source]
            if (skip.file, skip.row) not in listed:
                listed[skip.file, skip.row] = skip
                append_json_lines(self._path, [asdict(skip) | {"step": step}])
                print_line(str(skip))
        for source_name, failed_in_step in by_source.items():
            self._refuse_if_too_many_failed(source_name, failed_in_step, step, planned)

    def refuse_if_nothing_trained(self) -> None:
        """Stop a run in which no step so far had a sample. A few rows can all fail without passing any other limit."""
        if not any(line["samples"] for line in read_step_lines(self._path.with_name(METRICS))):
            failed = [skip for listed in self._listed.values() for skip in listed.values()]
            raise refusal(failed, "no sample of the run could be loaded, so nothing was trained")

    def _refuse_if_too_many_failed(
        self, source_name: str, failed_in_step: list[SkippedRow], step: int, planned: Table
    ) -> None:
        """Stop the run if too many have failed of the source's rows, of its planned samples, or in this step."""
        source = self._sources[source_name]
        source_number = self._plan.sources.index(source_name)
        failed = self._listed[source_name].values()
        refuse_if_too_many(source.faults + len(failed), source.index.rows, failed)
        # A run may use only a small part of a source.
        refuse_if_too_many(len(failed), self._plan.totals["samples"][source_number], failed)
        planned_in_step = int((planned["source"] == source_number).sum())
        refuse_if_most_of_step_failed(failed_in_step, planned_in_step, step)

"""Joins the measurements of a source's spans into the files that `SourceIndex` opens."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from internvl_train.data.index.measuring import SKIPPED
from internvl_train.data.index.span_tasks import SpanResult, SpanTask
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.data.tables import Table
from internvl_train.errors import RowFault

_TABLES = ("samples", "totals", "images", "skipped_places")
_SPAN = np.dtype(
    [("rows_before", "<i8"), ("rows_before_file", "<i8"), ("file_number", "<i4"), ("kind", "S16"), ("start", "<i8")]
)


class _SpanRecord(NamedTuple):
    """A record of `spans.npy`, which leads from a row's number to the file that holds the row."""

    # How many of the source's rows come before the span, and how many before the span's file.
    rows_before: int
    rows_before_file: int
    # The file's position among the source's files. Its URL is not stored, as that may hold a secret.
    file_number: int
    # The kind of container, and where the span starts in it.
    kind: str
    start: int


def write_index(folder: Path, name: str, results: Iterable[tuple[SpanTask, SpanResult]], file_notes: list[str]) -> None:
    """Write a source's index from its tasks' results, in their order. Only one span is in memory at a time."""
    spans = []
    tally = FieldTally()
    fault_counts: Counter[RowFault] = Counter()
    records_written: Counter[str] = Counter()
    has_outside_files = False
    rows_before = rows_before_file = videos = checksum = 0
    with ExitStack() as stack:
        table_files = {table: stack.enter_context((folder / f"{table}.bin").open("wb")) for table in _TABLES}
        skipped_file = stack.enter_context((folder / "skipped.jsonl").open("w"))
        for task, result in results:
            if task.is_first_in_file:
                rows_before_file = rows_before
            spans.append(
                _SpanRecord(rows_before, rows_before_file, task.file_number, task.container_kind, task.span.start)
            )

            summary = result.summary
            tables = _renumbered_tables(result, rows_before, records_written)
            for table, records in tables.items():
                table_files[table].write(records.tobytes())
                records_written[table] += len(records)
            for skip in summary.skipped:
                row_in_file = rows_before - rows_before_file + skip.row
                skipped_row = SkippedRow(name, task.file.url, row_in_file, skip.reason, skip.kind)
                skipped_file.write(skipped_row.stored())
                fault_counts[skip.kind] += 1
            tally.merge(summary.tally)

            # This adds each row's checksum times the row's number in the whole source.
            checksum += summary.weighted_checksum + rows_before * summary.checksum
            has_outside_files |= summary.has_outside_files
            videos += int(tables["totals"]["videos"].sum())
            rows_before += summary.rows

    np.save(folder / "spans.npy", np.array(spans, _SPAN))
    header = {
        "fingerprint": f"{checksum % 2**64:016x}",
        "has_outside_files": has_outside_files,
        "media": records_written["images"] + videos,
        "fault_counts": fault_counts,
        "tally": tally.stored(),
        "file_notes": file_notes,
    }
    (folder / "index.json").write_text(json.dumps(header))


def _renumbered_tables(result: SpanResult, rows_before: int, records_before: Counter[str]) -> dict[str, Table]:
    """Return a span's tables, with the numbers that count within the span changed to count through the source."""
    tables = result.tables
    tables["samples"]["row"] += rows_before
    tables["samples"]["first_total"] += records_before["totals"]
    tables["samples"]["first_image"] += records_before["images"]
    skipped_locations = [
        (rows_before + skip.row, skip.offset, skip.size, skip.checksum, skip.names_outside_files)
        for skip in result.summary.skipped
    ]
    return tables | {"skipped_places": np.array(skipped_locations, SKIPPED)}

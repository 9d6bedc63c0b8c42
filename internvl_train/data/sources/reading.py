"""Reads a source's samples in order, without an index, for commands that visit each once."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from internvl_train.config import Source
from internvl_train.data.sources.containers import Span
from internvl_train.data.sources.files import FileLayout, SourceFile
from internvl_train.data.sources.listing import announce_copies, list_files
from internvl_train.data.sources.notes import field_notes, file_notes, for_source, refuse_missing_columns
from internvl_train.data.sources.rows import Answers
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.scanning import ParsedRow, ScannedRow, scan_rows
from internvl_train.data.sources.skipped import (
    SkippedRow,
    count_faults,
    refuse_if_nothing_left,
    refuse_if_too_many,
    refuse_unread_fields,
)
from internvl_train.errors import BadSample
from internvl_train.io.progress import print_line, progress
from internvl_train.wording import counted

T = TypeVar("T")


def read_source(
    title: str,
    name: str,
    source: Source,
    cache: Path,
    convert: Callable[[str, ParsedRow], T],
    skipped: list[SkippedRow],
    answers: Answers = Answers.TO_LEARN,
    quiet: bool = False,
) -> Iterator[T]:
    """Yield `convert(file name, row)` for each of the source's rows, under a progress bar with that title.

    A row that is bad, or that `convert` finds bad, is added to `skipped`. Too many raise an error, as in training.
    What else is not used is printed, unless `quiet` is set, as for a second reading.
    """
    files = list_files(name, source, cache)
    announce_copies(files, cache)
    layouts = [file.layout() for file in files]
    max_rows = sum(span.max_rows for layout in layouts for span in layout.spans)
    tally = FieldTally()
    bad_rows: list[SkippedRow] = []
    faults = 0
    samples = 0
    media = 0
    with progress(f"{title} {name}", 100, visible=not quiet) as report:
        for file_name, row, share_done in _scan_files(source, files, layouts, convert, tally, answers):
            if isinstance(row.result, BadSample):
                bad_rows.append(SkippedRow(name, file_name, row.number, row.result.reason, row.result.kind))
                faults += count_faults([row.result.kind])
                refuse_unread_fields(bad_rows[-1:])
                refuse_if_too_many(faults, max_rows, bad_rows)
                continue
            assert row.sample
            samples += 1
            media += len(row.sample.media)
            yield row.result
            report(int(100 * share_done), counted(samples, "sample"))
            if samples == source.max_samples:
                break
        report(100, counted(samples, "sample"))

    if samples != source.max_samples:
        refuse_missing_columns(name, source, tally)
    refuse_if_too_many(faults, len(bad_rows) + samples, bad_rows)
    refuse_if_nothing_left(name, samples, media, bad_rows)
    skipped.extend(bad_rows)
    if not quiet:
        for note in for_source(name, file_notes(files) + field_notes(source, tally)):
            print_line(note)


def _scan_files(
    source: Source,
    files: list[SourceFile],
    layouts: list[FileLayout],
    convert: Callable[[str, ParsedRow], T],
    tally: FieldTally,
    answers: Answers,
) -> Iterator[tuple[str, ScannedRow[T], float]]:
    """Yield each row that is not blank, with its file's name and the share of the source that has been read."""
    total_bytes = sum(span.bytes for layout in layouts for span in layout.spans)
    bytes_done = 0
    for file, layout in zip(files, layouts, strict=True):
        file_name = file.url
        convert_row = partial(convert, file_name)
        rows_done = 0
        for span in layout.spans:
            rows = scan_rows(
                source, file, layout.kind, span, convert_row, first_number=rows_done + 1, tally=tally, answers=answers
            )
            for rows_in_span, row in enumerate(rows, 1):
                rows_done += 1
                if row is not None:
                    bytes_in_span = _share_read(span, rows_in_span, row.record.offset) * span.bytes
                    yield file_name, row, (bytes_done + bytes_in_span) / total_bytes
            bytes_done += span.bytes


def _share_read(span: Span, rows_read: int, offset: int) -> float:
    """Estimate how much of a span has been read. A span of Parquet knows its rows, and the others their bytes."""
    share_of_rows = rows_read / span.max_rows
    share_of_bytes = (offset - span.start) / (span.stop - span.start)
    return max(share_of_rows, share_of_bytes)

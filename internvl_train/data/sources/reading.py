"""Reads a source's samples in order, without an index, for commands that visit each once."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from internvl_train.config import Source
from internvl_train.data.sources.containers import Span
from internvl_train.data.sources.files import announce_copies, list_files
from internvl_train.data.sources.scanning import ParsedRow, scan_rows
from internvl_train.data.sources.skipped import SkippedRow, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import BadSample
from internvl_train.io.progress import progress
from internvl_train.io.urls import redacted
from internvl_train.wording import counted

T = TypeVar("T")


def read_source(
    title: str,
    name: str,
    source: Source,
    cache: Path,
    convert: Callable[[str, ParsedRow], T],
    skipped: list[SkippedRow],
) -> Iterator[T]:
    """Yield `convert(file name, row)` for each of the source's rows, under a progress bar with that title.

    A row that is bad, or that `convert` finds bad, is added to `skipped`. Too many raise an error, as in training.
    """
    files = list_files(name, source, cache)
    announce_copies(files, cache)
    layouts = [file.layout() for file in files]
    spans = [span for layout in layouts for span in layout.spans]
    max_rows = sum(span.max_rows for span in spans)
    total_bytes = sum(span.bytes for span in spans)

    bad_rows: list[SkippedRow] = []
    samples = 0
    media = 0
    bytes_done = 0
    with progress(f"{title} {name}", 100) as report:
        for file, layout in zip(files, layouts, strict=True):
            file_name = redacted(file.url)
            convert_row = partial(convert, file_name)
            rows_done = 0
            for span in layout.spans:
                rows = scan_rows(source, file, layout.kind, span, convert_row, first_number=rows_done + 1)
                for rows_in_span, row in enumerate(rows, 1):
                    rows_done += 1
                    if row is None:
                        continue
                    if isinstance(row.result, BadSample):
                        bad_rows.append(SkippedRow(name, file_name, row.number, row.result.reason, row.result.kind))
                        refuse_if_too_many(len(bad_rows), max_rows, bad_rows)
                        continue
                    assert row.sample
                    samples += 1
                    media += len(row.sample.media)
                    yield row.result
                    bytes_in_span = _share_read(span, rows_in_span, row.record.offset) * span.bytes
                    report(int(100 * (bytes_done + bytes_in_span) / total_bytes), counted(samples, "sample"))
                bytes_done += span.bytes
        report(100, counted(samples, "sample"))

    refuse_if_too_many(len(bad_rows), len(bad_rows) + samples, bad_rows)
    refuse_if_nothing_left(name, samples, media, bad_rows)
    skipped.extend(bad_rows)


def _share_read(span: Span, rows_read: int, offset: int) -> float:
    """Estimate how much of a span has been read. A span of Parquet knows its rows, and the others their bytes."""
    share_of_rows = rows_read / span.max_rows
    share_of_bytes = (offset - span.start) / (span.stop - span.start)
    return max(share_of_rows, share_of_bytes)

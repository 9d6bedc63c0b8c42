"""Reads a source's samples in order, without an index, for commands that visit each once."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from internvl_train.config import Source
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

    A row that is bad, or that `convert` finds bad, is added to `skipped`. Too many are refused, as in training.
    """
    files = list_files(name, source, cache)
    announce_copies(files, cache)
    layouts = [file.layout() for file in files]
    spans = [span for layout in layouts for span in layout.spans]
    most_rows = sum(span.most_rows for span in spans)
    all_bytes = sum(span.bytes for span in spans)
    lost: list[SkippedRow] = []
    samples = media = bytes_done = 0
    with progress(f"{title} {name}", 100) as report:
        for file, layout in zip(files, layouts, strict=True):
            file_name = redacted(file.url)
            rows_done = 0
            for span in layout.spans:
                rows = scan_rows(
                    source, file, layout.kind, span, partial(convert, file_name), first_number=rows_done + 1
                )
                for rows_in_span, row in enumerate(rows, 1):
                    rows_done += 1
                    if row is None:
                        continue
                    if isinstance(row.result, BadSample):
                        lost.append(SkippedRow(name, file_name, row.number, row.result.reason, row.result.kind))
                        refuse_if_too_many(len(lost), most_rows, lost)
                        continue
                    assert row.sample
                    samples += 1
                    media += len(row.sample.media)
                    yield row.result
                    # A span of Parquet knows its rows, and the others their bytes.
                    share = max(
                        rows_in_span / span.most_rows, (row.record.offset - span.start) / (span.stop - span.start)
                    )
                    report(int(100 * (bytes_done + share * span.bytes) / all_bytes), counted(samples, "sample"))
                bytes_done += span.bytes
        report(100, counted(samples, "sample"))
    refuse_if_too_many(len(lost), len(lost) + samples, lost)
    refuse_if_nothing_left(name, samples, media, lost)
    skipped += lost

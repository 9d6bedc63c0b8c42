"""Reads a source's samples in order, without an index, for commands that visit each once."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from internvl_train.config import Source
from internvl_train.data.sources.files import announce_copies, list_files
from internvl_train.data.sources.rows import parse_row, root_of
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.skipped import SkippedRow, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import BadSample
from internvl_train.io.progress import progress
from internvl_train.io.urls import redacted
from internvl_train.wording import counted

T = TypeVar("T")


class ParsedRow(NamedTuple):
    file: str
    row: int
    fields: dict[str, Any]
    sample: Sample


def read_source(
    title: str, name: str, source: Source, cache: Path, convert: Callable[[ParsedRow], T], skipped: list[SkippedRow]
) -> Iterator[T]:
    """A row that is bad, or that `convert` finds bad, goes to `skipped`. Too many are refused, as in training."""
    files = list_files(name, source, cache)
    announce_copies(files, cache)
    layouts = [file.layout() for file in files]
    spans = [span for layout in layouts for span in layout.spans]
    most_rows, lost = sum(span.most_rows for span in spans), list[SkippedRow]()
    samples = media = bytes_done = 0
    all_bytes = sum(span.bytes for span in spans)
    with progress(f"{title} {name}", 100) as report:
        for file, layout in zip(files, layouts, strict=True):
            row, root = 0, root_of(source, file.url)
            for span in layout.spans:
                for number, record in enumerate(file.scan(layout.kind, span, may_spill=False), 1):
                    row += 1
                    if record is None:
                        continue
                    try:
                        sample = parse_row(record.row, source, root)
                        converted = convert(
                            ParsedRow(redacted(file.url), row, getattr(record.row, "fields", {}), sample)
                        )
                    except BadSample as error:
                        lost.append(SkippedRow(name, redacted(file.url), row, str(error)))
                        refuse_if_too_many(len(lost), most_rows, lost)
                        continue
                    samples, media = samples + 1, media + len(sample.media)
                    yield converted
                    # A span of Parquet knows its rows, and the others their bytes.
                    share = max(number / span.most_rows, (record.offset - span.start) / (span.stop - span.start))
                    report(int(100 * (bytes_done + share * span.bytes) / all_bytes), counted(samples, "sample"))
                bytes_done += span.bytes
        report(100, counted(samples, "sample"))
    refuse_if_too_many(len(lost), len(lost) + samples, lost)
    refuse_if_nothing_left(name, samples, media, lost)
    skipped += lost

"""Reads JSONL, which has one row on each line.

In comes the path or URL of a file. Out come `Row`s, each a line parsed as JSON but not yet understood. The next file
is `rows/formats.py`, which makes a `Sample` of each.

A file is read in two ways. To index it, `split` cuts it into byte ranges, called spans, which workers `scan` in
parallel to learn each row's offset and size. To train, `fetch` reads just one row by that offset and size.
"""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from internvl_train.data.sources.containers.record import (
    MAX_JSON_BYTES,
    MIB,
    Record,
    Span,
    json_record,
    json_span,
    oversized_record,
    span_bytes,
)
from internvl_train.io.storage import open_file, read_range


def split(url: str, size: int) -> list[Span]:
    """Cut the file into byte ranges, without reading it. A line belongs to the range that it starts in."""
    span_size = span_bytes(size)
    return [json_span(start, min(start + span_size, size)) for start in range(0, size, span_size)]


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    """Yield a record for each line that starts in the span. JSONL is read in place, so `spill` is not used.

    A blank line yields None, so that rows are numbered as an editor numbers them.
    """
    with open_file(url) as file:
        if span.start > 0:
            # Starting one byte early keeps a line that begins exactly where the span does.
            file.seek(span.start - 1)
            _skip_rest_of_line(file, span.stop)
        offset = file.tell()
        while offset < span.stop:
            line = file.readline(MAX_JSON_BYTES + 1)
            if not line:
                return
            if len(line) > MAX_JSON_BYTES:
                yield oversized_record(offset, MAX_JSON_BYTES)
                return  # The line ends beyond this span, as no span is that long.
            content = _strip(line)
            yield json_record(offset, len(line), content) if content else None
            offset += len(line)


def fetch(url: str, offset: int, size: int, spill: Path) -> Record:
    """Read the one line at this offset."""
    line = read_range(url, offset, offset + size, exact=True)
    return json_record(offset, size, _strip(line))


def _strip(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _skip_rest_of_line(file: BinaryIO, stop: int) -> None:
    """Move past the next line break, or give up at `stop`. The line may be huge, so it is read in pieces."""
    while file.tell() < stop:
        piece = file.readline(MIB)
        if not piece or piece.endswith(b"\n"):
            return

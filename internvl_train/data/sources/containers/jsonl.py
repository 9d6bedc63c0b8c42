"""JSONL: a row on each line. Spans are byte ranges, and a line belongs to the one that it starts in."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from internvl_train.data.sources.containers.record import (
    MAX_JSON_BYTES,
    MIN_JSON_BYTES,
    Record,
    Row,
    Span,
    json_record,
    parse_json,
    span_bytes,
    too_large,
)
from internvl_train.io.storage import open_file, read_range


def split(url: str, size: int) -> list[Span]:
    step = span_bytes(size)
    lengths = {start: min(step, size - start) for start in range(0, size, step)}
    return [Span(start, start + length, length, length // MIN_JSON_BYTES + 1) for start, length in lengths.items()]


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    """A blank line is None, so that rows are numbered as an editor numbers them."""
    with open_file(url) as file:
        if span.start:
            file.seek(span.start - 1)
            _pass_line(file, span.stop)
        offset = file.tell()
        while offset < span.stop and (line := file.readline(MAX_JSON_BYTES + 1)):
            if len(line) > MAX_JSON_BYTES:
                yield too_large(offset, MAX_JSON_BYTES)
                return  # The line ends beyond this span, as no span is that long.
            content = line.removeprefix(codecs.BOM_UTF8).strip()
            yield json_record(offset, len(line), content) if content else None
            offset += len(line)


def _pass_line(file: BinaryIO, stop: int) -> None:
    while file.tell() < stop and (piece := file.readline(2**20)) and not piece.endswith(b"\n"):
        pass


def fetch(url: str, offset: int, size: int, spill: Path) -> Row:
    return Row(parse_json(read_range(url, offset, offset + size).removeprefix(codecs.BOM_UTF8).strip()))

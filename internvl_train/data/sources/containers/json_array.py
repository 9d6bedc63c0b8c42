"""One JSON array of rows, streamed. Spans are byte ranges that start at a row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from internvl_train.data.sources.containers.jsonl import fetch
from internvl_train.data.sources.containers.record import (
    MAX_JSON_BYTES,
    MIN_JSON_BYTES,
    Record,
    Span,
    json_record,
    span_bytes,
)
from internvl_train.errors import DamagedFile
from internvl_train.io.storage import open_file

__all__ = ["fetch", "scan", "split"]

_BLOCK_BYTES = 2**20
_BEFORE_ROW = re.compile(r"[ \t\r\n]*")
_AFTER_ROW = re.compile(r"[ \t\r\n]*(,|(?=\]))")
# Lenient, so that a row with a raw line break is one bad row and not the end of the file.
_DECODER = json.JSONDecoder(strict=False)


def _rows(file: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Each row's offset and text, from `start` to the end of the array."""
    file.seek(start)
    # In Latin-1 a character is a byte, so the decoder's positions are the file's.
    text, at, row = "", 0, 1
    while True:
        at = _BEFORE_ROW.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]", at):
            if text[at + 1 :].strip() or file.read(_BLOCK_BYTES).strip():
                raise DamagedFile(f"more follows the array that ends at byte {start + at:,}. Keep one array in a file")
            return
        try:
            end = _DECODER.raw_decode(text, at)[1]
            separator, problem = _AFTER_ROW.match(text, end), "no `,` or `]` follows it"
        except (ValueError, RecursionError) as error:
            separator, problem = None, getattr(error, "msg", str(error))
        if separator:
            yield start + at, text[at:end].encode("latin-1")
            at, row = separator.end(), row + 1
            continue
        unread = len(text) - at
        block = file.read(max(_BLOCK_BYTES, unread)) if unread <= MAX_JSON_BYTES else b""
        if not block:
            raise DamagedFile(
                f"row {row:,}, from byte {start + at:,}, is cut short, over {MAX_JSON_BYTES >> 20} MiB or not valid "
                f"JSON ({problem}). The rows after it cannot be found until it is repaired"
            )
        text, start, at = text[at:] + block.decode("latin-1"), start + at, 0


def split(url: str, size: int) -> list[Span]:
    with open_file(url) as file:
        starts = [file.read(_BLOCK_BYTES).index(b"[") + 1]
        for offset, _ in _rows(file, starts[0]):
            if offset - starts[-1] >= span_bytes(size):
                starts.append(offset)
    bounds = zip(starts, [*starts[1:], size], strict=True)
    return [Span(start, stop, stop - start, (stop - start) // MIN_JSON_BYTES + 1) for start, stop in bounds]


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    with open_file(url) as file:
        for offset, content in _rows(file, span.start):
            if offset >= span.stop:
                return
            yield json_record(offset, len(content), content)

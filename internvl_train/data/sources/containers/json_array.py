"""Reads a file that is one JSON array of rows, without loading it whole. Spans are byte ranges that start at a row."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from internvl_train.data.sources.containers.jsonl import fetch
from internvl_train.data.sources.containers.record import (
    MAX_JSON_BYTES,
    MIB,
    Record,
    Span,
    json_record,
    json_span,
    span_bytes,
)
from internvl_train.errors import DamagedFile
from internvl_train.io.storage import open_file

# Once a row's offset and size are known, it is fetched just as a line of JSONL is.
__all__ = ["fetch", "scan", "split"]

_BLOCK_BYTES = MIB
_WHITESPACE = re.compile(r"[ \t\r\n]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*(,|(?=\]))")
# It is lenient, so that a row with a raw line break is one bad row and not the end of the file.
_DECODER = json.JSONDecoder(strict=False)


def split(url: str, size: int) -> list[Span]:
    """Cut the file into byte ranges. Finding where rows start takes one pass over it."""
    span_size = span_bytes(size)
    with open_file(url) as file:
        after_bracket = file.read(_BLOCK_BYTES).index(b"[") + 1
        starts = [after_bracket]
        for offset, _ in _stream_rows(file, after_bracket):
            if offset - starts[-1] >= span_size:
                starts.append(offset)
    return [json_span(start, stop) for start, stop in pairwise([*starts, size])]


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    with open_file(url) as file:
        for offset, content in _stream_rows(file, span.start):
            if offset >= span.stop:
                return
            yield json_record(offset, len(content), content)


def _stream_rows(file: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield each row's offset and bytes, from `start` to the end of the array."""
    file.seek(start)
    # The buffer is decoded as Latin-1, in which a character is a byte, so the decoder's positions are the file's.
    buffer = ""
    buffer_offset = start
    position = 0
    row_number = 1
    while True:
        position = _WHITESPACE.match(buffer, position).end()  # type: ignore[union-attr]
        offset = buffer_offset + position
        if buffer.startswith("]", position):
            if buffer[position + 1 :].strip() or file.read(_BLOCK_BYTES).strip():
                raise DamagedFile(f"more follows the array that ends at byte {offset:,}. Keep one array in a file")
            return

        try:
            _, row_end = _DECODER.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", str(error))
        else:
            if separator := _SEPARATOR.match(buffer, row_end):
                yield offset, buffer[position:row_end].encode("latin-1")
                position = separator.end()
                row_number += 1
                continue
            problem = "no `,` or `]` follows it"

        # The row may go on beyond the buffer. Doubling what is buffered keeps a long row from taking quadratic time.
        unparsed_bytes = len(buffer) - position
        block = file.read(max(_BLOCK_BYTES, unparsed_bytes)) if unparsed_bytes <= MAX_JSON_BYTES else b""
        if not block:
            raise DamagedFile(
                f"row {row_number:,}, from byte {offset:,}, is cut short, over {MAX_JSON_BYTES // MIB} MiB or not "
                f"valid JSON ({problem}). The rows after it cannot be found until it is repaired"
            )
        buffer = buffer[position:] + block.decode("latin-1")
        buffer_offset = offset
        position = 0

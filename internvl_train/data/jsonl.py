"""Reads the rows of a JSONL file, in order or by position."""

import codecs
import hashlib
from collections.abc import Iterator
from pathlib import Path

from internvl_train.data.sample import Sample, parse_row
from internvl_train.errors import UserError

MAX_ROW_BYTES = 64 * 2**20


def digest_and_lines(path: Path) -> tuple[str, int]:
    """The SHA-256 of the file and its number of lines, from one pass."""
    digest, lines, last = hashlib.sha256(), 0, b"\n"
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            lines += block.count(b"\n")
            last = block
    return digest.hexdigest(), lines + (not last.endswith(b"\n"))


def read_rows(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Yields `(row, offset, line)` for each line that is not blank. `row` is the line number, from 1."""
    with path.open("rb") as file:
        offset = 0
        for row, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            content = line.removeprefix(codecs.BOM_UTF8).strip()
            if row == 1 and content.startswith(b"["):
                raise UserError(f"{path}: a JSON array, not JSONL. Convert it with: jq -c '.[]' IN.json > OUT.jsonl")
            if len(line) > MAX_ROW_BYTES:
                raise UserError(f"{path}, row {row}: over {MAX_ROW_BYTES >> 20} MiB. Write one sample on each line.")
            if content:
                yield row, offset, line
            offset += len(line)


def read_sample(path: Path, offset: int) -> Sample:
    with path.open("rb") as file:
        file.seek(offset)
        return parse_row(file.readline(MAX_ROW_BYTES))

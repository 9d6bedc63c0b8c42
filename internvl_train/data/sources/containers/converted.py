"""Writes and reads the JSONL that a table, a COCO file or a folder of images is converted to.

A line is a row, or blank, or a JSON string with the reason why that row is bad. So lines keep the rows' numbers.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from internvl_train.data.sources.containers import jsonl
from internvl_train.data.sources.containers.jsonl import fetch, split
from internvl_train.data.sources.containers.record import Record, Row, Span
from internvl_train.errors import BadSample, RowFault

__all__ = ["ConvertedRow", "fetch", "scan", "split", "write"]

ConvertedRow = dict[str, Any] | str | None


def write(rows: Iterable[ConvertedRow], file: BinaryIO) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for row in rows:
        # A file's name may hold bytes that are not UTF-8, which Python keeps as lone surrogates.
        file.write(b"\n" if row is None else encode(row).encode(errors="backslashreplace") + b"\n")


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    for record in jsonl.scan(url, span, spill):
        if record and isinstance(record.row, Row) and isinstance(record.row.fields, str):
            yield record._replace(row=BadSample(record.row.fields, RowFault.MISMATCHED))
        else:
            yield record

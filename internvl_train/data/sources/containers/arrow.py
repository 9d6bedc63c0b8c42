"""Reads an Arrow file in place, as `save_to_disk` of the `datasets` library writes it.

The file is a schema, followed by batches of rows. Spans are byte ranges that start at a batch. A record's `offset` is
where its batch starts, and its `size` is its index in the batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from internvl_train.data.sources.containers.arrow_rows import BatchReader, fetch_record, plain_batch, reporting_damage
from internvl_train.data.sources.containers.record import Record, Span, span_bytes
from internvl_train.errors import DamagedFile

# Arrow's format for files is that for streams, after these bytes.
FILE_MAGIC = b"ARROW1\0\0"


def split(url: str, size: int) -> list[Span]:
    spans: list[Span] = []
    with _open_arrow(url) as (file, schema):
        for start, batch in _batches(file, schema, size):
            rows = len(batch)
            if spans and spans[-1].bytes < span_bytes(size):
                small_span = spans.pop()
                start = small_span.start
                rows += small_span.max_rows
            if rows:
                spans.append(Span(start, file.tell(), file.tell() - start, rows))
    return spans


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    with _open_arrow(url) as (file, schema):
        file.seek(span.start)
        for offset, batch in _batches(file, schema, span.stop):
            batch.validate(full=True)  # Offsets in a damaged batch could point outside the file.
            yield from BatchReader(plain_batch(batch)).records(offset)


def fetch(url: str, offset: int, size: int, spill: Path) -> Record:
    with _open_arrow(url) as (file, schema):
        file.seek(offset)
        batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), schema)
        return fetch_record(batch, offset, index=size)


@contextmanager
def _open_arrow(path: str) -> Iterator[tuple[pa.MemoryMappedFile, pa.Schema]]:
    """Yield the file, at its first batch, and its schema."""
    with pa.memory_map(path) as file:
        if file.read(len(FILE_MAGIC)) != FILE_MAGIC:
            file.seek(0)
        with reporting_damage():
            yield file, pa.ipc.read_schema(pa.ipc.read_message(file))


def _batches(file: pa.MemoryMappedFile, schema: pa.Schema, stop: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each batch that starts before `stop`, with its offset. No data is copied."""
    while (offset := file.tell()) < stop:
        try:
            message = pa.ipc.read_message(file)
        except EOFError:  # This is the mark after the last batch.
            return
        if message.type != "record batch":
            raise DamagedFile("it has dictionary-encoded columns. Save it as Parquet")
        yield offset, pa.ipc.read_record_batch(message, schema)

"""Reads Parquet. Spans are ranges of rows: whole row groups, or parts of a very long one.

One row cannot be read without unpacking its group. So a span is spilled to the cache as an Arrow file, which can be
memory-mapped. A record's `offset` is the number of its batch in that file, and its `size` is its index in the batch.
"""

import json
import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from internvl_train.data.sources.containers.record import (
    MAX_ROW_BYTES,
    MIB,
    Record,
    Row,
    Span,
    checksum_substitute,
    oversized_record,
    span_bytes,
)
from internvl_train.errors import BadSample, DamagedFile
from internvl_train.io.atomic import atomic_file
from internvl_train.io.storage import open_file

ROWS_PER_PART = 25_000
# Each part unpacks its row group up to its own end, so there must be few of them.
_MAX_PARTS_PER_GROUP = 32
_READ_BUFFER_BYTES = 4 * MIB
_BATCH_BYTES = 8 * MIB
_MAX_BATCH_ROWS = 1024
_ROWS_FOR_SIZE_ESTIMATE = 16


def split(url: str, size: int) -> list[Span]:
    """Cut the file into ranges of rows. Small row groups are joined, and long ones are cut into parts."""
    with _open_parquet(url) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        first_batch = next(file.iter_batches(_ROWS_FOR_SIZE_ESTIMATE, use_threads=False), None)
    # A group's stated size counts a value once, however many rows repeat it.
    row_bytes = first_batch.nbytes // len(first_batch) if first_batch else 0
    group_sizes = [max(group.total_byte_size, row_bytes * group.num_rows) for group in groups]
    span_size = span_bytes(sum(group_sizes))

    spans: list[Span] = []
    group_start = 0
    for group, group_size in zip(groups, group_sizes, strict=True):
        parts = min(_MAX_PARTS_PER_GROUP, math.ceil(group.num_rows / ROWS_PER_PART))
        for part in range(parts):
            start = group_start + group.num_rows * part // parts
            stop = group_start + group.num_rows * (part + 1) // parts
            unpacked_bytes = math.ceil(group_size / parts)
            if part == 0 and spans and spans[-1].bytes < span_size:
                small_span = spans.pop()
                start = small_span.start
                unpacked_bytes += small_span.bytes
            spans.append(Span(start, stop, unpacked_bytes, stop - start, spill_bytes=unpacked_bytes))
        group_start += group.num_rows
    return spans


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    # Training needs no dates or times. A caller that does not spill may copy the rows, and so gets them too.
    batches = _spilled_batches(url, span, spill) if spill else _read_batches(url, span, with_times=True)
    for batch_number, batch in enumerate(batches):
        may_have_oversized_row = batch.nbytes > MAX_ROW_BYTES
        for index in range(len(batch)):
            if may_have_oversized_row and batch.slice(index, 1).nbytes > MAX_ROW_BYTES:
                yield oversized_record(batch_number, MAX_ROW_BYTES)
                continue
            try:
                row = _read_row(batch, index)
            except BadSample as error:
                yield Record(batch_number, index, error)
            else:
                checksum = zlib.crc32(json.dumps(row.fields, default=checksum_substitute).encode())
                yield Record(batch_number, index, row, checksum)


def fetch(url: str, offset: int, size: int, spill: Path) -> Row:
    with pa.memory_map(str(spill)) as file:
        batch = pa.ipc.open_file(file).get_batch(offset)
        return _read_row(batch, index=size)


@contextmanager
def _open_parquet(url: str) -> Iterator[pq.ParquetFile]:
    with open_file(url) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # The fault is the system's, and not in the file.
                raise
            raise DamagedFile(f"it is cut short or damaged ({str(error).strip()}). Fetch it again") from None


def _read_batches(url: str, span: Span, with_times: bool = False) -> Iterator[pa.RecordBatch]:
    """Yield the span's rows in batches. Columns of dates and times are left out, unless `with_times` is set."""
    with _open_parquet(url) as file:
        group_ends = list(accumulate(file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)))
        first_group = bisect_right(group_ends, span.start)
        last_group = bisect_left(group_ends, span.stop)
        columns = [field.name for field in file.schema_arrow if with_times or not pa.types.is_temporal(field.type)]
        rows_that_fit = _BATCH_BYTES * span.max_rows // max(1, span.bytes)
        batch_rows = min(_MAX_BATCH_ROWS, max(1, rows_that_fit))

        next_row = group_ends[first_group - 1] if first_group else 0
        for batch in file.iter_batches(batch_rows, range(first_group, last_group + 1), columns, use_threads=False):
            in_span = batch[max(0, span.start - next_row) : span.stop - next_row]
            next_row += len(batch)
            if len(in_span):
                yield pa.record_batch([_plain_column(column) for column in in_span], in_span.schema.names)
            if next_row >= span.stop:
                return


def _plain_column(column: pa.Array) -> pa.Array:
    """Return the column without dictionary encoding, and with dates and times as text."""
    # An Arrow file holds one dictionary for a column, and each row group has its own.
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    # Not every time converts to Python's.
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    return column


def _spilled_batches(url: str, span: Span, spill: Path) -> Iterator[pa.RecordBatch]:
    """Yield the batches of the span's Arrow file, and write that file first if it is missing."""
    if not spill.exists():
        batches = _read_batches(url, span)
        first_batch = next(batches)
        with atomic_file(spill) as file, pa.ipc.new_file(file, first_batch.schema) as writer:
            writer.write_batch(first_batch)
            for batch in batches:
                writer.write_batch(batch)
    with pa.OSFile(str(spill)) as file:
        reader = pa.ipc.open_file(file)
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number)


def _read_row(batch: pa.RecordBatch, index: int) -> Row:
    try:
        return Row(batch.slice(index, 1).to_pylist()[0])
    except (ValueError, OverflowError) as error:
        raise BadSample(f"a value cannot be read: {error}") from None

"""Reads Parquet. Spans are ranges of rows: whole row groups, or parts of a very long one.

One row cannot be read without unpacking its group. So a span is spilled to the cache as an Arrow file, which can be
memory-mapped. A record's `offset` is the number of its batch in that file, and its `size` is its index in the batch.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from internvl_train.data.sources.containers.arrow_rows import BatchReader, fetch_record, plain_batch, reporting_damage
from internvl_train.data.sources.containers.record import (
    MIB,
    Record,
    Span,
    span_bytes,
)
from internvl_train.io.seals import has_seal, sealed_file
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
    batches = _spilled_batches(url, span, spill) if spill else _read_batches(url, span)
    for batch_number, batch in enumerate(batches):
        yield from BatchReader(batch).records(batch_number)


def fetch(url: str, offset: int, size: int, spill: Path) -> Record:
    with pa.memory_map(str(spill)) as file, reporting_damage():
        return fetch_record(pa.ipc.open_file(file).get_batch(offset), offset, index=size)


@contextmanager
def _open_parquet(url: str) -> Iterator[pq.ParquetFile]:
    with open_file(url) as file, reporting_damage():
        yield pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)


def _read_batches(url: str, span: Span) -> Iterator[pa.RecordBatch]:
    """Yield the span's rows in batches."""
    with _open_parquet(url) as file:
        group_ends = list(accumulate(file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)))
        first_group = bisect_right(group_ends, span.start)
        last_group = bisect_left(group_ends, span.stop)
        rows_that_fit = _BATCH_BYTES * span.max_rows // max(1, span.bytes)
        batch_rows = min(_MAX_BATCH_ROWS, max(1, rows_that_fit))

        next_row = group_ends[first_group - 1] if first_group else 0
        for batch in file.iter_batches(batch_rows, range(first_group, last_group + 1), use_threads=False):
            in_span = batch[max(0, span.start - next_row) : span.stop - next_row]
            next_row += len(batch)
            if len(in_span):
                yield plain_batch(in_span)
            if next_row >= span.stop:
                return


def _spilled_batches(url: str, span: Span, spill: Path) -> Iterator[pa.RecordBatch]:
    """Yield the batches of the span's Arrow file, and write that file first if it is missing."""
    if not has_seal(spill):
        batches = _read_batches(url, span)
        first_batch = next(batches)
        with sealed_file(spill) as file, pa.ipc.new_file(file, first_batch.schema) as writer:
            writer.write_batch(first_batch)
            for batch in batches:
                writer.write_batch(batch)
    with pa.OSFile(str(spill)) as file:
        reader = pa.ipc.open_file(file)
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number)

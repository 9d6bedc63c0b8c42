"""Parquet. Spans are ranges of rows: whole row groups, or parts of a very long one.

One row cannot be read without unpacking its group, so a span is spilled as an Arrow file, which can be mapped.
"""

import json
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
    Record,
    Row,
    Span,
    span_bytes,
    stand_in,
    too_large,
)
from internvl_train.errors import BadSample, DamagedFile
from internvl_train.io.atomic import atomic_file
from internvl_train.io.storage import open_file

ROWS_PER_PART = 25_000
_MAX_PARTS_OF_A_GROUP = 32
_BATCH_BYTES = 2**23
_MAX_BATCH_ROWS = 1024
_ROWS_FOR_AN_ESTIMATE = 16


@contextmanager
def _opened(url: str) -> Iterator[pq.ParquetFile]:
    with open_file(url) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DamagedFile(f"it is cut short or damaged ({str(error).strip()}). Fetch it again") from None


def split(url: str, size: int) -> list[Span]:
    with _opened(url) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        first = next(file.iter_batches(_ROWS_FOR_AN_ESTIMATE, use_threads=False), None)
    # The stated size counts a value once, however many rows repeat it.
    row_bytes = first.nbytes // len(first) if first else 0
    sizes = [max(group.total_byte_size, row_bytes * group.num_rows) for group in groups]
    step = span_bytes(sum(sizes))
    spans: list[Span] = []
    start = 0
    for group, group_bytes in zip(groups, sizes, strict=True):
        # Each part unpacks the group up to its own end, so there are few of them.
        parts = min(_MAX_PARTS_OF_A_GROUP, -(-group.num_rows // ROWS_PER_PART))
        for part in range(parts):
            stop, own_bytes = start + group.num_rows * (part + 1) // parts, -(-group_bytes // parts)
            last = spans.pop() if spans and part == 0 and spans[-1].bytes < step else None
            first_row = last.start if last else spans[-1].stop if spans else 0
            own_bytes += last.bytes if last else 0
            spans.append(Span(first_row, stop, own_bytes, stop - first_row, own_bytes))
        start += group.num_rows
    return spans


def _batches(url: str, span: Span, with_times: bool = False) -> Iterator[pa.RecordBatch]:
    with _opened(url) as file:
        ends = list(accumulate(file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)))
        groups = range(bisect_right(ends, span.start), bisect_left(ends, span.stop) + 1)
        position = ends[groups.start - 1] if groups.start else 0
        # Training needs no time, and not every one converts to Python's. A row that is copied keeps it as text.
        columns = [field.name for field in file.schema_arrow if with_times or not pa.types.is_temporal(field.type)]
        rows = min(_MAX_BATCH_ROWS, max(1, _BATCH_BYTES * span.most_rows // max(1, span.bytes)))
        for whole in file.iter_batches(rows, groups, columns, use_threads=False):
            batch = whole[max(0, span.start - position) : span.stop - position]
            position += len(whole)
            # An Arrow file holds one dictionary for a column, and each row group has its own.
            plain = [
                column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column for column in batch
            ]
            plain = [column.cast(pa.string()) if pa.types.is_temporal(column.type) else column for column in plain]
            if len(batch):
                yield pa.record_batch(plain, batch.schema.names)
            if position >= span.stop:
                return


def _spilled_batches(url: str, span: Span, spill: Path) -> Iterator[pa.RecordBatch]:
    if not spill.exists():
        batches = _batches(url, span)
        first = next(batches)
        with atomic_file(spill) as file, pa.ipc.new_file(file, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
    with pa.OSFile(str(spill)) as file:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _row(batch: pa.RecordBatch, number: int) -> Row:
    try:
        return Row(batch.slice(number, 1).to_pylist()[0])
    except (ValueError, OverflowError) as error:
        raise BadSample(f"a value cannot be read: {error}") from None


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    """A record's offset is its batch, and its size is its place in that batch."""
    for offset, batch in enumerate(
        _spilled_batches(url, span, spill) if spill else _batches(url, span, with_times=True)
    ):
        may_be_large = batch.nbytes > MAX_ROW_BYTES
        for number in range(len(batch)):
            if may_be_large and batch.slice(number, 1).nbytes > MAX_ROW_BYTES:
                yield too_large(offset, MAX_ROW_BYTES)
                continue
            try:
                row = _row(batch, number)
            except BadSample as error:
                yield Record(offset, number, error)
            else:
                yield Record(offset, number, row, zlib.crc32(json.dumps(row.fields, default=stand_in).encode()))


def fetch(url: str, offset: int, size: int, spill: Path) -> Row:
    with pa.memory_map(str(spill)) as file:
        return _row(pa.ipc.open_file(file).get_batch(offset), size)

"""Walks through the rows of one span of a file, and parses each into a `Sample`.

Indexing, curation, `eval` and `shard` all read this way, so they agree on each row's number and on which rows are bad.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from internvl_train.config import Source
from internvl_train.data.sources.containers import CONVERTED, Record, Span
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows import Answers, parse_row
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.sample import Sample
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import FILE_FAULTS, BadSample
from internvl_train.io.urls import is_remote

T = TypeVar("T")

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**22

_NumberedRecord = tuple[int, Record | None]


class ParsedRow(NamedTuple):
    """A parsed row has its number in the file, and its sample."""

    number: int
    sample: Sample


@dataclass(slots=True)
class ScannedRow(Generic[T]):
    """A scanned row says what became of one row, good or bad."""

    number: int
    record: Record
    # This is None if the row could not be parsed.
    sample: Sample | None
    # This is what the caller's function returned, or why the row cannot be used.
    result: T | BadSample

    @property
    def names_outside_files(self) -> bool:
        """Return whether what became of the row depends on a file that is not stored in it."""
        if self.sample is None:
            # Parsing needs a file too, where boxes are scaled by the size of their image.
            return isinstance(self.result, BadSample) and self.result.kind in FILE_FAULTS
        return any(file.content is None for file in self.sample.files)


def scan_rows(
    source: Source,
    file: SourceFile,
    container_kind: str,
    span: Span,
    process: Callable[[ParsedRow], T],
    *,
    first_number: int = 1,
    answers: Answers = Answers.TO_LEARN,
    may_spill: bool = False,
    may_use_threads: bool = False,
    tally: FieldTally | None = None,
) -> Iterator[ScannedRow[T] | None]:
    """Parse each row, and call `process` on it, which may raise `BadSample`. A blank line yields None.

    With `may_spill`, the container may copy the span into the cache, so that single rows can be fetched later.
    With `may_use_threads`, rows whose images are on a server are processed many at a time, as are those
    whose motion is measured.
    `tally` collects what the rows show about their fields.
    """
    root = root_of(source, file.url)

    def parse(number: int, record: Record | None) -> ScannedRow[None] | None:
        if record is None:
            return None
        if isinstance(record.row, BadSample):
            return ScannedRow(number, record, None, record.row)
        try:
            return ScannedRow(number, record, parse_row(record.row, source, root, answers, tally), None)
        except BadSample as error:
            return ScannedRow(number, record, None, error)

    def finish(row: ScannedRow[Any] | None) -> ScannedRow[T] | None:
        if row and row.sample:
            try:
                row.result = process(ParsedRow(row.number, row.sample))
            except BadSample as error:
                row.result = error
        return row

    waits_on_network = may_use_threads and is_remote(root) and container_kind in ("jsonl", "json_array", CONVERTED)
    # Measuring motion decodes each video whole, which leaves the GIL free.
    decodes_videos = may_use_threads and source.frame_sampling == "motion"
    records = enumerate(file.scan(container_kind, span, may_spill), first_number)
    for batch in _in_batches(records):
        if waits_on_network:
            yield from map_in_threads(lambda numbered_record: finish(parse(*numbered_record)), batch)
        elif decodes_videos:
            yield from map_in_threads(finish, [parse(number, record) for number, record in batch])
        else:
            # One kind of work at a time stays in the processor's caches.
            yield from map(finish, [parse(number, record) for number, record in batch])


def _in_batches(records: Iterator[_NumberedRecord]) -> Iterator[list[_NumberedRecord]]:
    """Group the records, so that a batch has few of them if they hold large images or videos."""
    batch = []
    batch_bytes = 0
    for number, record in records:
        batch.append((number, record))
        batch_bytes += record.held_bytes if record else 0
        if len(batch) == _ROWS_AT_ONCE or batch_bytes >= _BYTES_AT_ONCE:
            yield batch
            batch = []
            batch_bytes = 0
    yield batch

"""Walks through the rows of one span of a file, and parses each into a `Sample`.

Indexing, curation, `eval` and `shard` all read this way, so they agree on each row's number and on which rows are bad.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from internvl_train.config import Source
from internvl_train.data.sources.containers import CONVERTED, Record, Span
from internvl_train.data.sources.files import SourceFile
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows import Answers, parse_row
from internvl_train.data.sources.rows.fields import FieldTally
from internvl_train.data.sources.sample import Sample
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import FILE_FAULTS, BadSample
from internvl_train.io.urls import is_remote

T = TypeVar("T")

_REMOTE_ROWS_AT_ONCE = 256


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
    def lacks_file_for_parsing(self) -> bool:
        """Return whether the row could not be parsed for want of a file, as when its boxes need its image's size."""
        return self.sample is None and isinstance(self.result, BadSample) and self.result.kind in FILE_FAULTS

    @property
    def names_outside_files(self) -> bool:
        """Return whether what became of the row depends on a file that is not stored in it."""
        if self.sample is None:
            return self.lacks_file_for_parsing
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
    With `may_use_threads`, rows whose images are on a server are processed many at a time.
    `tally` collects what the rows show about their fields.
    """
    root = root_of(source, file.url)

    def scan_row(numbered_record: tuple[int, Record | None]) -> ScannedRow[T] | None:
        number, record = numbered_record
        if record is None:
            return None
        if isinstance(record.row, BadSample):
            return ScannedRow(number, record, None, record.row)
        sample = None
        try:
            sample = parse_row(record.row, source, root, answers, tally)
            result = process(ParsedRow(number, sample))
        except BadSample as error:
            return ScannedRow(number, record, sample, error)
        return ScannedRow(number, record, sample, result)

    records = enumerate(file.scan(container_kind, span, may_spill), first_number)
    # Other containers hold their images, and a batch of their rows could fill the memory.
    waits_on_network = is_remote(root) and container_kind in ("jsonl", "json_array", CONVERTED)
    if may_use_threads and waits_on_network:
        while batch := list(islice(records, _REMOTE_ROWS_AT_ONCE)):
            yield from map_in_threads(scan_row, batch)
    else:
        yield from map(scan_row, records)

"""Defines what every container gives: the spans of a file, the records in a span, and the row in a record."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from internvl_train.errors import BadSample, RowFault

MIB = 2**20
# This limits a row's text.
MAX_JSON_BYTES = 64 * MIB
# This limits a row together with the images and videos that are stored in it.
MAX_ROW_BYTES = 1024 * MIB
# No usable row is shorter.
_MIN_JSON_BYTES = 24

_SPANS_PER_FILE = 64
_MIN_SPAN_BYTES = MIB // 4
_MAX_SPAN_BYTES = 16 * MIB


class Span(NamedTuple):
    """A span is a part of a file that can be read without the others. The cache stores its fields in this order."""

    # These two count rows in Parquet, and bytes in the other containers.
    start: int
    stop: int
    bytes: int
    # This is an upper bound, known without reading the span.
    max_rows: int
    # Scanning the span takes this much space in the cache.
    spill_bytes: int = 0


class Row(NamedTuple):
    """A row is one sample's data as the file has it, before its format is known."""

    # This is a dict in a good row, but may be any JSON value.
    fields: Any
    # In a tar, these are the contents of the row's files, by name.
    members: Mapping[str, bytes] = {}
    # A container that decodes some values keeps here what the file holds.
    undecoded_fields: Any = None

    @property
    def stored_fields(self) -> Any:
        """Return the fields by which runs and review decisions know the row."""
        return self.undecoded_fields or self.fields


class Record(NamedTuple):
    """A record is a row, or the reason why it cannot be read, together with where it is in its file."""

    # The container's `fetch` finds the row again by these two.
    offset: int
    size: int
    row: Row | BadSample
    # A run recognises its data by the checksums, so a change to what they cover is a new run format.
    checksum: int = 0
    # The row takes about this much memory.
    held_bytes: int = 0


def span_bytes(file_bytes: int) -> int:
    """Return a span size that gives enough spans for all cores, and little to repeat after a stop."""
    return min(_MAX_SPAN_BYTES, max(_MIN_SPAN_BYTES, file_bytes // _SPANS_PER_FILE))


def json_span(start: int, stop: int) -> Span:
    """Return the span for a byte range of JSON rows."""
    size = stop - start
    return Span(start, stop, size, size // _MIN_JSON_BYTES + 1)


def parse_json(content: bytes | str) -> Any:
    """Parse JSON, or raise `BadSample`."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"not valid JSON in UTF-8: {error}", RowFault.INVALID_JSON) from None


def json_record(offset: int, size: int, content: bytes) -> Record:
    checksum = zlib.crc32(content)
    try:
        return Record(offset, size, Row(parse_json(content)), checksum, size)
    except BadSample as error:
        return Record(offset, size, error, checksum)


def oversized_record(offset: int, limit_bytes: int) -> Record:
    return Record(offset, 0, BadSample(f"the row is over {limit_bytes // MIB:,} MiB"))


def checksum_substitute(value: Any) -> int | str:
    """Return what a row's checksum covers in place of a value that JSON cannot hold.

    Stored runs and curation's decisions files both depend on the result.
    """
    return zlib.crc32(value) if isinstance(value, bytes) else str(value)


def member_extension(name: str) -> str:
    """Return all that follows the key in a tar member's name, in lower case: `0.jpg` for `set/KEY.0.JPG`."""
    base_name = name.rpartition("/")[2]
    return base_name.partition(".")[2].lower()

"""What every container gives: spans that can be read apart, and the records in them."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from internvl_train.errors import BadSample, RowFault

MAX_JSON_BYTES = 64 * 2**20
# With the images and videos that are stored in it.
MAX_ROW_BYTES = 2**30
# No usable row is shorter.
MIN_JSON_BYTES = 24


class Span(NamedTuple):
    """A part of a file, in the container's own units."""

    start: int
    stop: int
    bytes: int
    most_rows: int
    # The cache space that reading it takes.
    spill_bytes: int = 0


class Row(NamedTuple):
    fields: Any
    # The other files of a tar's sample, by name.
    members: Mapping[str, bytes] = {}


class Record(NamedTuple):
    # What the container's `fetch` needs to find the row again.
    offset: int
    size: int
    row: Row | BadSample
    # Runs are recognised by these, so a change to what they cover is a new run format.
    checksum: int = 0


def span_bytes(file_bytes: int) -> int:
    """Enough spans for all cores, and little to repeat after a stop."""
    return min(2**24, max(2**18, file_bytes // 64))


def parse_json(content: bytes | str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"not valid JSON in UTF-8: {error}", RowFault.INVALID_JSON) from None


def json_record(offset: int, size: int, content: bytes) -> Record:
    try:
        return Record(offset, size, Row(parse_json(content)), zlib.crc32(content))
    except BadSample as error:
        return Record(offset, size, error, zlib.crc32(content))


def too_large(offset: int, limit: int) -> Record:
    return Record(offset, 0, BadSample(f"the row is over {limit >> 20:,} MiB"))


def stand_in(value: Any) -> int | str:
    """In a row's checksum, for what JSON cannot hold. Stored runs and decisions files both depend on it."""
    return zlib.crc32(value) if isinstance(value, bytes) else str(value)

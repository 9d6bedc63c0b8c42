"""Makes rows of Arrow's record batches, for Parquet and Arrow files alike.

A column of JSON text is parsed, at any depth, and a class's number becomes its name.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from internvl_train.data.sources.containers.record import (
    MAX_ROW_BYTES,
    Record,
    Row,
    checksum_substitute,
    oversized_record,
)
from internvl_train.errors import BadSample, DamagedFile

Decoder = Callable[[Any], Any]

# A batch's schema lists under this key the columns of dates and times that were made text.
_TIME_COLUMNS = b"internvl_train.time_columns"
# Arrow gives each of these objects the keys of all the others, as nulls, which would then be taught.
_FREE_FORM_FIELDS = ("tools", "functions", "arguments")
_encode_for_checksum = json.JSONEncoder(default=checksum_substitute, check_circular=False).encode


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn what Arrow raises for a broken file into `DamagedFile`."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError) as error:
        if getattr(error, "errno", None):  # The fault is the system's, and not in the file.
            raise
        raise DamagedFile(f"it is cut short or damaged ({str(error).strip()}). Fetch it again") from None


def plain_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the batch without dictionary encoding, and with dates and times as text."""
    time_columns = [field.name for field in batch.schema if pa.types.is_temporal(field.type)]
    columns = []
    for column in batch.columns:
        # An Arrow file holds one dictionary for a column, and each of Parquet's row groups has its own.
        if isinstance(column, pa.DictionaryArray):
            column = column.dictionary_decode()
        # Not every time converts to Python's.
        columns.append(column.cast(pa.string()) if pa.types.is_temporal(column.type) else column)
    metadata = (batch.schema.metadata or {}) | {_TIME_COLUMNS: json.dumps(time_columns)}
    return pa.record_batch(columns, batch.schema.names, metadata=metadata)


def fetch_record(batch: pa.RecordBatch, offset: int, index: int) -> Record:
    """Return one row of a batch, which may have been damaged since it was scanned."""
    one_row = batch.slice(index, 1)
    if not len(one_row):
        raise DamagedFile("a row is missing")
    one_row.validate()
    # A batch from the cache is plain already.
    is_plain = _TIME_COLUMNS in (batch.schema.metadata or {})
    return BatchReader(one_row if is_plain else plain_batch(one_row)).record(0, offset)._replace(size=index)


class BatchReader:
    """Reads the rows of a batch that `plain_batch` has made."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._batch = batch
        metadata = batch.schema.metadata or {}
        self._time_columns = json.loads(metadata[_TIME_COLUMNS])
        self._decoders = dict(_class_decoders(metadata.get(b"huggingface")))
        for field in batch.schema:
            if pa.types.is_float32(field.type):  # Python would show 1.1 as 1.100000023841858.
                self._decoders[field.name] = lambda number: float(f"{number:.7g}")
            elif decoder := _decoder_for(field.type, drops_nulls=field.name in _FREE_FORM_FIELDS):
                self._decoders[field.name] = decoder

    def _row(self, index: int) -> Row:
        try:
            stored = self._batch.slice(index, 1).to_pylist()[0]
        except (ValueError, OverflowError) as error:
            raise BadSample(f"a value cannot be read: {error}") from None
        if not self._decoders:
            return Row(stored)
        return Row(_decode_fields(stored, self._decoders), undecoded_fields=stored)

    def records(self, offset: int) -> Iterator[Record]:
        """Yield a record for each row, with this `offset`, and with the row's index as its `size`."""
        batch_bytes = self._batch.nbytes
        may_have_oversized_row = batch_bytes > MAX_ROW_BYTES
        for index in range(len(self._batch)):
            if may_have_oversized_row and self._batch.slice(index, 1).nbytes > MAX_ROW_BYTES:
                yield oversized_record(offset, MAX_ROW_BYTES)
                continue
            yield self.record(index, offset, held_bytes=batch_bytes // len(self._batch))

    def record(self, index: int, offset: int, held_bytes: int = 0) -> Record:
        try:
            row = self._row(index)
        except BadSample as error:
            return Record(offset, index, error)
        return Record(offset, index, row, self._checksum_of(row), held_bytes)

    def _checksum_of(self, row: Row) -> int:
        """Cover what the run format does: the values as they are stored, without dates and times."""
        fields = row.stored_fields
        if self._time_columns:
            fields = {key: value for key, value in fields.items() if key not in self._time_columns}
        return zlib.crc32(_encode_for_checksum(fields).encode())


def _decode_fields(fields: dict[str, Any], decoders: dict[str, Decoder]) -> dict[str, Any]:
    return {
        key: decoders[key](value) if key in decoders and value is not None else value for key, value in fields.items()
    }


def _parse_json_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _decoder_for(data_type: pa.DataType, drops_nulls: bool) -> Decoder | None:
    """Return the function that decodes a value of this type that is not null, or None if it needs none."""
    if getattr(data_type, "extension_name", None) == "arrow.json":
        return _parse_json_text
    if pa.types.is_struct(data_type):
        candidates = {f.name: _decoder_for(f.type, drops_nulls or f.name in _FREE_FORM_FIELDS) for f in data_type}
        decoders = {name: decoder for name, decoder in candidates.items() if decoder}

        def decode_struct(fields: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in fields.items() if value is not None or not drops_nulls}
            return _decode_fields(kept, decoders)

        return decode_struct if decoders or drops_nulls else None
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(data_type):
        decode_item = _decoder_for(data_type.value_type, drops_nulls)
        if decode_item:
            return lambda items: [None if item is None else decode_item(item) for item in items]
    return None


# Training makes a reader for each row that it fetches, and a data set may have thousands of classes.
@lru_cache(maxsize=64)
def _class_decoders(hub_metadata: bytes | None) -> dict[str, Decoder]:
    """Return a decoder for each `ClassLabel` column of a file that the `datasets` library wrote."""
    if not hub_metadata or b"ClassLabel" not in hub_metadata:
        return {}
    decoders: dict[str, Decoder] = {}
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        for column, feature in json.loads(hub_metadata)["info"]["features"].items():
            # A list of classes is written as `[FEATURE]`, or as a feature that has a `feature`.
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if item.get("_type") == "ClassLabel":
                decoders[column] = partial(_name_classes, dict(enumerate(item["names"])))
    return decoders


def _name_classes(names: dict[int, str], numbers: Any) -> Any:
    """Return the name of a class, or the names of a list of them. A row without a class has -1, and gets None."""
    return [names.get(number) for number in numbers] if isinstance(numbers, list) else names.get(numbers)

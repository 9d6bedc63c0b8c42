"""Takes checksums of a few of a source's image and video files, which the checksums of its rows do not cover."""

import zlib
from collections.abc import Iterable
from functools import partial

from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.tables import evenly_spaced
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample
from internvl_train.io.storage import read_range

# Runs store these checksums, so a change to what they cover is a new run format.
_ROWS_TO_CHECK = 32
_BYTES_TO_CHECK = 2**16


def media_checksums(index: SourceIndex, rows: Iterable[int] | None = None) -> dict[str, int]:
    """Return, by row number, a checksum of the start of the row's first file outside the container.

    A row is left out if it has no such file that can be read. By default the rows are spread evenly over the source.
    """
    if rows is None:
        rows = evenly_spaced(index.samples, _ROWS_TO_CHECK)["row"].tolist() if index.has_outside_files else []
    rows = list(rows)
    checksums = map_in_threads(partial(_first_file_checksum, index), rows)
    return {str(row): checksum for row, checksum in zip(rows, checksums, strict=True) if checksum is not None}


def _first_file_checksum(index: SourceIndex, row: int) -> int | None:
    try:
        outside_files = [file for file in index.read(row).files if file.content is None]
        if not outside_files:
            return None
        return zlib.crc32(read_range(outside_files[0].name, 0, _BYTES_TO_CHECK))
    except (BadSample, OSError):
        return None

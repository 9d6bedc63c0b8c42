"""Checksums of a few of a source's image and video files, which its rows' own checksums do not cover."""

import zlib
from collections.abc import Iterable

from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.tables import evenly_spaced
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample
from internvl_train.io.storage import read_range

# Runs store these checksums: a change to what they cover is a new run format.
_ROWS = 32
_BYTES = 2**16


def media_checksums(index: SourceIndex, rows: Iterable[int] | None = None) -> dict[str, int]:
    """Of the start of each row's first file, by row, where that can be read. By default the rows are an even spread."""

    def checksum(row: int) -> int | None:
        try:
            outside = [file for file in index.read(row).files if file.content is None]
            return zlib.crc32(read_range(outside[0].name, 0, _BYTES)) if outside else None
        except (BadSample, OSError):
            return None

    if rows is None:
        rows = evenly_spaced(index.samples, _ROWS)["row"].tolist() if index.has_outside_files else []
    rows = list(rows)
    return {str(row): own for row, own in zip(rows, map_in_threads(checksum, rows), strict=True) if own is not None}

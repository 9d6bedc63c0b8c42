"""Checksums of a few of a source's image and video files, which its rows' own checksums do not cover."""

import zlib
from collections.abc import Iterable

from internvl_train.data.index import Index
from internvl_train.data.parallel import in_threads
from internvl_train.data.storage import read_range
from internvl_train.data.tables import spread
from internvl_train.errors import BadSample

# Runs store these checksums: a change to what they cover is a new run format.
_ROWS = 32
_BYTES = 2**16


def picture_checksums(index: Index, rows: Iterable[int] | None = None) -> dict[str, int]:
    """Of the start of each row's first file, by row, where that can be read. By default the rows are an even spread."""

    def checksum(row: int) -> int | None:
        try:
            outside = [file for file in index.read(row).files if file.content is None]
            return zlib.crc32(read_range(outside[0].name, 0, _BYTES)) if outside else None
        except (BadSample, OSError):
            return None

    if rows is None:
        rows = spread(index.samples, _ROWS)["row"].tolist() if index.has_outside_files else []
    rows = list(rows)
    return {str(row): own for row, own in zip(rows, in_threads(checksum, rows), strict=True) if own is not None}

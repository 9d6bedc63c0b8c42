"""A run stores a checksum of each row's image and video files, so that it cannot resume on other pictures."""

import zlib
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from internvl_train.data.index.entry_table import SAMPLES_PER_BLOCK, EntryTable
from internvl_train.data.index.media_checksums import NO_FILES
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample, UserError
from internvl_train.io.seals import read_checked, write_checked
from internvl_train.io.storage import read_range, refuse_if_disk_fault
from internvl_train.wording import counted

_CHECKSUM = np.dtype("<u4")
_BYTES_CHECKED_BY_FORMAT_2 = 2**16


def store_media_checksums(folder: Path, plan: Plan, sources: list[EntryTable]) -> None:
    """Store the checksums of each source that names files, unless the run has them."""
    for source in sources:
        path = _path_of(folder, plan, source)
        if source.index.has_outside_files and not path.exists():
            write_checked(path, _checksums_by_row(source.index).tobytes())


def refuse_changed_media(folder: Path, plan: Plan, sources: list[EntryTable]) -> None:
    """Refuse to go on if any row's files differ from the run's.

    A file that is gone is left to the loader, which skips its row as it would have without the stop.
    """
    for source in sources:
        path = _path_of(folder, plan, source)
        if not path.exists():
            continue
        content = read_checked(path)
        if content is None:
            raise UserError(f"{path}: damaged. Restore it, or remove it if the images and videos have not changed.")
        stored = np.frombuffer(content, _CHECKSUM)
        current = _checksums_by_row(source.index)[: len(stored)]
        stored = stored[: len(current)]
        changed_rows = np.flatnonzero((stored != current) & (stored != NO_FILES) & (current != NO_FILES))
        if len(changed_rows):
            raise _changed_error(folder, source, int(changed_rows[0]), others=len(changed_rows) - 1)


def refuse_changed_media_of_format_2(
    folder: Path, stored: dict[str, dict[str, int]], sources: list[EntryTable]
) -> None:
    """Do the same for a run of format 2. It has, by source, a checksum of the start of one file of a few rows."""
    for source in sources:
        expected = stored.get(source.name, {})
        checksums = map_in_threads(partial(_checksum_of_format_2, source.index), list(map(int, expected)))
        for row, checksum in zip(expected, checksums, strict=True):
            if checksum not in (None, expected[row]):
                raise _changed_error(folder, source, int(row), others=0)


def _path_of(folder: Path, plan: Plan, source: EntryTable) -> Path:
    return folder / "plan" / f"media-{plan.sources.index(source.name)}.bin"


def _checksums_by_row(index: SourceIndex) -> NDArray[np.uint32]:
    checksums = np.full(index.samples[-1]["row"] + 1, NO_FILES, _CHECKSUM)
    for start in range(0, len(index.samples), SAMPLES_PER_BLOCK):
        block = index.samples[start : start + SAMPLES_PER_BLOCK]
        checksums[block["row"]] = block["media_checksum"]
    return checksums


def _checksum_of_format_2(index: SourceIndex, row: int) -> int | None:
    try:
        outside_files = [file for file in index.read(row).files if file.content is None]
        if outside_files:
            return zlib.crc32(read_range(outside_files[0].name, 0, _BYTES_CHECKED_BY_FORMAT_2))
    except (BadSample, OSError) as error:
        refuse_if_disk_fault(error, index.name)
    return None


def _changed_error(folder: Path, source: EntryTable, row: int, others: int) -> UserError:
    file, row_in_file = source.index.locate(row)
    and_others = f", and so have those of {counted(others, 'other row')}" if others else ""
    return UserError(
        f"{folder}: holds a run on other data: the image or video of {file}, row {row_in_file}, has changed"
        f"{and_others}. Restore the files, or check data.sources.{source.name}.root. The row of a file that you "
        "remove is skipped. For a new run, set another output_dir."
    )

"""A run stores a checksum of each row's image and video files, so that it cannot resume on other pictures."""

import zlib
from functools import partial
from pathlib import Path

import numpy as np

from internvl_train.data.index.entry_table import SAMPLES_PER_BLOCK, EntryTable
from internvl_train.data.index.media_checksums import NO_FILES
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.plan.plan import Plan
from internvl_train.data.sources.skipped import SKIPPED_FILE
from internvl_train.data.tables import Table
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import BadSample, RowFault, UserError
from internvl_train.io.seals import read_checked, write_checked
from internvl_train.io.storage import read_range, refuse_if_disk_fault
from internvl_train.train.identity import how_to_branch
from internvl_train.train.log_files import read_step_lines
from internvl_train.wording import counted

_CHECKSUM = np.dtype("<u4")
_BYTES_CHECKED_BY_FORMAT_2 = 2**16


def store_media_checksums(folder: Path, plan: Plan, sources: list[EntryTable]) -> None:
    """Store the checksums of each source that names files. A row whose files have gone keeps its old one."""
    for source in sources:
        if not source.index.has_outside_files:
            continue
        path = _path_of(folder, plan, source)
        stored, current = _stored_and_current(path, source.index)
        updated = np.where(current == NO_FILES, stored, current)
        if (updated != stored).any():
            write_checked(path, updated.tobytes())


def refuse_changed_media(folder: Path, plan: Plan, sources: list[EntryTable]) -> None:
    """Refuse to go on if any row's files differ from the run's, unless the run has found them damaged.

    A file that is gone is left to the loader, which skips its row as it would have without the stop.
    """
    skipped = read_step_lines(folder / SKIPPED_FILE)
    damaged = {
        (line["source"], line["file"], line["row"]) for line in skipped if line.get("kind") == RowFault.DAMAGED_FILE
    }
    for source in sources:
        if not source.index.has_outside_files:
            continue
        stored, current = _stored_and_current(_path_of(folder, plan, source), source.index)
        differing_rows = np.flatnonzero((stored != current) & (stored != NO_FILES) & (current != NO_FILES)).tolist()
        changed_rows = (row for row in differing_rows if (source.name, *source.index.locate(row)) not in damaged)
        if first_row := next(changed_rows, None):
            raise _changed_error(folder, source, first_row, others=len(differing_rows) - 1)


def _stored_and_current(path: Path, index: SourceIndex) -> tuple[Table, Table]:
    """Return the run's checksums and the index's, by row number. They are equally long."""
    content = read_checked(path)
    if content is None and path.exists():
        raise UserError(f"{path}: damaged. Restore it, or remove it if the images and videos have not changed.")
    stored = np.frombuffer(content or b"", _CHECKSUM)
    current = np.full(max(len(stored), index.samples[-1]["row"] + 1), NO_FILES, _CHECKSUM)
    for start in range(0, len(index.samples), SAMPLES_PER_BLOCK):
        block = index.samples[start : start + SAMPLES_PER_BLOCK]
        current[block["row"]] = block["media_checksum"]
    return np.pad(stored, (0, len(current) - len(stored)), constant_values=NO_FILES), current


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
        f"remove is skipped. For a new run, set another output_dir.{how_to_branch(folder)}"
    )

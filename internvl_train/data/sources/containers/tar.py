"""Reads WebDataset tars, in which neighbouring files with one key are a row, such as `7.jpg` and `7.json`.

A file's key is its name up to the first dot. Spans are byte ranges that start at a row.
Nothing is extracted, and nothing goes through webdataset's decoders, which unpickle.
"""

import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import BinaryIO

from internvl_train.data.sources.containers.record import (
    MAX_JSON_BYTES,
    MAX_ROW_BYTES,
    MIB,
    Record,
    Row,
    Span,
    member_extension,
    oversized_record,
    parse_json,
)
from internvl_train.errors import BadSample, DamagedFile
from internvl_train.io.storage import open_file, read_range
from internvl_train.io.urls import is_remote

# Finding the rows of a tar means reading through it, which pays only for one far larger than a usual shard.
SPLIT_FROM_BYTES = 2048 * MIB
SPANS_OF_A_LARGE_TAR = 64
_END_MARK = bytes(2 * tarfile.BLOCKSIZE)
# After its end mark, a tar is padded to a whole record.
_MAX_END_BYTES = len(_END_MARK) + tarfile.RECORDSIZE
# This matches dot files such as macOS's `._KEY.jpg`, and webdataset's `__meta__`.
_NOT_DATA = re.compile(r"(^|/)\.[^/]*$|^__[^/]*__(/|$)")


def split(url: str, size: int) -> list[Span]:
    """Return the whole tar as one span, unless it is local and very large."""
    starts = [0]
    if size >= SPLIT_FROM_BYTES and not is_remote(url):
        with open_file(url) as file:
            for members in _members_by_row(file, 0):
                offset = next(members).offset
                if offset - starts[-1] >= size // SPANS_OF_A_LARGE_TAR:
                    starts.append(offset)
    # Every row takes at least one block.
    return [
        Span(start, stop, stop - start, (stop - start) // tarfile.BLOCKSIZE)
        for start, stop in pairwise([*starts, size])
    ]


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    with open_file(url) as file:
        yield from _read_records(file, span.start, span.stop)


def fetch(url: str, offset: int, size: int, spill: Path) -> Record:
    """Read all of the row's files in one request. With an end mark, they are a tar of their own."""
    file = BytesIO(read_range(url, offset, offset + size, exact=True) + _END_MARK)
    for record in _read_records(file, 0, size):
        return record
    raise DamagedFile(f"it has no row at byte {offset:,}")


def _data_members(file: BinaryIO, start: int) -> Iterator[tarfile.TarInfo]:
    """Yield the headers of the data files from `start` on, and then check that the tar ends as it should."""
    file.seek(start)
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
        while member := archive.next():
            # tarfile would keep every header in memory.
            archive.members.clear()  # type: ignore[attr-defined]
            if not member.isdir() and not _NOT_DATA.search(member.name):
                yield member
    except tarfile.TarError as error:
        raise DamagedFile(f"it is cut short or damaged ({error}). Fetch it again") from None
    # tarfile takes a damaged header, a stretch of zeros and the end of a partial download for the archive's end.
    file.seek(archive.offset)
    rest = file.read(_MAX_END_BYTES + 1)
    if any(rest) or not tarfile.BLOCKSIZE <= len(rest) <= _MAX_END_BYTES:
        raise DamagedFile(
            f"it is cut short or damaged at byte {archive.offset:,}. Fetch it again; if it was made by joining tars, "
            "list those instead"
        )


def _members_by_row(file: BinaryIO, start: int) -> Iterator[Iterator[tarfile.TarInfo]]:
    """Group the headers by row. A row ends where the key changes, or where a name comes again, as when ids repeat."""
    row_number = 0
    row_key = ""
    names_in_row: set[str] = set()

    def row_number_of(member: tarfile.TarInfo) -> int:
        nonlocal row_number, row_key
        folder, _, name = member.name.rpartition("/")
        key = f"{folder}/{name.partition('.')[0]}"
        if key != row_key or name in names_in_row:
            row_number += 1
            row_key = key
            names_in_row.clear()
        names_in_row.add(name)
        return row_number

    return (members for _, members in groupby(_data_members(file, start), row_number_of))


def _read_records(file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
    """Yield a record for each row that starts in this byte range."""
    for members in _members_by_row(file, start):
        first = next(members)
        if first.offset >= stop:
            return
        yield _read_record(file, first.offset, chain([first], members))


def _read_record(file: BinaryIO, offset: int, members: Iterable[tarfile.TarInfo]) -> Record:
    """Read the files of the row that starts at `offset`."""
    contents: dict[str, bytes] = {}
    size = 0
    checksum = 0
    special_file = None
    for member in members:
        size = member.offset_data + member.size - offset
        if not member.isreg() or member.issparse():
            special_file = member.name
        elif size <= MAX_ROW_BYTES:
            file.seek(member.offset_data)
            contents[member.name] = file.read(member.size)
            checksum = zlib.crc32(contents[member.name], checksum)

    if special_file:
        reason = f"{special_file} is not a plain file; pack with `tar --dereference --hard-dereference`"
        return Record(offset, size, BadSample(reason), checksum)
    if size > MAX_ROW_BYTES:
        return oversized_record(offset, MAX_ROW_BYTES)
    try:
        return Record(offset, size, _to_row(contents), checksum, size)
    except BadSample as error:
        return Record(offset, size, error, checksum)


def _to_row(contents: dict[str, bytes]) -> Row:
    """Make a row of one key's files: `KEY.json` gives its fields, and `KEY.txt` its caption."""
    by_extension = {member_extension(name): content for name, content in contents.items()}
    if any(len(by_extension.get(extension, b"")) > MAX_JSON_BYTES for extension in ("json", "txt")):
        raise BadSample(f"the row's text is over {MAX_JSON_BYTES // MIB} MiB")
    fields = parse_json(by_extension["json"]) if "json" in by_extension else {}
    if "txt" in by_extension and isinstance(fields, dict):
        try:
            fields["caption"] = by_extension["txt"].decode("utf-8-sig")
        except UnicodeDecodeError:
            raise BadSample(f"the caption beside {next(iter(contents))} is not UTF-8") from None
    return Row(fields, contents)

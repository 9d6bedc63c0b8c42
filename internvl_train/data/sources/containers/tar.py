"""WebDataset tars: neighbouring files with one key are a row. Spans are byte ranges that start at a row.

Nothing is extracted, and nothing goes through webdataset's decoders, which unpickle.
"""

import re
import tarfile
import zlib
from collections.abc import Iterator
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from internvl_train.data.sources.containers.record import (
    MAX_JSON_BYTES,
    MAX_ROW_BYTES,
    Record,
    Row,
    Span,
    parse_json,
    too_large,
)
from internvl_train.errors import BadSample, DamagedFile, RowFault
from internvl_train.io.storage import open_file, read_range
from internvl_train.io.urls import is_remote

# Finding the rows of a tar is a pass over it, which pays only for one far larger than a usual shard.
SPLIT_FROM_BYTES = 2**31
SPANS_OF_A_LARGE_TAR = 64
# The end mark, and the padding to a whole record.
_MAX_END_BYTES = 2 * tarfile.BLOCKSIZE + tarfile.RECORDSIZE
# Dot files such as macOS's `._KEY.jpg`, and webdataset's `__meta__`.
_NOT_DATA = re.compile(r"(^|/)\.[^/]*$|^__[^/]*__(/|$)")


def _members(file: BinaryIO, start: int) -> Iterator[tarfile.TarInfo]:
    file.seek(start)
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
        while member := archive.next():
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


def _groups(file: BinaryIO, start: int) -> Iterator[Iterator[tarfile.TarInfo]]:
    """A row ends where the key changes, or where a name comes again, as it does when ids repeat."""
    row, last_key, names = 0, "", set[str]()

    def row_of(member: tarfile.TarInfo) -> int:
        nonlocal row, last_key
        folder, _, name = member.name.rpartition("/")
        key = f"{folder}/{name.partition('.')[0]}"
        if key != last_key or name in names:
            row, last_key = row + 1, key
            names.clear()
        names.add(name)
        return row

    return (group for _, group in groupby(_members(file, start), row_of))


def _records(file: BinaryIO, start: int, stop: int) -> Iterator[Record]:
    for group in _groups(file, start):
        contents: dict[str, bytes] = {}
        offset = size = checksum = 0
        link = None
        for number, member in enumerate(group):
            offset = offset if number else member.offset
            if offset >= stop:
                return
            size = member.offset_data + member.size - offset
            if not member.isreg() or member.issparse():
                link = member.name
            elif size <= MAX_ROW_BYTES:
                file.seek(member.offset_data)
                contents[member.name] = file.read(member.size)
                checksum = zlib.crc32(contents[member.name], checksum)
        try:
            if link:
                raise BadSample(f"{link} is not a plain file; pack with `tar --dereference --hard-dereference`")
            yield (
                too_large(offset, MAX_ROW_BYTES)
                if size > MAX_ROW_BYTES
                else Record(offset, size, _row(contents), checksum)
            )
        except BadSample as error:
            yield Record(offset, size, error, checksum)


def _row(contents: dict[str, bytes]) -> Row:
    texts = {name.rpartition("/")[2].partition(".")[2].lower(): content for name, content in contents.items()}
    if max(len(texts.get(suffix, b"")) for suffix in ("json", "txt")) > MAX_JSON_BYTES:
        raise BadSample(f"the row's text is over {MAX_JSON_BYTES >> 20} MiB")
    fields = parse_json(texts["json"]) if "json" in texts else {}
    if "txt" in texts and isinstance(fields, dict):
        try:
            fields["caption"] = texts["txt"].decode("utf-8-sig")
        except UnicodeDecodeError:
            raise BadSample(f"the caption beside {next(iter(contents))} is not UTF-8") from None
    return Row(fields, contents)


def split(url: str, size: int) -> list[Span]:
    starts = [0]
    if size >= SPLIT_FROM_BYTES and not is_remote(url):
        with open_file(url) as file:
            for group in _groups(file, 0):
                if (offset := next(group).offset) - starts[-1] >= size // SPANS_OF_A_LARGE_TAR:
                    starts.append(offset)
    bounds = zip(starts, [*starts[1:], size], strict=True)
    return [Span(start, stop, stop - start, (stop - start) // tarfile.BLOCKSIZE) for start, stop in bounds]


def scan(url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
    with open_file(url) as file:
        yield from _records(file, span.start, span.stop)


def fetch(url: str, offset: int, size: int, spill: Path) -> Row:
    """One read gets all of the row's files. With an end mark they are a tar of their own."""
    file = BytesIO(read_range(url, offset, offset + size) + bytes(2 * tarfile.BLOCKSIZE))
    try:
        record = next(_records(file, 0, size), None)
    except DamagedFile:
        record = None
    if record is None or isinstance(record.row, BadSample):
        raise BadSample("the tar has changed since it was indexed", RowFault.CHANGED)
    return record.row

"""Finds damage in the files that we store, so that they are built again instead of being believed.

A file that is always read whole ends in its own checksum. Other files have a *seal*: a small file beside them, with
their sizes and checksums.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from internvl_train.io.atomic import atomic_file, atomic_folder, remove_drafts, remove_folder
from internvl_train.io.cache import mark_as_used

SEAL_SUFFIX = ".seal"
# Reading a larger folder at every start would take too long, so its files are judged by their sizes and times.
_READ_WHOLE_FOLDER_BYTES = 2**30
_BLOCK_BYTES = 2**20
_TRAILER_BYTES = 9


class FileRecord(NamedTuple):
    """What a file was when we wrote it. It is stored as a JSON list, in this order."""

    size: int
    modified_ns: int
    checksum: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, _checksum_of(path))

    def matches(self, path: Path, read_whole: bool) -> bool:
        """Return whether the file is still that. Without `read_whole`, it is read only if its time has changed."""
        try:
            status = path.stat()
        except FileNotFoundError:
            return False
        if status.st_size != self.size:
            return False
        if not read_whole and status.st_mtime_ns == self.modified_ns:
            return True
        return _checksum_of(path) == self.checksum


def _checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write_checked(path: Path, content: bytes) -> None:
    """Write a file that ends in its own checksum."""
    with atomic_file(path) as file:
        file.write(content)
        file.write(_trailer_for(content))


def read_checked(path: Path) -> bytes | None:
    """Return what `write_checked` wrote, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return None
    content = stored[:-_TRAILER_BYTES]
    return content if stored[-_TRAILER_BYTES:] == _trailer_for(content) else None


def _trailer_for(content: bytes) -> bytes:
    return f"\n{zlib.crc32(content):08x}".encode()


def _write_seal(seal: Path, files: Iterable[Path]) -> None:
    write_checked(seal, json.dumps({file.name: FileRecord.of(file) for file in files}).encode())


def is_seal_intact(seal: Path, read_whole: bool | None = None) -> bool:
    """Return whether the seal exists, and its files are as it says. By default, their size decides `read_whole`."""
    content = read_checked(seal)
    if content is None:
        return False
    records = {name: FileRecord._make(fields) for name, fields in json.loads(content).items()}
    if read_whole is None:
        read_whole = sum(record.size for record in records.values()) <= _READ_WHOLE_FOLDER_BYTES
    return all(record.matches(seal.with_name(name), read_whole) for name, record in records.items())


@contextmanager
def sealed_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` once it is on disk, and then gets a seal."""
    with atomic_file(path) as file:
        yield file
    _write_seal(_seal_of(path), [path])


def has_seal(path: Path) -> bool:
    """Return whether `sealed_file` has finished this file."""
    return _seal_of(path).exists()


def _seal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{SEAL_SUFFIX}")


def seal_folder(folder: Path) -> None:
    """Seal the files that are now in the folder, without those of its subfolders."""
    _write_seal(folder / SEAL_SUFFIX, [path for path in folder.iterdir() if path.is_file()])


def is_folder_intact(folder: Path) -> bool:
    return is_seal_intact(folder / SEAL_SUFFIX)


def build_once(path: Path, build: Callable[[Path], None]) -> None:
    """Create the sealed folder `path`, unless it exists and is intact, by calling `build` with an empty draft.

    Several processes may try at once, provided that they build the same content.
    """
    if path.exists():
        if is_folder_intact(path):
            mark_as_used(path)
            return
        with suppress(FileNotFoundError):
            remove_folder(path)
    try:
        with atomic_folder(path) as draft:
            build(draft)
            seal_folder(draft)
    except OSError:
        # If the folder exists, another builder finished first.
        if not path.exists():
            raise
    remove_drafts(path.parent, path.name)

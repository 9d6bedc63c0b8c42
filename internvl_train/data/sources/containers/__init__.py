"""Finds the rows in a file. A container is a kind of file, and each has a module with the functions of `Container`."""

import codecs
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from internvl_train.data.sources.containers.record import Record, Row, Span
from internvl_train.errors import DamagedFile

__all__ = [
    "CONVERTED",
    "DELIMITED",
    "HEAD_BYTES",
    "TABLE_SUFFIXES",
    "WORKBOOK",
    "Record",
    "Row",
    "Span",
    "container",
    "detect_container_kind",
]

# So many bytes from the start of a file are enough to tell its kind.
HEAD_BYTES = 4096
_TAR_MAGIC_POSITION = slice(257, 263)
# Tables are converted, and are then read by the container that is called `CONVERTED`.
DELIMITED = "delimited"
WORKBOOK = "workbook"
CONVERTED = "converted"
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# A `.txt` file is a table unless it holds JSON.
TABLE_SUFFIXES = (*_DELIMITED_SUFFIXES, *_WORKBOOK_SUFFIXES, ".txt")


class Container(Protocol):
    """A container's module reads a file in two ways: span by span to index it, and row by row to train on it."""

    def split(self, url: str, size: int) -> list[Span]:
        """Cut a file of `size` bytes into spans that can be scanned independently."""

    def scan(self, url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
        """Yield the span's rows in order, and None for a blank line.

        `spill` is a path in the cache. A container that cannot read a single row may write the span there, for `fetch`.
        """

    def fetch(self, url: str, offset: int, size: int, spill: Path) -> Record:
        """Read one row again, by the `offset` and `size` of the record that `scan` gave for it.

        If the file has changed, the checksum differs, or `DamagedFile` is raised.
        """


def container(kind: str) -> Container:
    """Return the module that reads this kind of file."""
    # It is imported on demand, because pyarrow would add to every worker's start-up time and memory.
    return cast(Container, import_module(f"{__name__}.{kind}"))


def detect_container_kind(name: str, head: bytes) -> str:
    """Return the name of the module that reads a file which starts with `head`, or else the kind of table it is.

    `name` is in lower case. The content decides where it can, since `.json` files hold JSONL as often as an array.
    """
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.startswith(b"version https://git-lfs"):
        raise DamagedFile("it is only a Git LFS pointer. Run `git lfs pull`")
    if head[_TAR_MAGIC_POSITION] in (b"ustar\0", b"ustar ") or name.endswith(".tar"):
        return "tar"
    if name.endswith((".xls", ".xlsb", ".ods", ".numbers")):
        raise DamagedFile("this kind of spreadsheet is not read. Save it as xlsx or CSV")
    if name.endswith(_WORKBOOK_SUFFIXES):
        return WORKBOOK
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if name.endswith(_DELIMITED_SUFFIXES) or (name.endswith(".txt") and not text.startswith((b"{", b"["))):
        return DELIMITED
    if b"\0" in head or name.endswith((".parquet", ".arrow")):
        raise DamagedFile(
            "it is not JSONL or a JSON array in UTF-8, CSV, xlsx, Parquet, Arrow or a tar. Save it as one of these"
        )
    return "json_array" if text.startswith(b"[") else "jsonl"

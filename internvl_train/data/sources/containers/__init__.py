"""The kinds of file that hold rows. Each is a module with the three functions of `Container`."""

import codecs
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from internvl_train.data.sources.containers.record import Record, Row, Span
from internvl_train.errors import DamagedFile

__all__ = ["HEAD_BYTES", "Record", "Row", "Span", "container", "recognise"]

HEAD_BYTES = 4096


class Container(Protocol):
    def split(self, url: str, size: int) -> list[Span]: ...

    def scan(self, url: str, span: Span, spill: Path | None) -> Iterator[Record | None]:
        """The span's rows in order. `spill` is a file that the container may write, to fetch from."""

    def fetch(self, url: str, offset: int, size: int, spill: Path) -> Row: ...


def container(kind: str) -> Container:
    # Imported on demand: pyarrow would add to every worker's start and memory.
    return cast(Container, import_module(f"{__name__}.{kind}"))


def recognise(name: str, head: bytes) -> str:
    """By content, since `.json` files hold JSONL about as often as an array."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"version https://git-lfs"):
        raise DamagedFile("it is only a Git LFS pointer. Run `git lfs pull`")
    if head[257:263] in (b"ustar\0", b"ustar ") or name.lower().endswith(".tar"):
        return "tar"
    if b"\0" in head or name.lower().endswith((".parquet", ".csv", ".tsv")):
        raise DamagedFile("it is not JSONL or a JSON array in UTF-8, Parquet or a tar. Save it as one of these")
    return "json_array" if text.startswith(b"[") else "jsonl"
